//! This sidecar's part in keeping: which of the book's names it holds, and what it does to go on holding them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use kvsidecar_protocol::messages::{Code, Keep, KeptName, Refusal, Unkeep};
use kvsidecar_protocol::{Key, Timestamp, limits};
use tracing::warn;

use super::book::{Addition, Book, KeptChunk, Label, LabelId, NEVER};
use super::record::{self, KeptRecord};
use crate::core::context::Context;
use crate::core::fetch::{Fetcher, KeptRun};
use crate::core::output::Asker;
use crate::core::query::{Place, Query};
use crate::core::scopes::{ScopeName, Selector};
use crate::core::store::Store;
use crate::core::tenancy;
use crate::core::writes::Writer;

/// How often the tiers are asked again for what the pool lacks, and are told that the rest is in use.
const REVIEW: Duration = Duration::from_secs(30);
/// A name that is lengthened gets this fraction more, so that not every request has the book written.
const SLACK: u64 = 16;

pub(crate) struct Keeper {
    book: Arc<Book>,
    adopted: BTreeSet<LabelId>,
    /// The labels that the tiers had when this pool was new. Before an engine has come, all of them are held. Of
    /// those that last only for a time, which each of a fleet's conversations may have, no others are adopted.
    inherited: HashSet<LabelId>,
    is_new: bool,
    has_had_engine: bool,
    next_expiry: Timestamp,
    next_review: Instant,
    /// Whether the tiers may have something to bring that they have not been asked for.
    has_changed: bool,
}

impl Keeper {
    pub(crate) fn new(cx: &mut Context, mut record: KeptRecord, limit_bytes: u64) -> Self {
        record.book.tidy(cx.store.ages.now());
        record.hold_in(&mut cx.store, limit_bytes);
        Self {
            next_expiry: next_expiry(&record.book),
            book: Arc::new(record.book),
            adopted: record.adopted,
            inherited: HashSet::new(),
            is_new: cx.store.index().len() == 0,
            has_had_engine: cx.engines().next().is_some(),
            next_review: cx.now + REVIEW,
            has_changed: true,
        }
    }

    pub(crate) fn book(&self) -> &Arc<Book> {
        &self.book
    }

    /// Returns how many leading chunks are held now.
    pub(crate) fn keep(&mut self, cx: &mut Context, request: Keep) -> Result<u64, Refusal> {
        let (asker, mut query) = (Asker::Client(request.client), Query::from(request.chain));
        tenancy::translate_all(&mut cx.store, &asker, &request.tenant, query.key_lists())?;
        let label = Label::new(&request.name, &cx.name_of(&asker).with_tenant(&request.tenant));
        let (id, now) = (label.id(), cx.store.ages.now());

        let known: HashSet<Key> = self.book.additions_to(id).flat_map(keys_of).collect();
        let mut chunks = chunks_of(&cx.store, &query);
        chunks.retain(|chunk| !known.contains(&chunk.key));
        let fitting = cx.store.count_keepable(&request.tenant, chunks.iter().map(|chunk| chunk.key));
        cx.store.counters.refused_keeps += u64::from(fitting < chunks.len());
        chunks.truncate(fitting);
        if !chunks.is_empty() && !self.book.has_room_for(chunks.len()) {
            cx.store.counters.refused_keeps += 1;
            let (prefixes, chunks) = (limits::KEPT_PREFIXES, limits::KEPT_CHUNKS);
            return Err(Code::Exhausted
                .because(format!("the limit of {prefixes} kept prefixes or {chunks} chunks is reached")));
        }

        let span = request.seconds.map(|seconds| Duration::from_secs_f64(seconds).as_nanos() as u64);
        let until = span.map_or(NEVER, |span| Timestamp(now.0 + span));
        let so_far = self.book.additions_to(id).map(|addition| addition.until).max();
        let is_longer = so_far.is_some_and(|so_far| so_far < until);
        if !chunks.is_empty() || is_longer || so_far.is_some() && !self.adopted.contains(&id) {
            let mut record = self.record();
            record.adopted.insert(id);
            if is_longer {
                record.book.lengthen(id, Timestamp(until.0.saturating_add(span.unwrap_or(0) / SLACK)));
            }
            if !chunks.is_empty() {
                record.book.add(Addition { label, until, chunks }, now);
            }
            self.commit(cx, record)?;
        }
        Ok(query.longest(|key| cx.store.kept.is_held(key)) as u64)
    }

