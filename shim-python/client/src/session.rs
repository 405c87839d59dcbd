//! Whether the sidecar is within reach, and what a call does when it is not: the first waits out its timeout,
//! and the rest fail at once until the keeper has got through again.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::messages::{Account, Call, Code, Describe, Tally};

use crate::attachment::{Attachment, Populator};
use crate::devices::Devices;
use crate::error::{Fault, Result};
use crate::lane::Lane;
use crate::link::Link;
use crate::transport::Transport;

/// How long closing waits for the sidecar to take the last counts.
const LAST_TALLY_WAIT: Duration = Duration::from_millis(100);
/// With two, one load's round trip overlaps another's copy.
const LOAD_THREADS: usize = 2;

/// How a session behaves.
#[derive(Clone)]
pub struct Options {
    /// The longest that a call waits for the sidecar.
    pub timeout: Duration,
    /// The name under which the sidecar knows the chunks that this client stores.
    pub model: String,
    /// Whether the caller keeps tenants apart by its keys, so that a tenant only says who is charged.
    pub keys_name_tenant: bool,
    /// Whether to build the pool's page tables in the background.
    pub populate: bool,
    /// The most threads that one copy on the host uses.
    pub copy_threads: usize,
    /// A put of this many bytes or more goes in slices, so that its round trips overlap its copying.
    pub sliced_put_bytes: u64,
}

impl Options {
    /// Below this, the further requests cost more than the overlap saves.
    pub const SLICED_PUT_BYTES: u64 = 32 << 20;
}

/// Something for the caller's log.
pub enum Notice {
    /// Calls miss at once, for this reason.
    Lost(String),
    /// The sidecar is back.
    Regained,
    /// Start-up has registered so many `bytes` of the pool with a device, which took some of the device's memory.
    #[allow(missing_docs)]
    Registered { bytes: u64, pool_bytes: u64, time: Duration, device_bytes: u64 },
    /// Copies to and from devices go through a buffer, since the pool cannot be registered for this reason.
    NotRegistered(String),
}

/// What only the engine knows. The fields are those of `Tally`.
#[derive(Default, PartialEq)]
#[allow(missing_docs)]
pub struct Counts {
    pub loaded_tokens: u64,
    pub errors: u64,
    pub audits: u64,
    pub audit_mismatches: u64,
    pub accounts: Vec<Account>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) attachment: Option<Arc<Attachment>>,
    /// Why calls fail at once.
    outage: Option<String>,
    /// The pool's count of losses as of the last flush, or else the first put.
    pub(crate) losses: Option<u64>,
    /// What to tell each sidecar about this client's keys. Its `client` is filled in then.
    pub(crate) description: Option<Arc<Describe>>,
    /// How many there have been.
    pub(crate) descriptions: u64,
    /// What was last told, under which id, and in which epoch.
    described: Option<(u64, ClientId, u64)>,
    /// What the engine has counted since the last `Tally`.
    pub(crate) counts: Counts,
    notices: Vec<Notice>,
}

/// A connection to the sidecar, which finds it again by itself. It is safe across threads, but a forked child
/// must leave it untouched.
pub struct Session {
    pub(crate) options: Options,
    pub(crate) link: Link,
    pub(crate) loads: Lane,
    pub(crate) saves: Lane,
    pub(crate) devices: Devices,
    /// The keeper's. Earlier attachments live on while views of them do.
    pub(crate) attachments: Mutex<Vec<Weak<Attachment>>>,
    pub(crate) populator: Mutex<Option<Populator>>,
    state: Mutex<State>,
    changed: Condvar,
    /// Held while a tally is on its way, so that whoever sends the next knows that the earlier has arrived.
    tallying: Mutex<()>,
    pub(crate) keeper: Mutex<Option<JoinHandle<()>>>,
}

impl Session {
    /// A session that attaches, and gives back what was dropped, only when its owner calls `keep`.
    pub fn without_keeper(transport: Box<dyn Transport>, options: Options) -> Arc<Self> {
        Arc::new(Self {
            devices: Devices::new(options.timeout, options.copy_threads),
            options,
            link: Link::new(transport),
            loads: Lane::new("kvsidecar-load", LOAD_THREADS),
            saves: Lane::new("kvsidecar-save", 1),
            attachments: Mutex::default(),
            populator: Mutex::default(),
            state: Mutex::default(),
            changed: Condvar::new(),
            tallying: Mutex::default(),
            keeper: Mutex::default(),
        })
    }

    /// It first finishes the transfers that were submitted. The pool stays mapped until its last lease is gone.
    pub fn close(&self) {
        self.loads.close();
        self.saves.close();
        self.devices.close();
        let attachment = self.state().attachment.clone();
        if let Some(attachment) = attachment.filter(|_| !self.is_down()) {
            let _ = self.send_tally(&attachment, Instant::now() + LAST_TALLY_WAIT);
        }
        self.link.close();
        let keeper = self.keeper.lock().unwrap().take();
        if let Some(keeper) = keeper {
            keeper.thread().unpark();
            let _ = keeper.join();
        }
        if let Some(populator) = self.populator.lock().unwrap().take() {
            populator.stop();
        }
        let attachment = self.state().attachment.take();
        self.changed.notify_all();
        drop(attachment);
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// What has happened since this was last called.
    pub fn take_notices(&self) -> Vec<Notice> {
        std::mem::take(&mut self.state().notices)
    }

    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.options.timeout
    }

