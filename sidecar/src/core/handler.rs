//! The core as the server sees it: messages, tier events and the time go in, and outputs come out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvsidecar_protocol::codec::{self, Request};
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, HoldId, Key, LayoutId, PROTOCOL_VERSION};
use tracing::{error, warn};

use super::clears::{self, Clears};
use super::context::{Context, GROWTH_POLL};
use super::deferred::Deferred;
use super::departures::DepartureLog;
use super::fetch::{Fetcher, Finding};
use super::host::{Host, Now};
use super::keeps::{Book, Keeper, KeptRecord};
use super::lookups::Lookups;
use super::miss::Miss;
use super::output::{Asker, Caller, Observation, Output, ReplyTo, Timed};
use super::policy;
use super::question::{Asking, Question};
use super::reception::Reception;
use super::store::{Cached, Change, ChunkList, Store, get, put, room};
use super::tiers::{Event, Removal, Tiers, Traits};
use super::upkeep::Upkeep;
use super::writes::{Mark, News, Writer};
use super::{statistics, tenancy};

pub(crate) struct Settings {
    pub pin_ttl: Duration,
    pub tier_deadline: Duration,
    pub max_age: Option<Duration>,
    /// In bytes, by tenant.
    pub quotas: BTreeMap<String, u64>,
    /// What the pool has on record as kept, and the most bytes that are.
    pub kept: KeptRecord,
    pub keep_bytes: u64,
    pub tiers: Vec<Traits>,
    /// After a reload that has changed the tiers: the place that each had before, if it had one.
    pub earlier_places: Option<Vec<Option<usize>>>,
    /// The client as which the tiers hold pages. Its lock is held if there are any.
    pub own_client: ClientId,
    pub random: u64,
    /// Whether the pool's bytes are all zero until a sidecar has served it.
    pub starts_blank: bool,
    /// Where clients find the pool.
    pub data_offset: u64,
    pub locations: Vec<Location>,
}

pub(crate) enum Input<'a> {
    Request(Caller, &'a [u8]),
    /// What came from a caller was no request.
    Malformed(Caller, Refusal),
    Tier(Event),
    /// Another pool's list, from this tier.
    List(usize, ChunkList),
    /// No engine here can read the chunks of the lists from this pool.
    Unreadable(u64),
    /// What a tier says is kept.
    Kept {
        book: Box<Book>,
        is_first_reading: bool,
    },
    /// Follows the other inputs, and comes by `next_deadline` at the latest.
    Tick,
}

pub(crate) struct Core {
    cx: Context,
    lookups: Lookups,
    fetcher: Fetcher,
    writer: Writer,
    keeper: Keeper,
    clears: Clears,
    deferred: Deferred,
    upkeep: Upkeep,
    departures: DepartureLog,
    reception: Reception,
    tier_deadline: Duration,
}

impl Core {
    pub(crate) fn new(
        mut store: Store,
        host: Box<dyn Host>,
        settings: Settings,
        now: Now,
    ) -> Result<Self, Refusal> {
        store.set_time(now);
        let is_blank = settings.starts_blank && store.control.get(Header::Epoch) == 1;
        store.pages.start_scrubbing(is_blank, settings.max_age.is_some());
        if let Some(limit) = settings.max_age {
            let births: Vec<_> =
                store.index().iter().map(|(id, it)| (store.control.birth(it.home), id)).collect();
            store.ages.set_limit(limit, births.into_iter());
        }
        if let Some(places) = &settings.earlier_places {
            Cached::all(&store).for_each(|chunk| chunk.renumber_tiers(places));
        }
        let tiers = Tiers::new(&settings.tiers, settings.own_client);
        let mut cx = Context { store, tiers, host, now: now.instant, outputs: Vec::new() };
        let writer = Writer::new(&mut cx);
        let keeper = Keeper::new(&mut cx, settings.kept, settings.keep_bytes);
        // After the writer, so that a chunk that is evicted before a tier has it counts as lost.
        room::set_quotas(&mut cx.store, &settings.quotas);
        let mut core = Self {
            lookups: Lookups::new(settings.pin_ttl),
            fetcher: Fetcher::default(),
            writer,
            keeper,
            clears: Clears::new(settings.random),
            deferred: Deferred::default(),
            upkeep: Upkeep::new(settings.max_age, now.instant),
            departures: DepartureLog::default(),
            reception: Reception::new(settings.data_offset, settings.locations),
            tier_deadline: settings.tier_deadline,
            cx,
        };
        core.look_around();
        if !core.cx.tiers.is_empty() {
            let (client, layout) = (settings.own_client, core.cx.store.control.layout());
            let (version, model) = (PROTOCOL_VERSION, String::new());
            core.cx.store.attach(&Attach {
                version,
                client,
                layout,
                model,
                identity: None,
                keys_name_tenant: true,
            })?;
        }
        Ok(core)
    }