    /// Returns the keys to remove, or `None` if nothing had the name.
    pub(crate) fn unkeep(&mut self, cx: &mut Context, request: &Unkeep) -> Result<Option<Vec<Key>>, Refusal> {
        let client = request.client.map(|client| cx.store.clients.get(client)).transpose()?;
        let is_meant = |label: &Label| {
            label.name == request.name
                && client.is_none_or(|client| client.name.model() == label.scope().model())
                && request.tenant.as_ref().is_none_or(|tenant| tenant == label.scope().tenant())
        };
        let (record, mut erased) = self.ended(is_meant, request.erase, cx.store.ages.now());
        // An operator may be asking again, since a tier was down.
        if request.erase && client.is_none() {
            erased = record.book.erased_under(&request.name);
        }
        let was_known = record.book != *self.book || !erased.is_empty();
        self.commit(cx, record)?;
        Ok(was_known.then_some(erased))
    }

    /// Ends the names that an erasure of these covers.
    pub(crate) fn end_erased(
        &mut self,
        cx: &mut Context,
        selectors: &HashSet<Selector>,
    ) -> Result<(), Refusal> {
        let is_covered = |label: &Label| label.scope().selectors().any(|it| selectors.contains(&it));
        self.commit(cx, self.ended(is_covered, false, cx.store.ages.now()).0)
    }

    /// For a tier's book. Returns the keys to remove.
    pub(crate) fn merge(&mut self, cx: &mut Context, book: &Book, is_first_reading: bool) -> Vec<Key> {
        if self.is_new && (is_first_reading || !self.has_had_engine) {
            self.inherited.extend(book.labels().keys());
        }
        let mut record = self.record();
        let erased = record.book.merge(book, cx.store.ages.now());
        self.follow(cx, record);
        erased
    }

    /// For a client that has attached, or has described its weights.
    pub(crate) fn meet_engine(&mut self, cx: &mut Context) {
        self.has_had_engine = true;
        if self.book.additions().any(|(id, _)| !self.adopted.contains(&id)) {
            self.follow(cx, self.record());
        }
    }

    /// For a tier that has come up.
    pub(crate) fn wake(&mut self) {
        self.has_changed = true;
    }

    pub(crate) fn advance(&mut self, cx: &mut Context, fetcher: &mut Fetcher, writer: &mut Writer) {
        if cx.store.ages.now() >= self.next_expiry {
            let mut record = self.record();
            record.book.tidy(cx.store.ages.now());
            self.follow(cx, record);
        }
        if cx.now >= self.next_review {
            self.next_review = cx.now + REVIEW;
            cx.store.hold_kept();
            self.has_changed = true;
        }
        if !std::mem::take(&mut self.has_changed) || cx.tiers.is_empty() {
            return;
        }
        let mut runs = Vec::new();
        for addition in self.wanted() {
            // A tier sees none of the pool's hits, and would evict what the next pod needs.
            let ends = addition.chunks.chunk_by(|one, next| one.group == 0 && next.group == 0);
            for end in ends.filter_map(<[KeptChunk]>::last).filter(|end| cx.store.kept.is_held(&end.key)) {
                writer.note_use(cx, end.key);
            }
            runs.extend(missing_run(&cx.store, addition));
        }
        fetcher.bring_back(runs);
    }

    pub(crate) fn list(&self, store: &Store) -> Vec<KeptName> {
        let mut names = BTreeMap::new();
        for (id, (label, until)) in self.book.labels() {
            let scope = label.scope();
            let left = Duration::from_nanos(until.0.saturating_sub(store.ages.now().0));
            let name = KeptName {
                name: label.name.clone(),
                model: scope.model().to_owned(),
                tenant: scope.tenant().to_owned(),
                chunks: 0,
                held_chunks: 0,
                held_bytes: 0,
                seconds_left: (until != NEVER).then_some(left.as_secs_f64()),
                is_wanted: self.is_wanted(id),
            };
            names.insert(id, name);
        }
        let mut counted = HashSet::new();
        for (id, addition) in self.book.additions() {
            let name = names.get_mut(&id).expect("each addition has a label");
            for key in keys_of(addition).filter(|&key| counted.insert((id, key))) {
                let held = store.find(&key).filter(|_| store.kept.is_held(&key));
                name.chunks += 1;
                name.held_chunks += u64::from(held.is_some());
                name.held_bytes += held.map_or(0, |id| store.geometry().bytes(store.index()[id].pages));
            }
        }
        let mut names: Vec<KeptName> = names.into_values().collect();
        names.sort_by(|one, other| (&one.name, &one.tenant).cmp(&(&other.name, &other.tenant)));
        names
    }

    fn record(&self) -> KeptRecord {
        KeptRecord { book: Book::clone(&self.book), adopted: self.adopted.clone() }
    }

