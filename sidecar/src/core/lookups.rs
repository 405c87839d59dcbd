//! The one lookup, whichever message asks for it. It is answered from the pool, at once or when the tiers have
//! brought what they can.

use std::cmp::Reverse;
use std::time::Duration;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::lookup::LookupResponseMsg;
use kvsidecar_protocol::messages::{Acquire, Code, Count, Fetched, Matched, Matches, Refusal};
use slotmap::SlotMap;

use super::context::Context;
use super::fetch::{ChainEnd, Fetcher, Provenance, Stock, Terms, worth_fetching};
use super::ids::LookupId;
use super::miss::Miss;
use super::output::{Answered, Asker, Observation};
use super::pins::Pins;
use super::query::Query;
use super::question::{Form, Question};
use super::store::get::{self, Hit};
use super::store::{Cached, Pinned, Store};
use super::tenancy;

/// What only a lookup's first round asks of the tiers.
#[derive(Default)]
struct Extras {
    /// Its chains with the keys as given, if the sidecar keeps its tenants apart.
    given: Vec<Query>,
    /// The chunks that the asker holds, unless the pool has them all.
    unlisted: Option<Query>,
}

struct Waiting {
    question: Question,
    given: Vec<Query>,
    provenances: Vec<Provenance>,
    open_chains: usize,
    pinned: Vec<Pinned>,
}

pub(crate) struct Lookups {
    waiting: SlotMap<LookupId, Waiting>,
    pins: Pins,
    pin_ttl: Duration,
}

impl Lookups {
    pub(crate) fn new(pin_ttl: Duration) -> Self {
        Self { waiting: SlotMap::with_key(), pins: Pins::default(), pin_ttl }
    }

    /// How many lookups wait, and how many pins there are.
    pub(crate) fn counts(&self) -> (u64, u64) {
        (self.waiting.len() as u64, self.pins.len() as u64)
    }

    pub(crate) fn ask(
        &mut self,
        cx: &mut Context,
        fetcher: &mut Fetcher,
        mut question: Question,
    ) -> Result<(), Refusal> {
        let Question { asker, queries, tenant, form, .. } = &mut question;
        let is_exclusive = tenancy::applies_to(&cx.store, asker)?;
        if is_exclusive && matches!(form, Form::Relay(_)) {
            return Err(
                Code::BadField.because("relay: it is only for a client whose keys name their tenants")
            );
        }
        let given = if is_exclusive && !cx.tiers.is_empty() { queries.clone() } else { Vec::new() };
        tenancy::translate_all(&mut cx.store, asker, tenant, queries.iter_mut().flat_map(Query::key_lists))?;
        if let Some(pin) = &question.pin {
            self.cancel_pin(&question.asker, pin);
        }
        let held = match &question.form {
            Form::Relay(relay) => relay.held_part(&cx.store),
            _ => question.queries[0].held_part(),
        };
        question.stock = Stock::in_pool(&cx.store, &held);
        // A peek at chunks that the asker has all of asks what the pool has.
        let is_of_pool =
            question.is_peek && question.queries.iter().all(|query| query.held == query.keys.len());
        let unlisted = (!is_of_pool && question.stock.prefix < held.keys.len()).then_some(held);
        self.pursue(cx, fetcher, question, Extras { given, unlisted });
        Ok(())
    }

    /// Answers at once, unless the tiers may add to the hit.
    fn pursue(&mut self, cx: &mut Context, fetcher: &mut Fetcher, mut question: Question, extras: Extras) {
        if let Form::Relay(relay) = &mut question.form {
            question.queries = relay.begin_round(&cx.store);
        }
        let queries = &question.queries;
        let lacks_any = || extras.unlisted.is_some() || worth_fetching(&cx.store, queries).next().is_some();
        let shortfall = if cx.tiers.is_empty() || is_stopped(cx, &question) || !lacks_any() {
            None
        } else if cx.tiers.iter().all(|tier| tier.is_down()) {
            Some(Miss::TierDown)
        } else if !fetcher.has_room(self.waiting.len(), queries) {
            Some(Miss::TierSlow)
        } else {
            return self.fetch(cx, fetcher, question, extras);
        };
        let provenances = vec![Provenance { shortfall, ..Provenance::default() }; queries.len()];
        self.answer(cx, question, &provenances);
    }