    pub(crate) fn handle(&mut self, input: Input<'_>, now: Now) -> Vec<Output> {
        self.cx.now = now.instant;
        self.cx.store.set_time(now);
        let reply_to = |caller, seq, timed| ReplyTo { caller, seq, arrived: now.instant, timed };
        match input {
            Input::Request(caller, message) => {
                let (envelope, request) = codec::decode_request(message);
                let reply_to = reply_to(caller, envelope.seq, request.as_ref().ok().and_then(Timed::of));
                if let Err(refusal) = request.and_then(|request| self.dispatch(reply_to.clone(), request)) {
                    self.cx.refuse(reply_to, &refusal, envelope.lookup_id);
                }
            }
            Input::Malformed(caller, refusal) => self.cx.refuse(reply_to(caller, None, None), &refusal, None),
            Input::Tier(event) => self.hear(event),
            Input::List(tier, list) => self.fetcher.warm(&mut self.cx.store, tier, list),
            Input::Unreadable(pool) => self.fetcher.unwarm(pool),
            Input::Kept { book, is_first_reading } => {
                let erased = self.keeper.merge(&mut self.cx, &book, is_first_reading);
                self.remove_everywhere(erased, Vec::new(), None);
            }
            Input::Tick => self.tick(),
        }
        self.note_changes();
        let mut outputs = std::mem::take(&mut self.cx.outputs);
        outputs.extend(self.cx.tiers.take_commands().into_iter().map(Output::Command));
        outputs
    }

    pub(crate) fn next_deadline(&self) -> Instant {
        let others = [
            self.deferred.next_deadline(),
            self.fetcher.next_deadline(),
            self.writer.next_deadline(&self.cx),
            self.reception.is_closed().then(|| self.cx.now + GROWTH_POLL),
        ];
        others.into_iter().flatten().fold(self.upkeep.next_deadline(&self.cx), Instant::min)
    }

    pub(crate) fn store(&self) -> &Store {
        &self.cx.store
    }

    /// For a draft of the pool's list, which changes nothing that is served.
    pub(crate) fn store_mut(&mut self) -> &mut Store {
        &mut self.cx.store
    }

    /// It is another `Arc` after each change.
    pub(crate) fn book(&self) -> &Arc<Book> {
        self.keeper.book()
    }

    pub(crate) fn statistics(&self) -> Statistics {
        let mut statistics = statistics::of_store(&self.cx.store);
        statistics.version = env!("CARGO_PKG_VERSION").to_owned();
        statistics.clients = self.cx.engines().count() as u64;
        (statistics.waiting_lookups, statistics.pins) = self.lookups.counts();
        (statistics.warmed_chunks, statistics.warming_chunks) = self.fetcher.warming();
        statistics.tiers = self.cx.tiers.iter().map(statistics::of_tier).collect();
        statistics
            .tiers
            .iter_mut()
            .enumerate()
            .for_each(|(tier, counts)| self.writer.add_counts(tier, counts, self.cx.now));
        statistics
    }

    /// The end of the writes that are queued now.
    pub(crate) fn mark_writes(&self) -> Mark {
        self.writer.mark_writes()
    }

    pub(crate) fn has_reached(&self, mark: &Mark) -> bool {
        self.writer.has_reached(&self.cx, mark)
    }

    /// For a sidecar that is stopping: whether none of its uploads so far has yet to be taken back.
    pub(crate) fn check_uploads(&mut self) -> bool {
        self.writer.check_uploads(&self.cx)
    }

    /// Whether no tier that is up has a removal or an erasure left to do.
    pub(crate) fn has_erased(&self) -> bool {
        let is_done = |tier: usize| self.cx.tiers[tier].is_down() || self.writer.pending_erasures(tier) == 0;
        (0..self.cx.tiers.len()).all(is_done)
    }

    /// Each client's oldest hold.
    pub(crate) fn holds(&self) -> Vec<(ClientId, HoldId)> {
        self.cx.engines().filter_map(|client| Some((client.entry.id, *client.hold_ids().first()?))).collect()
    }