    /// The record with these labels ended, and the keys that this erases.
    fn ended(
        &self,
        is_meant: impl Fn(&Label) -> bool,
        erases: bool,
        now: Timestamp,
    ) -> (KeptRecord, Vec<Key>) {
        let (mut record, mut all) = (self.record(), Vec::new());
        for (id, (label, _)) in self.book.labels().into_iter().filter(|(_, (label, _))| is_meant(label)) {
            let erased: Vec<Key> = self.book.additions_to(id).filter(|_| erases).flat_map(keys_of).collect();
            all.extend(&erased);
            record.book.end(id, &label.name, erased, now);
        }
        (record, all)
    }

    /// For a change that a request asks for. If it cannot be recorded, it is not made.
    fn commit(&mut self, cx: &mut Context, record: KeptRecord) -> Result<(), Refusal> {
        if self.differs_from(&record) {
            save(cx, &record)?;
            self.apply(cx, record);
        }
        Ok(())
    }

    /// For a change that happens anyway. The next sidecar would learn of it again.
    fn follow(&mut self, cx: &mut Context, mut record: KeptRecord) {
        for (id, (label, until)) in record.book.labels() {
            let is_eligible =
                !record.adopted.contains(&id) && (until == NEVER || self.inherited.contains(&id));
            if is_eligible && cx.engines().any(|engine| is_same_model(&engine.name, &label.scope())) {
                record.adopted.insert(id);
            }
        }
        if self.differs_from(&record)
            && let Err(refusal) = save(cx, &record)
        {
            warn!("{refusal}");
        }
        self.apply(cx, record);
    }

    fn differs_from(&self, record: &KeptRecord) -> bool {
        record.book != *self.book || record.adopted != self.adopted
    }

    fn apply(&mut self, cx: &mut Context, KeptRecord { book, mut adopted }: KeptRecord) {
        let labels = book.labels();
        adopted.retain(|id| labels.contains_key(id));
        self.inherited.retain(|id| labels.contains_key(id));
        drop(labels);
        self.adopted = adopted;
        self.next_expiry = next_expiry(&book);
        self.has_changed = true;
        if book != *self.book {
            self.book = Arc::new(book);
        }
        record::hold(&mut cx.store, self.wanted());
    }

    fn is_wanted(&self, label: LabelId) -> bool {
        self.adopted.contains(&label) || !self.has_had_engine && self.inherited.contains(&label)
    }

    fn wanted(&self) -> impl Iterator<Item = &Addition> {
        self.book.additions().filter(|&(id, _)| self.is_wanted(id)).map(|(_, addition)| addition)
    }
}

fn save(cx: &Context, record: &KeptRecord) -> Result<(), Refusal> {
    let refusal =
        |error| Code::Exhausted.because(format!("cannot record what is kept beside the pool: {error}"));
    cx.host.record_kept(&record.encode()).map_err(refusal)
}

fn keys_of(addition: &Addition) -> impl Iterator<Item = Key> {
    addition.chunks.iter().map(|chunk| chunk.key)
}

fn next_expiry(book: &Book) -> Timestamp {
    book.labels().values().map(|&(_, until)| until).fold(NEVER, Timestamp::min)
}

/// A name says so only where the weights are not known.
fn is_same_model(engine: &ScopeName, kept: &ScopeName) -> bool {
    match (engine.weights(), kept.weights()) {
        (None, None) => engine.model() == kept.model(),
        _ => engine.contents().any(|one| kept.contents().any(|other| one == other)),
    }
}

/// All that a hit of the whole query needs. What its first chunk follows in the pool stays with that, so it counts too.
fn chunks_of(store: &Store, query: &Query) -> Vec<KeptChunk> {
    let (index, first) = (store.index(), query.keys.first().and_then(|key| store.find(key)));
    let mut chain: Vec<Key> = index.lineage(first).skip(1).map(|id| index[id].key).collect();
    chain.reverse();
    chain.extend(&query.keys);
    let parents = std::iter::once(None).chain(chain.iter().copied().map(Some));
    let mut chunks: Vec<KeptChunk> = chain
        .iter()
        .zip(parents)
        .map(|(&key, parent)| KeptChunk::new(key, Place::After(parent), 0))
        .collect();
    for (number, group) in query.groups.iter().enumerate() {
        let beside = |at: usize| KeptChunk::new(group.keys[at], Place::Anchored(query.keys[at]), number + 1);
        chunks.extend(group.needed(query.keys.len()).map(beside));
    }
    chunks
}

/// What the pool lacks of it, up to the first chunk that was past the cap.
fn missing_run(store: &Store, addition: &Addition) -> Option<KeptRun> {
    let within_cap = addition.chunks.iter().take_while(|chunk| !store.kept.is_refused(&chunk.key));
    let missing = within_cap.filter(|chunk| !store.has(&chunk.key));
    let items: Vec<_> = missing.map(|chunk| ((chunk.key, chunk.group.into()), chunk.place())).collect();
    (!items.is_empty()).then(|| KeptRun { scope: Arc::new(addition.label.scope()), items })
}