    /// Answers the lookups whose last chains these are, before anything can evict their hits.
    pub(crate) fn end_chains(&mut self, cx: &mut Context, fetcher: &mut Fetcher, ends: Vec<ChainEnd>) {
        for ChainEnd { lookup, chain, provenance, pinned } in ends {
            let waiting = &mut self.waiting[lookup];
            // A chain under the keys as given adds to the same chain under the tenant's.
            let total = &mut waiting.provenances[chain % waiting.question.queries.len()];
            total.from_tiers.iter_mut().zip(provenance.from_tiers).for_each(|(total, more)| *total += more);
            total.shortfall = total.shortfall.max(provenance.shortfall);
            if chain < waiting.question.queries.len() {
                total.leading = total.leading.max(provenance.leading);
            }
            waiting.question.stock = provenance.stock.unwrap_or(waiting.question.stock);
            waiting.pinned.push(pinned);
            waiting.open_chains -= 1;
            if waiting.open_chains == 0 {
                let mut waiting = self.waiting.remove(lookup).expect("it was just seen");
                waiting
                    .given
                    .iter_mut()
                    .flat_map(Query::key_lists)
                    .for_each(|keys| tenancy::move_chunks(&mut cx.store, keys));
                if let Form::Relay(relay) = &mut waiting.question.form
                    && relay.end_round(&cx.store, &waiting.provenances)
                {
                    self.pursue(cx, fetcher, waiting.question, Extras::default());
                } else {
                    self.answer(cx, waiting.question, &waiting.provenances);
                }
                waiting.pinned.into_iter().for_each(|pinned| cx.store.unpin(pinned));
            }
        }
    }

    pub(crate) fn unpin(&mut self, cx: &mut Context, asker: Asker, pin: String) {
        self.cancel_pin(&asker, &pin);
        self.pins.end(&mut cx.store, &asker, &pin);
        cx.observe(Observation::Unpinned(asker, pin));
    }

    pub(crate) fn expire_pins(&mut self, cx: &mut Context) {
        self.pins.expire(&mut cx.store, cx.now);
    }

    fn fetch(&mut self, cx: &mut Context, fetcher: &mut Fetcher, mut question: Question, extras: Extras) {
        // A relay's chains are not known until it has ended.
        if !question.is_peek && !question.queries[0].is_scattered && !matches!(question.form, Form::Relay(_))
        {
            get::announce_lookup(&mut cx.store, &question.queries[0], self.holds_pin(&question));
            question.is_announced = true;
        }
        let Extras { given, unlisted } = extras;
        let Question { tenant, deadline, recompute, .. } = &question;
        let mut queries = question.queries.clone();
        if !tenant.is_empty() {
            queries.extend(
                given.iter().map(|given| tenancy::untranslated_rest(&cx.store, tenant, given.clone())),
            );
        }
        let scope = cx.name_of(&question.asker).with_tenant(tenant).into();
        let (is_exclusive, deadline, mut recompute) = (!given.is_empty(), *deadline, *recompute);
        let mut pinned = Pinned::default();
        if let Form::Relay(relay) = &question.form {
            let share = queries[0].keys.len().max(1) as f64 / relay.own().wanted().max(1) as f64;
            recompute = recompute.map(|whole| whole.mul_f64(share));
            for query in relay.found(&relay.course(&cx.store)) {
                let hit = Hit::of(&cx.store, &query);
                cx.store.pin(&mut pinned, hit.chunks());
            }
        }
        let provenances = vec![Provenance::default(); question.queries.len()];
        let lookup = self.waiting.insert(Waiting {
            question,
            given,
            provenances,
            open_chains: queries.len() + usize::from(unlisted.is_some()),
            pinned: vec![pinned],
        });
        let terms = Terms { lookup, scope, is_exclusive, deadline, recompute };
        if let Some(held) = unlisted {
            fetcher.take_stock(cx, &terms, held);
        }
        let ends = fetcher.look_up(cx, &terms, &queries);
        self.end_chains(cx, fetcher, ends);
    }