    pub(crate) fn has_any_of(&self, holds: &[(ClientId, HoldId)]) -> bool {
        let clients = &self.cx.store.clients;
        holds.iter().any(|&(client, id)| clients.get(client).is_ok_and(|client| client.hold(id).is_some()))
    }

    /// Has the clients unmap the pool, and lets none attach.
    pub(crate) fn dismiss_clients(&mut self, new_layout: LayoutId) {
        self.reception.close(&self.cx, new_layout);
    }

    pub(crate) fn has_clients(&self) -> bool {
        self.cx.engines().any(|client| self.cx.host.is_alive(client.entry.id))
    }

    /// For a reload that has been given up: takes back `dismiss_clients` and `check_uploads`.
    pub(crate) fn resume(&mut self) {
        self.reception.open();
        self.writer.forget_checks();
    }

    fn dispatch(&mut self, to: ReplyTo, request: Request) -> Result<(), Refusal> {
        let Self { cx, fetcher, writer, keeper, reception, .. } = self;
        match request {
            Request::Lookup(request) => self.ask(self.asking(to, request.client).lookup(request))?,
            Request::Match(request) => self.ask(self.asking(to, request.client).match_chains(request))?,
            Request::Acquire(request) => self.ask(self.asking(to, Some(request.client)).acquire(request))?,
            Request::LookupRequestMsg(request) => {
                self.ask(self.asking(to, request.client).tokens(&self.cx.store, request)?)?;
            }
            Request::Unpin(Unpin { client, pin }) => {
                let asker = reception.asker(&to.caller, client);
                cx.reply(to, &Done {});
                self.lookups.unpin(cx, asker, pin);
            }
            Request::LookupCleanupMsg(cleanup) => {
                self.lookups.unpin(cx, reception.asker(&to.caller, cleanup.client), cleanup.lookup_id);
            }
            Request::Reserve(request) => self.reserve(to, request)?,
            Request::Commit(request) => self.commit(to, request)?,
            Request::Release(Release { client, holds }) => {
                cx.store.clients.get(client)?;
                cx.store.release(client, &holds);
                cx.reply(to, &Done {});
            }
            Request::Declare(request) => {
                let lost = cx.store.clients.declare(&request)?;
                cx.store.release(request.client, &lost);
                cx.reply(to, &Done {});
            }
            Request::Hint(hint) => {
                cx.store.tell_policy(policy::Event::Hinted(&hint));
                cx.reply(to, &Done {});
            }
            Request::Remove(request) => self.remove(to, request)?,
            Request::Clear(Clear { model, wait_ms }) => {
                let selection = model.map_or(Selection::All, Selection::Model);
                let count = self.clears.clear((cx, fetcher, writer), keeper, &selection, false)?.count;
                let deadline = self.asking(to.clone(), None).deadline(wait_ms);
                self.deferred.count_removed(&mut self.cx, to, count, self.writer.mark_deletions(), deadline);
            }
            Request::Erase(Erase { selection, everywhere }) => {
                let erased = self.clears.clear((cx, fetcher, writer), keeper, &selection, everywhere)?;
                cx.reply(to, &erased);
            }
            Request::Flush(Flush { wait_ms }) => {
                self.deferred.flush(
                    to,
                    writer.mark_writes(),
                    cx.now + Duration::from_millis(wait_ms.into()),
                )?;
            }
            Request::Hello(_) => {
                let welcome = reception.welcome(cx)?;
                cx.reply(to, &welcome);
            }
            Request::Attach(request) => {
                reception.attach(cx, &to.caller, &request)?;
                cx.reply(to, &Attached {});
                keeper.meet_engine(cx);
            }
            Request::Describe(late) if cx.store.clients.is_outdated(late.client, late.number) => {
                cx.reply(to, &Done {});
            }
            Request::Describe(request) => {
                cx.store.describe(&request)?;
                cx.reply(to, &Done {});
                keeper.meet_engine(cx);
                let name = cx.name_of(&Asker::Client(request.client));
                cx.observe(Observation::Described(name, request));
            }
            Request::Tally(request) => {
                let name = cx.store.clients.get(request.client)?.name.clone();
                if cx.store.scopes.note_audits(&name, &request)? {
                    error!(model = ?name.model(), "this model's audits keep failing, so it misses until it is cleared");
                }
                cx.reply(to, &Done {});
                cx.observe(Observation::Tallied(name, request));
            }
            Request::Departures(request) => {
                let departed = self
                    .departures
                    .since(&request, cx.store.control.get(Header::Epoch), |key| cx.store.has(key));
                cx.reply(to, &departed);
            }
            Request::Keep(request) => {
                let count = keeper.keep(cx, request)?;
                cx.reply(to, &Count { count });
            }
            Request::Unkeep(request) => self.unkeep(to, &request)?,
            Request::ListKept(_) => cx.reply(to, &KeptList { names: keeper.list(&cx.store) }),
            Request::Explain(request) => cx.outputs.push(Output::Explain(to, request)),
            Request::Reuse(Reuse { action }) => self.report(to, Some(action)),
            Request::Stats(_) => self.report(to, None),
        }
        Ok(())
    }