    /// Less than the timeout, so that a slow tier is never taken for an outage.
    pub(crate) fn tier_wait_ms(&self) -> Option<u32> {
        Some((self.options.timeout.as_millis() * 3 / 4) as u32)
    }

    /// Runs `operation` again if the sidecar restarts or has the pool mapped anew before the deadline.
    /// The latest description goes first, since what a call stores or counts is filed under it.
    pub(crate) fn attempt<T>(
        &self,
        deadline: Instant,
        mut operation: impl FnMut(&Arc<Attachment>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let attachment = self.attachment(deadline)?;
            let described = self.send_description(&attachment, deadline);
            match described.and_then(|()| operation(&attachment)) {
                Err(Fault::Restarted) => {}
                Err(Fault::Refused(refusal)) if refusal.code == Code::NotAttached => self.detach(&attachment),
                Err(Fault::Timeout) => return Err(self.lose(&Fault::Timeout)),
                result => return result,
            }
            if Instant::now() >= deadline {
                return Err(self.lose(&Fault::Timeout));
            }
        }
    }

    /// A request that is safe to repeat.
    pub(crate) fn ask<C: Call>(&self, request: impl Fn(&Attachment) -> C) -> Result<C::Reply> {
        let deadline = self.deadline();
        self.attempt(deadline, |attachment| self.link.call(&request(attachment), Some(attachment), deadline))
    }

    /// Sends the description, unless this sidecar has it already.
    pub(crate) fn send_description(&self, attachment: &Attachment, deadline: Instant) -> Result<()> {
        let state = self.state();
        let Some(description) = &state.description else { return Ok(()) };
        let told = (state.descriptions, attachment.id, attachment.epoch());
        if state.described == Some(told) {
            return Ok(());
        }
        let request =
            Describe { client: attachment.id, number: state.descriptions, ..Describe::clone(description) };
        drop(state);
        self.link.call(&request, Some(attachment), deadline)?;
        self.state().described = Some(told);
        Ok(())
    }

    /// Sends what the engine has counted, once: counts that are lost are better than counts that are doubled.
    pub(crate) fn send_tally(&self, attachment: &Attachment, deadline: Instant) -> Result<()> {
        let _one_at_a_time = self.tallying.lock().unwrap();
        let counts = std::mem::take(&mut self.state().counts);
        if counts == Counts::default() {
            return Ok(());
        }
        let Counts { loaded_tokens, errors, audits, audit_mismatches, accounts } = counts;
        let request =
            Tally { client: attachment.id, loaded_tokens, errors, audits, audit_mismatches, accounts };
        self.link.call(&request, Some(attachment), deadline).map(drop)
    }

    pub(crate) fn attachment(&self, deadline: Instant) -> Result<Arc<Attachment>> {
        let attaching = |state: &mut State| {
            state.attachment.is_none() && state.outage.is_none() && !self.link.is_closed()
        };
        let patience = deadline.saturating_duration_since(Instant::now());
        let (state, _) = self.changed.wait_timeout_while(self.state(), patience, attaching).unwrap();
        match (&state.outage, &state.attachment) {
            _ if self.link.is_closed() => Err(Fault::Closed),
            (Some(outage), _) => Err(Fault::Down(outage.clone())),
            (None, Some(attachment)) => Ok(attachment.clone()),
            (None, None) => {
                drop(state);
                Err(self.lose(&Fault::Timeout))
            }
        }
    }

    /// Begins an outage, or gives a new reason for one.
    pub(crate) fn lose(&self, fault: &Fault) -> Fault {
        let mut state = self.state();
        let reason = fault.to_string();
        let is_news =
            state.outage.as_ref().is_none_or(|known| *known != reason && !matches!(fault, Fault::Timeout));
        if is_news {
            state.outage = Some(reason.clone());
            state.notify(Notice::Lost(reason.clone()));
        }
        drop(state);
        self.changed.notify_all();
        self.wake_keeper();
        Fault::Down(reason)
    }

    /// Whether it has the pool mapped, so that a call need not wait for the keeper.
    pub fn is_attached(&self) -> bool {
        self.state().attachment.is_some()
    }

    pub(crate) fn is_down(&self) -> bool {
        self.state().outage.is_some()
    }

    pub(crate) fn regain(&self, attachment: Arc<Attachment>) {
        let mut state = self.state();
        state.attachment = Some(attachment);
        if state.outage.take().is_some() {
            state.notify(Notice::Regained);
        }
        self.changed.notify_all();
    }

    pub(crate) fn detach(&self, attachment: &Arc<Attachment>) {
        self.state().attachment.take_if(|current| Arc::ptr_eq(current, attachment));
        self.wake_keeper();
    }

    pub(crate) fn wake_keeper(&self) {
        if let Some(keeper) = &*self.keeper.lock().unwrap() {
            keeper.thread().unpark();
        }
    }
}

impl State {
    pub(crate) fn notify(&mut self, notice: Notice) {
        if self.notices.len() < 16 {
            self.notices.push(notice);
        }
    }
}
