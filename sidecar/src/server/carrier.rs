//! Carries out the tiering's commands as tasks on tokio, and brings their events back to the store's thread.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::messages::{Attach, Fate, TierStatistics};
use kvsidecar_protocol::{HoldId, Key, PROTOCOL_VERSION};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::Doorbell;
use crate::cutoffs::Cutoff;
use crate::fleet::{Announced, ErasureLog};
use crate::pool::{Access, Pages, Pool, Segment};
use crate::store::Store;
use crate::tiering::{
    Answer, Command, Event, FlightId, Loan, Moment, Ready, Received, Removal, Tiering, Work,
};
use crate::tiers::{Arrival, Fault, Header, Monitored, Object, Planned, Progress, Traits};

/// The most events in one turn, so that a busy tier cannot keep requests waiting.
const EVENTS: usize = 1024;

enum Message {
    /// A tier has gone down or come up.
    Health(usize),
    Announced(Announced),
    /// The objects' pages stay held until the event has been handled.
    Event(Event, Vec<Object>),
}

#[derive(Clone)]
struct Mailbox {
    sender: mpsc::Sender<Message>,
    doorbell: Arc<Doorbell>,
}

impl Mailbox {
    fn send(&self, message: Message) {
        // Nobody listens once the sidecar is stopping.
        let _ = self.sender.send(message);
        self.doorbell.ring();
    }
}

/// Gives a loan's holds back once nothing has its pages.
struct Lent(Vec<HoldId>, Mailbox);

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.send(Message::Event(Event::Released(std::mem::take(&mut self.0)), Vec::new()));
    }
}

/// `T` is whoever waits for a lookup's answer.
pub struct Carrier<T> {
    pub tiering: Tiering<T>,
    pub tiers: Vec<Arc<Monitored>>,
    /// For each tier that can carry erasures.
    erasure_logs: Vec<Option<Arc<ErasureLog>>>,
    traits: Vec<Traits>,
    tasks: HashMap<FlightId, AbortHandle>,
    access: Arc<Access>,
    mailbox: Mailbox,
    messages: mpsc::Receiver<Message>,
}