    fn answer(&mut self, cx: &mut Context, mut question: Question, provenances: &[Provenance]) {
        let is_stopped = is_stopped(cx, &question);
        let read_keys = matches!(question.form, Form::Acquire(_)).then(|| question.queries[0].keys.clone());
        // An acquire that passes over gaps stands for a lookup and a read, and counts as both.
        let is_lookup = !matches!(&question.form, Form::Acquire(request) if !request.skip_missing);
        let matches = if is_lookup {
            self.look_up(cx, &mut question, provenances, is_stopped)
        } else {
            Ok(Matches::default())
        };
        let Question { reply_to, asker, form, .. } = question;
        match (form, matches) {
            (Form::Tokens { lookup_id, .. }, Err(refusal)) => cx.refuse(reply_to, &refusal, Some(&lookup_id)),
            (_, Err(refusal)) => cx.refuse(reply_to, &refusal, None),
            (Form::Chunks, Ok(Matches { chains, .. })) => {
                cx.reply(reply_to, &Count { count: chains[0].count })
            }
            (Form::Match | Form::Relay(_), Ok(matches)) => cx.reply(reply_to, &matches),
            (Form::Tokens { lookup_id, offsets }, Ok(Matches { chains, .. })) => {
                let num_hit_tokens = offsets[..chains[0].count as usize].iter().copied().map(u64::from).sum();
                cx.reply(reply_to, &LookupResponseMsg { lookup_id, num_hit_tokens });
            }
            (Form::Acquire(request), Ok(_)) => {
                let keys = read_keys.filter(|_| !is_stopped).unwrap_or_default();
                match get::acquire(&mut cx.store, &Acquire { keys, ..request }) {
                    Ok(acquired) => {
                        cx.reply(reply_to, &acquired);
                        let (name, from_tiers) = (cx.name_of(&asker), provenances[0].from_tiers);
                        cx.observe(Observation::Read { name, chunks: acquired.parts.len(), from_tiers });
                    }
                    Err(refusal) => cx.refuse(reply_to, &refusal, None),
                }
            }
        }
    }

    /// Unless it only peeks, it pins the hit, and takes the first chain's keys for the statistics.
    fn look_up(
        &mut self,
        cx: &mut Context,
        question: &mut Question,
        provenances: &[Provenance],
        is_stopped: bool,
    ) -> Result<Matches, Refusal> {
        let mut course = None;
        if let Form::Relay(relay) = &question.form {
            question.queries = relay.found(course.insert(relay.course(&cx.store)));
        }
        let nothing = vec![Query::default(); if is_stopped { question.queries.len() } else { 0 }];
        let queries = if is_stopped { &nothing } else { &question.queries };
        let hits: Vec<Hit> = queries.iter().map(|query| Hit::of(&cx.store, query)).collect();
        if !question.is_peek {
            let pin = question.pin.as_deref().map(|id| (&question.asker, id));
            let is_repeated = question.is_announced || self.holds_pin(question);
            if let Some(pin) = pin {
                self.pins.set(
                    &mut cx.store,
                    pin,
                    hits.iter().flat_map(Hit::chunks).collect(),
                    cx.now + self.pin_ttl,
                )?;
            }
            get::note_lookup(&mut cx.store, queries, &hits, is_repeated);
        }
        let mut chains: Vec<Matched> = hits.into_iter().map(|hit| hit.matched).collect();
        let (mut provenances, mut legs) = (provenances.to_vec(), Vec::new());
        // Whoever has stored its tokens, a relay's hit counts in the asker's own chunks.
        if let (Form::Relay(relay), Some(course)) = (&question.form, course) {
            let count = if is_stopped { 0 } else { relay.own_chunks(&course) as u64 };
            chains = vec![Matched { count, leading: count, shorter: Vec::new() }];
            provenances = vec![relay.provenance(&provenances)];
            legs = if is_stopped { legs } else { course.legs };
            question.queries[0] = relay.own().clone();
        }
        for (matched, provenance) in chains.iter_mut().zip(&provenances).filter(|_| !is_stopped) {
            matched.leading = matched.leading.max(provenance.leading as u64);
        }
        let best = (0..chains.len()).min_by_key(|&chain| Reverse(chains[chain].count)).unwrap_or(0);
        let fetched = fetched(cx, &provenances[best]);
        if !question.is_peek {
            // It counts as a lookup of the first chain, which has hit as far as the longest match goes.
            let answered = describe(cx, question, &chains[best], &provenances[best], is_stopped);
            cx.observe(Observation::Lookup(Box::new(answered)));
        }
        for (chain, (matched, query)) in chains.iter_mut().zip(&question.queries).enumerate() {
            // Only the asker's own chunks are ever stored again.
            let stock = if chain == 0 { question.stock } else { Stock::default() };
            count_only_stored(matched, query.held, stock);
        }
        Ok(Matches { chains, legs, fetched })
    }

