//! Carries out the core's commands as tasks on tokio, and brings their events back to the core's thread.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hashbrown::HashMap;
use kvsidecar_protocol::{ClientId, HoldId};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::calls;
use super::doorbell::Doorbell;
use crate::core::{Command, Event, Held, TaskId, Work};
use crate::pool::{Access, Pages, Pool};
use crate::tiers::{Body, Keyring, Object, Opened, Planned, Progress, Surroundings};

/// The most events in one turn, so that a busy tier cannot keep requests waiting.
const EVENTS: usize = 1024;

enum Message {
    /// A tier has gone down or come up.
    Health(usize),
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

/// Gives holds back once nothing has their pages.
struct Release(Vec<HoldId>, Mailbox);

impl Drop for Release {
    fn drop(&mut self) {
        self.1.send(Message::Event(Event::Released(std::mem::take(&mut self.0)), Vec::new()));
    }
}

pub(crate) struct Runner {
    tiers: Vec<Arc<Opened>>,
    tasks: HashMap<TaskId, AbortHandle>,
    /// `None` if there are no tiers.
    access: Option<Arc<Access>>,
    mailbox: Mailbox,
    messages: mpsc::Receiver<Message>,
}

impl Runner {
    pub(crate) fn start(
        plans: &[Planned],
        keys: &Keyring,
        max_age: Option<Duration>,
        pool: &Pool,
        size_bytes: u64,
        doorbell: Arc<Doorbell>,
    ) -> Result<Self> {
        let access = plans.first().map(|_| pool.access(size_bytes)).transpose()?.map(Arc::new);
        let (sender, messages) = mpsc::channel();
        let mailbox = Mailbox { sender, doorbell };
        let mut tiers = Vec::new();
        if let Some(pool) = access.clone() {
            let staging_tiers = plans.iter().filter(|plan| plan.stages(keys)).count();
            let surroundings = Surroundings { pool, keys: keys.clone(), max_age, staging_tiers };
            for (number, plan) in plans.iter().enumerate() {
                let mailbox = mailbox.clone();
                let tier = Opened::start(plan, &surroundings, move || mailbox.send(Message::Health(number)));
                tiers.push(Arc::new(tier.with_context(|| format!("cannot use the tier {}", plan.name))?));
            }
        }
        Ok(Self { tiers, tasks: HashMap::new(), access, mailbox, messages })
    }

    pub(crate) fn tiers(&self) -> &[Arc<Opened>] {
        &self.tiers
    }

    /// The client as which the tiers hold pages.
    pub(crate) fn client(&self) -> ClientId {
        self.access.as_ref().map(|access| access.client).unwrap_or_default()
    }

    /// What has happened. Each event comes with objects whose pages must stay held until it has been handled.
    pub(crate) fn take_events(&mut self) -> Vec<(Event, Vec<Object>)> {
        let mut events = Vec::new();
        for message in self.messages.try_iter().take(EVENTS) {
            events.push(match message {
                Message::Health(tier) => {
                    (Event::Health { tier, is_up: !self.tiers[tier].monitored.is_down() }, Vec::new())
                }
                Message::Event(event, objects) => (event, objects),
            });
            if let Some((Event::Ended { task, .. }, _)) = events.last() {
                self.tasks.remove(task);
            }
        }
        if events.len() == EVENTS {
            self.mailbox.doorbell.ring();
        }
        events
    }

    pub(crate) fn carry_out(&mut self, command: Command) {
        match command {
            Command::Start { task, tier, work } => {
                let work = self.map_pages(task, tier, work);
                let (mailbox, opened) = (self.mailbox.clone(), self.tiers[tier].clone());
                // The tasks may run in any order, but no later one can write before this moment.
                let started = Instant::now();
                let running = tokio::spawn(async move {
                    let mut objects = Vec::new();
                    let outcome = calls::run(&opened, work, started, &mut objects).await;
                    mailbox.send(Message::Event(Event::Ended { task, tier, outcome }, objects));
                });
                self.tasks.insert(task, running.abort_handle());
            }
            Command::Cancel { task, tier, is_stalled } => {
                self.tasks.remove(&task).inspect(|running| running.abort());
                if is_stalled {
                    self.tiers[tier].monitored.suspect();
                }
            }
        }
    }

    /// Lets each tier tidy up. It blocks.
    pub(crate) fn close(&self) {
        let closed = futures_util::future::join_all(self.tiers.iter().map(|tier| tier.close()));
        let _ = Handle::current().block_on(tokio::time::timeout(Duration::from_secs(2), closed));
    }

    /// Ties the holds to their pages here, so that they come back even if the task never runs.
    fn map_pages(&self, task: TaskId, tier: usize, work: Work) -> Work<Pages, Object> {
        let access = self.access.as_ref().expect("only a tier is given work");
        let pages = |Held { holds, extents }, is_reservation| {
            Pages::new(access.clone(), extents, is_reservation, Release(holds, self.mailbox.clone()))
        };
        match work {
            Work::Read(chunks) => {
                let (mailbox, monitored) = (self.mailbox.clone(), self.tiers[tier].monitored.clone());
                let progress = Arc::new(Progress::new(move |bytes| {
                    monitored.note_flow();
                    mailbox.send(Message::Event(Event::Progress { task, bytes }, Vec::new()));
                }));
                let empty =
                    |(key, held)| Object::empty(key, Body::Pages(pages(held, true)), progress.clone());
                Work::Read(chunks.into_iter().map(empty).collect())
            }
            Work::Write { chunks, touch } => {
                let chunks = chunks.into_iter().map(|(header, held)| (header, pages(held, false))).collect();
                Work::Write { chunks, touch }
            }
            Work::Contains(keys) => Work::Contains(keys),
            Work::Peek(keys) => Work::Peek(keys),
            Work::Remove(removal) => Work::Remove(removal),
            Work::Purge(purge) => Work::Purge(purge),
            Work::ReadErasures => Work::ReadErasures,
            Work::WriteErasures(erasures) => Work::WriteErasures(erasures),
        }
    }
}