    fn hear(&mut self, event: Event) {
        let Self { cx, fetcher, writer, keeper, clears, .. } = self;
        fetcher.wake();
        match event {
            Event::Health { tier, is_up } => {
                cx.tiers[tier].set_health(is_up);
                writer.note_health(tier, cx.now);
                keeper.wake();
            }
            Event::Progress { task, bytes } => fetcher.note_progress(cx, task, bytes),
            Event::Released(holds) => cx.tiers.release(&mut cx.store, &holds),
            Event::Ended { task, tier, outcome } if writer.is_running(tier, task) => {
                match writer.end_task(cx, tier, task, outcome) {
                    Some(News::Erasures { erasures, is_first_reading }) => {
                        clears.follow((cx, fetcher, writer), erasures, is_first_reading);
                        writer.settle_note(cx, tier);
                    }
                    Some(News::Purged(purge, purged)) => clears.extend(cx, writer, tier, &purge, purged),
                    None => {}
                }
            }
            Event::Ended { task, tier, outcome } => {
                for finding in fetcher.end_task(cx, task, outcome) {
                    match finding {
                        Finding::Fetched(key) => writer.note_fetched(cx, key, tier),
                        Finding::Corrupt(key) => {
                            warn!(tier = tier + 1, ?key, "removing a corrupt chunk");
                            cx.tiers[tier].counts.corrupt_chunks += 1;
                            writer.remove(cx, tier, Removal { keys: vec![key], tenant: None });
                        }
                    }
                }
            }
        }
    }

    fn tick(&mut self) {
        if self.upkeep.advance(&mut self.cx, &mut self.writer) {
            self.look_around();
        }
        for (to, request) in self.deferred.take_reservations(self.cx.now) {
            if let Err(refusal) = self.reserve(to.clone(), request) {
                self.cx.refuse(to, &refusal, None);
            }
        }
        self.note_changes();
        self.keeper.advance(&mut self.cx, &mut self.fetcher, &mut self.writer);
        self.writer.pump(&mut self.cx);
        let ends = self.fetcher.advance(&mut self.cx);
        // Fetching for these very lookups may have evicted chunks.
        self.note_changes();
        self.lookups.end_chains(&mut self.cx, &mut self.fetcher, ends);
        self.deferred.reply(&mut self.cx, &self.writer);
    }

    /// Asks the host who is alive, and how far the pool has grown.
    fn look_around(&mut self) {
        let cx = &mut self.cx;
        self.reception.detach_the_dead(cx);
        self.lookups.expire_pins(cx);
        cx.store.grow_to(cx.host.ready_bytes());
    }

    fn note_changes(&mut self) {
        for change in self.cx.store.take_changes() {
            match change {
                Change::Removed(key, why) => {
                    if !self.cx.tiers.is_empty() && !self.cx.store.has(&key) {
                        match why {
                            Miss::Evicted => self.writer.note_lost(&mut self.cx, &key),
                            _ => self.writer.forget(&key),
                        }
                    }
                    self.departures.push(key);
                    self.cx.observe(Observation::Absent(key, why));
                }
                Change::Used(key) => self.writer.note_use(&self.cx, key),
                Change::Puts { may_decline } => self.cx.observe(Observation::Puts { may_decline }),
                Change::Renamed { old, new } => {
                    self.writer.forget(&old);
                    self.write_behind(&[new]);
                }
            }
        }
    }

