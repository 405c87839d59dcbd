//! The store's side of the tiers. It runs on the thread that owns the store and never waits: it hands work to
//! tasks on tokio, and acts on the events that they send back.

mod backlog;
mod events;
mod job;
mod search;
mod waiting;
mod writer;

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kvsidecar_protocol::messages::{Attach, Release, Reserve, TierStatistics};
use kvsidecar_protocol::{ClientId, Key, PROTOCOL_VERSION, limits};
use tokio::runtime::Handle;

use self::backlog::{Backlog, Cause};
pub use self::events::now;
use self::events::{Event, Events, Lender, Room, RoomRequest};
use self::job::Job;
use self::search::Search;
use self::waiting::{Task, Waiting};
pub use self::writer::Erasure;
use self::writer::Writer;
use super::Doorbell;
use crate::pool::{GROWTH_POLL, Pool, Segment};
use crate::store::{Query, Store, TierSet};
use crate::tiers::{Header, Monitored, Plan};

/// Why the tiers did not supply a lookup's next chunk. When they differ, the greatest is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall {
    Absent,
    Unreachable,
    Cleared,
    Corrupt,
    NoRoom,
    TooSlow,
}

/// What the tiers did for one lookup.
#[derive(Clone, Copy, Debug, Default)]
pub struct Provenance {
    /// How many of its hits came from each.
    pub from_tiers: [u32; limits::TIERS],
    pub shortfall: Option<Shortfall>,
    /// For a query with groups: how many leading chunks of its chain were in the pool or a tier.
    pub leading: usize,
}

/// A point in each tier's work, for `has_reached`.
pub enum Mark {
    Written(Vec<u64>),
    Erased(Vec<u64>),
}

/// `T` is whoever waits for a lookup's answer.
pub struct Tiering<T> {
    tiers: Arc<[Arc<Monitored>]>,
    backlogs: Vec<Backlog>,
    waiting: Waiting<T>,
    /// In the order of their chains. They wait only while the pool grows.
    room_requests: VecDeque<RoomRequest>,
    lender: Lender,
    events: mpsc::Receiver<Event>,
}

impl<T> Tiering<T> {
    /// Call it, and every method, within a tokio runtime. Each plan comes with its tier's name.
    pub fn start(
        plans: &[(String, Box<dyn Plan>)],
        pool: &Pool,
        store: &mut Store<Segment>,
        doorbell: Arc<Doorbell>,
    ) -> Result<Self> {
        let access = Arc::new(pool.access(store.control().geometry().data_bytes())?);
        let (client, layout) = (access.client, store.control().layout());
        store.attach(&Attach {
            version: PROTOCOL_VERSION,
            client,
            layout,
            model: String::new(),
            identity: None,
        })?;
        let (sender, events) = Events::channel(doorbell);
        let mut backlogs = Vec::new();
        for (index, (name, plan)) in plans.iter().enumerate() {
            let (tier, on_up) =
                (plan.open(&access).with_context(|| format!("cannot use the tier {name}"))?, sender.clone());
            let tier = Monitored::start(name.clone(), tier, move || on_up.send(Event::Up));
            backlogs.push(Backlog::new(index, tier.clone(), Writer::start(index, tier, sender.clone())));
        }
        let tiers = backlogs.iter().map(|backlog| backlog.tier.clone()).collect();
        let mut tiering = Self {
            tiers,
            backlogs,
            waiting: Waiting::new(),
            room_requests: VecDeque::new(),
            lender: Lender::new(access, sender),
            events,
        };
        let owed = store.set_tiers(TierSet::first(plans.len()));
        tiering.write_behind(store, &owed);
        Ok(tiering)
    }

    pub fn client(&self) -> ClientId {
        self.lender.access.client
    }

    pub fn waiting_lookups(&self) -> usize {
        self.waiting.count()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let growth = self.room_requests.front().map(|_| Instant::now() + GROWTH_POLL);
        self.waiting.next_deadline().into_iter().chain(growth).min()
    }

    pub fn askers(&mut self) -> impl Iterator<Item = &mut T> {
        self.waiting.askers()
    }

    pub fn statistics(&self) -> Vec<TierStatistics> {
        let of = |backlog: &Backlog| TierStatistics {
            queued_chunks: backlog.count() as u64,
            ..backlog.tier.statistics()
        };
        self.backlogs.iter().map(of).collect()
    }

    /// What to answer with at once, unless this lookup should wait for the tiers.
    pub fn answer_now(&self, store: &Store<Segment>, query: &Query) -> Option<Provenance> {
        let shortfall = if query.longest(|key| store.has(key)) == query.keys.len() {
            None
        } else if self.tiers.iter().all(|tier| tier.is_down()) {
            Some(Shortfall::Unreachable)
        } else if !self.waiting.has_room(query.key_count()) {
            Some(Shortfall::TooSlow)
        } else {
            return None;
        };
        Some(Provenance { shortfall, ..Provenance::default() })
    }

    /// `advance` gives the asker back, by the deadline at the latest.
    pub fn fetch(&mut self, store: &mut Store<Segment>, asker: T, query: Query, deadline: Instant) {
        self.waiting.add(store, asker, query, deadline);
    }

    /// Queues each of these chunks for the tiers that it has yet to reach.
    pub fn write_behind(&mut self, store: &Store<Segment>, keys: &[Key]) {
        for key in keys {
            let owed = store.owed(key);
            for (_, backlog) in self.backlogs.iter_mut().enumerate().filter(|&(index, _)| owed.has(index)) {
                backlog.push(store, *key, Cause::Put);
            }
        }
    }