impl<T> Carrier<T> {
    /// Call it, and every method, within a tokio runtime.
    pub fn start(
        plans: &[Planned],
        max_age: Option<Duration>,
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
            keys_name_tenant: true,
        })?;
        let (sender, messages) = mpsc::channel();
        let mailbox = Mailbox { sender, doorbell };
        let (mut tiers, mut traits) = (Vec::new(), Vec::new());
        let mut erasure_logs = Vec::new();
        for (index, Planned { name, plan, is_read_only }) in plans.iter().enumerate() {
            let mut tier = plan.open(&access).with_context(|| format!("cannot use the tier {name}"))?;
            if let Some(max_age) = max_age {
                tier.set_max_age(max_age);
            }
            traits.push(Traits { is_read_only: *is_read_only, ..tier.traits() });
            let health = mailbox.clone();
            let tier = Monitored::start(name.clone(), tier, move || health.send(Message::Health(index)));
            let news = mailbox.clone();
            erasure_logs.push(ErasureLog::start(tier.clone(), *is_read_only, move |announced| {
                news.send(Message::Announced(announced))
            }));
            tiers.push(tier);
        }
        let tiering = Tiering::new(&traits, client, store);
        Ok(Self { tiering, tiers, erasure_logs, traits, tasks: HashMap::new(), access, mailbox, messages })
    }

    pub fn statistics(&self) -> Vec<TierStatistics> {
        let mut all = self.tiering.statistics();
        for (counts, log) in all.iter_mut().zip(&self.erasure_logs) {
            log.iter().for_each(|log| log.add_counts(counts));
        }
        self.tiers.iter().zip(all).map(|(tier, counts)| tier.describe(counts)).collect()
    }

    /// Makes a cutoff hold for the sidecars that share a tier with this one.
    pub fn announce(&self, cutoff: &Cutoff) {
        self.erasure_logs.iter().flatten().for_each(|log| log.announce(cutoff.clone()));
    }

    /// What an erasure does to each tier's objects.
    pub fn fates(&self, is_announced: bool) -> Vec<Fate> {
        let fate = |(traits, log): (&Traits, &Option<Arc<ErasureLog>>)| match log {
            _ if traits.is_read_only => Fate::OutOfReach,
            _ if !traits.is_shared => Fate::Deleted,
            Some(log) if is_announced => log.fate(),
            Some(_) => Fate::Kept,
            None => Fate::OutOfReach,
        };
        self.traits.iter().zip(&self.erasure_logs).map(fate).collect()
    }

    /// Takes in what has happened. It stops at other sidecars' cutoffs and returns them, since no later event may be
    /// handled until the store knows them.
    pub fn receive(&mut self, pool: &Pool, store: &mut Store<Segment>, now: Instant) -> Option<Announced> {
        let is_growing_for =
            &|store: &mut _, request: &_, waited| pool.is_growing_for(store, request, waited);
        let mut moment = Moment { store, now, is_growing_for };
        for (count, message) in (1..=EVENTS).zip(self.messages.try_iter()) {
            let (event, _objects) = match message {
                Message::Health(tier) => {
                    (Event::Health { tier, is_up: !self.tiers[tier].is_down() }, Vec::new())
                }
                Message::Event(event, objects) => (event, objects),
                Message::Announced(announced) => {
                    self.mailbox.doorbell.ring();
                    return Some(announced);
                }
            };
            if let Event::Ended { flight, .. } = &event {
                self.tasks.remove(flight);
            }
            self.tiering.handle(&mut moment, event);
            if count == EVENTS {
                self.mailbox.doorbell.ring();
            }
        }
        None
    }

    /// Starts what is to be done next, and returns the lookups to answer now.
    pub fn advance(&mut self, pool: &Pool, store: &mut Store<Segment>, now: Instant) -> Vec<Ready<T>> {
        let is_growing_for =
            &|store: &mut _, request: &_, waited| pool.is_growing_for(store, request, waited);
        let answers = self.tiering.advance(&mut Moment { store, now, is_growing_for });
        self.tiering.take_commands().into_iter().for_each(|command| self.carry_out(command));
        answers
    }

    /// Lets each tier tidy up. It blocks.
    pub fn close(&self) {
        let closed = futures_util::future::join_all(self.tiers.iter().map(|tier| tier.tier.close()));
        let _ = Handle::current().block_on(tokio::time::timeout(Duration::from_secs(2), closed));
    }

    fn carry_out(&mut self, command: Command) {
        match command {
            Command::Start { flight, tier, work } => {
                let mut work = self.prepare(flight, tier, work);
                let mailbox = self.mailbox.clone();
                let monitored = self.tiers[tier].clone();
                let needs_log = matches!(work, Work::Peek(_) | Work::Read(_) | Work::Write { .. });
                let log = self.erasure_logs[tier].clone().filter(|_| needs_log);
                // The tasks may run in any order, but no later flight can write before this moment.
                let started = Instant::now();
                let task = tokio::spawn(async move {
                    let mut objects = Vec::new();
                    let outcome = async {
                        if let Some(log) = log {
                            monitored.run(log.until_read().map(Ok)).await?;
                            if let Work::Write { chunks, .. } = &mut work {
                                chunks.retain(|(header, _)| !log.covers(header));
                            }
                        }
                        run(&monitored, work, started, &mut objects).await
                    };
                    let outcome = outcome.await;
                    mailbox.send(Message::Event(Event::Ended { flight, tier, outcome }, objects));
                });
                self.tasks.insert(flight, task.abort_handle());
            }
            Command::Cancel { flight, tier, is_stalled } => {
                self.tasks.remove(&flight).inspect(|task| task.abort());
                if is_stalled {
                    self.tiers[tier].suspect();
                }
            }
        }
    }

    /// Ties each loan to its pages here, so that it comes back even if the task never runs.
    fn prepare(&self, flight: FlightId, tier: usize, work: Work) -> Work<Pages, Object> {
        let pages = |Loan { holds, extents }, is_reservation| {
            Pages::new(self.access.clone(), extents, is_reservation, Lent(holds, self.mailbox.clone()))
        };
        let (mailbox, monitored) = (self.mailbox.clone(), self.tiers[tier].clone());
        let report = move |bytes| {
            monitored.note_flow();
            mailbox.send(Message::Event(Event::Progress { flight, bytes }, Vec::new()));
        };
        let progress = Arc::new(Progress::new(report));
        match work {
            Work::Contains(keys) => Work::Contains(keys),
            Work::Peek(keys) => Work::Peek(keys),
            Work::Remove(removal) => Work::Remove(removal),
            Work::Clear(cutoffs) => Work::Clear(cutoffs),
            Work::Read(chunks) => {
                let empty = |(key, loan)| Object::empty(key, pages(loan, true), progress.clone());
                Work::Read(chunks.into_iter().map(empty).collect())
            }
            Work::Write { chunks, touch } => {
                let chunks = chunks.into_iter().map(|(header, loan)| (header, pages(loan, false))).collect();
                Work::Write { chunks, touch }
            }
        }
    }
}