    fn reserve(&mut self, to: ReplyTo, request: Reserve) -> Result<(), Refusal> {
        let cx = &mut self.cx;
        let Some((to, mut request)) = self.deferred.unless_growing(cx, to, request) else { return Ok(()) };
        let lists = [&mut request.keys[..], request.parent.as_mut_slice(), &mut request.anchors[..]];
        tenancy::translate_all(&mut cx.store, &Asker::Client(request.client), &request.tenant, lists)?;
        let reserved = put::reserve(&mut cx.store, &request)?;
        cx.reply(to, &reserved);
        let refused = request.keys.iter().skip(request.first_item as usize + reserved.extents.len());
        refused
            .filter(|_| !reserved.more)
            .for_each(|&key| cx.observe(Observation::Absent(key, Miss::NoRoom)));
        // Putting a chunk again is how a client retries one that a tier dropped.
        self.write_behind(&request.keys);
        Ok(())
    }

    fn commit(&mut self, to: ReplyTo, mut request: Commit) -> Result<(), Refusal> {
        let (cx, asker) = (&mut self.cx, Asker::Client(request.client));
        let lists = [&mut request.keys[..], request.parent.as_mut_slice(), &mut request.anchors[..]];
        tenancy::translate_all(&mut cx.store, &asker, &request.tenant, lists)?;
        let count = put::commit(&mut cx.store, &request)?;
        cx.reply(to, &Count { count });
        // The first, since the last of a chain may be cut short.
        let first = request.keys.first().filter(|_| request.anchors.is_empty());
        if let Some(bytes) = first.and_then(|key| Cached::find(&cx.store, key)).map(Cached::bytes) {
            cx.observe(Observation::Stored { name: cx.name_of(&asker), bytes });
        }
        self.write_behind(&request.keys);
        Ok(())
    }

    fn remove(
        &mut self,
        to: ReplyTo,
        Remove { client, keys: given, wait_ms, tenant }: Remove,
    ) -> Result<(), Refusal> {
        let asking = self.asking(to, client);
        let (deadline, Asking { reply_to: to, asker, .. }) = (asking.deadline(wait_ms), asking);
        let cx = &mut self.cx;
        let mut keys = given.clone();
        let is_translated = tenancy::translate_all(&mut cx.store, &asker, &tenant, [&mut keys[..]])?;
        // The tiers may still have the tenant's chunks under the keys as given.
        let aliases = if keys == given { Vec::new() } else { given };
        let count = self.remove_everywhere(keys, aliases, is_translated.then_some(tenant));
        self.deferred.count_removed(&mut self.cx, to, count, self.writer.mark_deletions(), deadline);
        Ok(())
    }

    fn unkeep(&mut self, to: ReplyTo, request: &Unkeep) -> Result<(), Refusal> {
        let erased = self.keeper.unkeep(&mut self.cx, request)?;
        let was_known = erased.is_some();
        let count = self.remove_everywhere(erased.unwrap_or_default(), Vec::new(), None);
        let fates = self.cx.tiers.iter().map(|tier| clears::fate_of_named(tier.traits)).collect();
        self.cx.reply(to, &Unkept { was_known, count, fates });
        Ok(())
    }

    /// Returns how many of the keys the pool had. The `aliases` are removed only from the tiers, and `tenant` is that
    /// of the `Removal`.
    fn remove_everywhere(&mut self, mut keys: Vec<Key>, aliases: Vec<Key>, tenant: Option<String>) -> u64 {
        let cx = &mut self.cx;
        let (count, anchored) = get::remove(&mut cx.store, &keys);
        keys.extend(aliases);
        keys.extend(anchored);
        self.fetcher.note_removed(&keys);
        let removal = Removal { keys, tenant };
        (0..cx.tiers.len()).for_each(|tier| self.writer.remove(cx, tier, removal.clone()));
        count
    }

    fn report(&mut self, to: ReplyTo, action: Option<ReuseAction>) {
        self.look_around();
        self.note_changes();
        self.cx.outputs.push(Output::Report(to, action));
    }

    fn write_behind(&mut self, keys: &[Key]) {
        if !self.cx.tiers.is_empty() {
            self.writer.write_behind(&mut self.cx, keys);
            // A client may have stored what a job is waiting for.
            self.fetcher.wake();
        }
    }

    fn ask(&mut self, question: Question) -> Result<(), Refusal> {
        self.lookups.ask(&mut self.cx, &mut self.fetcher, question)
    }

    fn asking(&self, reply_to: ReplyTo, client: Option<ClientId>) -> Asking {
        let asker = self.reception.asker(&reply_to.caller, client);
        Asking { reply_to, asker, tier_deadline: self.tier_deadline }
    }
}