    /// Call it after the store has done the same.
    pub fn erase(&mut self, store: &Store<Segment>, erasure: Erasure) -> Mark {
        let erasure = Arc::new(erasure);
        let erase = |backlog: &mut Backlog| {
            let may_be_queued = match &*erasure {
                Erasure::Remove(keys) => keys.iter().any(|key| backlog.has(key)),
                Erasure::Clear(_) => true,
            };
            if may_be_queued {
                backlog.forget(|key| !store.has(key));
            }
            let mark = backlog.writer.erase(erasure.clone());
            backlog.tier.count(|counts| counts.errors += u64::from(mark.is_none()));
            mark.unwrap_or(0)
        };
        Mark::Erased(self.backlogs.iter_mut().map(erase).collect())
    }

    /// The end of the writes that are queued now.
    pub fn mark(&self) -> Mark {
        Mark::Written(self.backlogs.iter().map(Backlog::mark).collect())
    }

    pub fn has_reached(&self, mark: &Mark) -> bool {
        let backlogs = self.backlogs.iter();
        match mark {
            Mark::Written(marks) => backlogs.zip(marks).all(|(backlog, &mark)| backlog.has_passed(mark)),
            Mark::Erased(marks) => {
                backlogs.zip(marks).all(|(backlog, &mark)| backlog.writer.has_erased(mark))
            }
        }
    }

    /// Acts on what has happened, and returns the lookups to answer now.
    pub fn advance(
        &mut self,
        pool: &Pool,
        store: &mut Store<Segment>,
        now: Instant,
    ) -> Vec<(T, Query, Provenance)> {
        self.give_room(pool, store);
        // Bounded, so that a busy tier cannot keep requests waiting. Each event has rung the doorbell once.
        for _ in 0..256 {
            let Ok(event) = self.events.try_recv() else { return self.finish(store, now) };
            self.act_on(pool, store, event);
        }
        self.lender.events.ring();
        self.finish(store, now)
    }

    /// Lets each tier tidy up. It blocks.
    pub fn close(&self) {
        let closed = futures_util::future::join_all(self.tiers.iter().map(|tier| tier.tier.close()));
        let _ = Handle::current().block_on(tokio::time::timeout(Duration::from_secs(2), closed));
    }

    fn finish(&mut self, store: &mut Store<Segment>, now: Instant) -> Vec<(T, Query, Provenance)> {
        let (tiers, lender) = (&self.tiers, &mut self.lender);
        self.backlogs.iter_mut().for_each(|backlog| backlog.pump(store, lender, tiers.len() as u64));
        self.waiting.advance(store, now, |id, task| {
            let (tiers, events) = (tiers.clone(), lender.events.clone());
            match task {
                Task::Search(query, present) => {
                    tokio::spawn(Search { id, query, present, tiers, events }.run())
                }
                Task::Fetch(wanted) => tokio::spawn(Job { id, wanted, tiers, events }.run()),
            };
        })
    }

    fn act_on(&mut self, pool: &Pool, store: &mut Store<Segment>, event: Event) {
        let client = self.client();
        match event {
            Event::Up => {}
            Event::Release(holds) => {
                store.release(&Release { client, holds }).expect("our own client never dies")
            }
            Event::Reserve(request) => {
                self.room_requests.push_back(request);
                self.give_room(pool, store);
            }
            Event::Arrived { job, tier, chunks } => {
                for (wanted, header, holds) in &chunks {
                    // A clear may have come while it was on its way.
                    if !is_cleared(store, header)
                        && store.admit(client, holds, *wanted, &header.model).is_ok()
                    {
                        let faster = self.backlogs[..tier].iter_mut();
                        faster.for_each(|backlog| {
                            backlog.push(store, header.key, Cause::Promoted(header.time))
                        });
                    }
                }
                self.waiting.arrived(
                    store,
                    job,
                    tier,
                    &chunks.iter().map(|(_, header, _)| header.key).collect(),
                );
            }
            Event::Searched { job, leading, longest } => self.waiting.searched(job, leading, longest),
            Event::Fetched { job, stopped_at } => self.waiting.fetched(job, stopped_at),
            Event::Written { tier, batch, chunks, outcome, lacking } => {
                self.backlogs[tier].written(store, batch, &chunks, &outcome, &lacking);
            }
        }
    }

    fn give_room(&mut self, pool: &Pool, store: &mut Store<Segment>) {
        while let Some(request) = self.room_requests.pop_front() {
            let sizes = request.headers.iter().flat_map(|header| header.lengths.iter().copied()).collect();
            let all = Reserve::new(self.client(), self.lender.next_hold(), sizes);
            if pool.is_growing_for(store, &all, request.since.elapsed()) {
                self.room_requests.push_front(request);
                return;
            }
            let mut rooms = Vec::new();
            let shortfall = request.headers.iter().try_for_each(|header| {
                rooms.push(self.make_room(store, request.parent, header)?);
                Ok(())
            });
            let _ = request.reply.send((rooms, shortfall.err()));
        }
    }

    fn make_room(
        &mut self,
        store: &mut Store<Segment>,
        parent: Option<Key>,
        header: &Header,
    ) -> Result<Room, Shortfall> {
        if is_cleared(store, header) {
            return Err(Shortfall::Cleared);
        }
        let request = Reserve {
            parent,
            ..Reserve::new(self.client(), self.lender.next_hold(), header.lengths.clone())
        };
        let parts = store.reserve(&request).map_err(|_| Shortfall::NoRoom)?.extents;
        let is_whole = parts.len() == header.lengths.len();
        let room = self.lender.pages(parts.len(), parts.into_iter().flatten().flatten().collect(), true);
        if is_whole { Ok(room) } else { Err(Shortfall::NoRoom) }
    }
}

fn is_cleared(store: &Store<Segment>, header: &Header) -> bool {
    header.time <= store.cleared_at(Some(&header.model))
}