/// What was read is left in `filled`.
async fn run(
    monitored: &Monitored,
    work: Work<Pages, Object>,
    started: Instant,
    filled: &mut Vec<Object>,
) -> Result<Answer, Fault> {
    let tier = &monitored.tier;
    Ok(match work {
        Work::Contains(keys) => Answer::Contains(monitored.run(tier.contains(&keys)).await?),
        Work::Peek(keys) => {
            let found = monitored.run(tier.find(&keys)).await?;
            let decode = |(bytes, key): (&Vec<u8>, &Key)| Header::decode(bytes, key);
            Answer::Headers(found.iter().zip(&keys).map(decode).collect())
        }
        Work::Read(objects) => {
            let (objects, arrivals): (_, Vec<_>) =
                monitored.run(tier.read(objects)).await?.into_iter().unzip();
            *filled = objects;
            let check = |(object, arrival): (&Object, Arrival)| match arrival {
                Arrival::Absent => Received::Absent,
                Arrival::Damaged => Received::Wrong,
                Arrival::Filled => object.verify().map_or(Received::Wrong, Received::Intact),
            };
            Answer::Read(filled.iter().zip(arrivals).map(check).collect())
        }
        Work::Write { chunks, touch } => {
            let objects = chunks.into_iter().map(|(header, pages)| Object::seal(&header, pages)).collect();
            monitored.run(tier.write(objects)).await?;
            let lacking =
                if touch.is_empty() { Ok(Vec::new()) } else { monitored.run(tier.touch(&touch)).await };
            Answer::Written { lacking: lacking.unwrap_or_default() }
        }
        Work::Remove(Removal { mut keys, tenant }) => {
            if let Some(tenant) = tenant {
                let foreign = of_other_tenants(monitored, &keys, &tenant).await?;
                keys.retain(|key| !foreign.contains(key));
            }
            if !keys.is_empty() {
                monitored.run(tier.remove(&keys)).await?;
            }
            Answer::Removed
        }
        Work::Clear(cutoffs) => {
            // It may read the header of every file on a large disk.
            Answer::Cleared(monitored.run_within(Duration::MAX, tier.clear(&cutoffs, started)).await?)
        }
    })
}

/// The keys whose objects have an intact header that names another tenant than this.
async fn of_other_tenants(monitored: &Monitored, keys: &[Key], tenant: &str) -> Result<HashSet<Key>, Fault> {
    let (tier, mut foreign) = (&monitored.tier, HashSet::new());
    for keys in keys.chunks(tier.traits().asked_keys) {
        let has = monitored.run(tier.contains(keys)).await?;
        let present: Vec<Key> = keys.iter().zip(has).filter(|&(_, has)| has).map(|(&key, _)| key).collect();
        let mut left = &present[..];
        while !left.is_empty() {
            let found = monitored.run(tier.find(left)).await?;
            let headers = found.iter().zip(left).filter_map(|(bytes, key)| Header::decode(bytes, key));
            foreign
                .extend(headers.filter(|header| header.namespace.tenant != tenant).map(|header| header.key));
            // The key after the last header has gone meanwhile.
            left = left.get(found.len() + 1..).unwrap_or_default();
        }
    }
    Ok(foreign)
}