    fn holds_pin(&self, question: &Question) -> bool {
        question.pin.as_deref().is_some_and(|id| self.pins.has(&question.asker, id))
    }

    fn cancel_pin(&mut self, asker: &Asker, pin: &str) {
        for Waiting { question, .. } in self.waiting.values_mut() {
            question.pin.take_if(|id| id == pin && question.asker == *asker);
        }
    }
}

fn fetched(cx: &Context, provenance: &Provenance) -> Vec<Fetched> {
    let tiers = (0..).zip(cx.tiers.iter()).zip(provenance.from_tiers).filter(|&(_, chunks)| chunks > 0);
    tiers
        .map(|((place, tier), chunks)| Fetched { tier: place, is_local: !tier.traits.is_shared, chunks })
        .collect()
}

/// Takes out of an answer the chunks that only the asker has.
fn count_only_stored(matched: &mut Matched, held: usize, stock: Stock) {
    if stock.leading < held {
        matched.leading = matched.leading.min(stock.leading as u64);
    }
    if matched.count <= held as u64 {
        matched.count = matched.count.min(stock.prefix as u64);
    }
    matched.shorter.retain(|&prefix| prefix > held as u64);
}

/// Whether its model's audits have stopped its hits.
fn is_stopped(cx: &Context, question: &Question) -> bool {
    let client = question.asker.client().and_then(|client| cx.store.clients.get(client).ok());
    client.is_some_and(|client| cx.store.scopes.is_stopped(client.name.model()))
}

fn describe(
    cx: &Context,
    question: &mut Question,
    matched: &Matched,
    provenance: &Provenance,
    is_stopped: bool,
) -> Answered {
    // What the asker holds is neither asked for nor a hit.
    let held = question.queries[0].held;
    let keys = question.queries[0].keys.split_off(held);
    let hits = keys.len().min((matched.count as usize).saturating_sub(held));
    let miss = keys.get(hits).and_then(|next| {
        let of_tiers = provenance.shortfall.filter(|&why| why != Miss::NeverSeen);
        let of_groups = (matched.leading > (held + hits) as u64).then_some(Miss::StateMissing);
        is_stopped.then_some(Miss::Stopped).or(why_unusable(&cx.store, next)).or(of_tiers).or(of_groups)
    });
    Answered {
        asker: question.asker.clone(),
        pin: question.pin.take(),
        name: cx.name_of(&question.asker),
        tenant: std::mem::take(&mut question.tenant),
        offsets: if let Form::Tokens { offsets, .. } = &question.form { Some(offsets.clone()) } else { None },
        hits,
        hit_bytes: keys[..hits].first().and_then(|key| Cached::find(&cx.store, key)).map(Cached::bytes),
        from_tiers: provenance.from_tiers,
        miss,
        recompute: question.recompute,
        waited: cx.now - question.reply_to.arrived,
        keys,
    }
}

/// For a key under which the pool has something, though no hit.
fn why_unusable(store: &Store, key: &Key) -> Option<Miss> {
    let id = store.index().find(key)?;
    store.why_stale(id).or((!store.index()[id].is_whole()).then_some(Miss::RankMissing))
}
