//! The threads that help a process with large copies. They start when first needed, sleep between copies, and end
//! once they have been idle for a while.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use super::job::Job;
use crate::fork::Origin;

const IDLE: Duration = Duration::from_secs(5);

/// Not behind a lock, which a fork could leave locked.
static CREW: AtomicPtr<Crew> = AtomicPtr::new(std::ptr::null_mut());

pub(super) struct Crew {
    origin: Origin,
    state: Mutex<State>,
    invited: Condvar,
}

#[derive(Default)]
struct State {
    /// One entry for each helper that a job has asked for.
    invitations: VecDeque<Weak<Job>>,
    helpers: usize,
}

impl Crew {
    /// A forked child leaves its parent's crew untouched, and makes its own.
    pub(super) fn of_this_process() -> &'static Self {
        loop {
            let known = CREW.load(Ordering::Acquire);
            // SAFETY: a crew is never freed.
            if let Some(crew) = unsafe { known.as_ref() }.filter(|crew| crew.origin.is_this_process()) {
                return crew;
            }
            let new = Self { origin: Origin::here(), state: Mutex::default(), invited: Condvar::new() };
            let new = Box::into_raw(Box::new(new));
            let _ = CREW.compare_exchange(known, new, Ordering::Release, Ordering::Relaxed);
        }
    }

    /// Calls at the same time share the helpers: there are never more than one call has asked for.
    pub(super) fn invite(&'static self, job: &Arc<Job>, helpers: usize) {
        let mut state = self.state.lock().unwrap();
        state.invitations.retain(|job| job.strong_count() > 0);
        state.invitations.extend(std::iter::repeat_n(Arc::downgrade(job), helpers));
        while state.helpers < helpers {
            let thread = std::thread::Builder::new().name("kvsidecar-copy".into()).stack_size(128 << 10);
            // If the process may have no more threads, the caller does it all.
            if thread.spawn(|| self.help()).is_err() {
                break;
            }
            state.helpers += 1;
        }
        drop(state);
        (0..helpers).for_each(|_| self.invited.notify_one());
    }

    fn help(&self) {
        while let Some(invitation) = self.next_invitation() {
            if let Some(job) = invitation.upgrade() {
                job.work();
            }
        }
    }

    fn next_invitation(&self) -> Option<Weak<Job>> {
        let is_idle = |state: &mut State| state.invitations.is_empty();
        let (mut state, _) =
            self.invited.wait_timeout_while(self.state.lock().unwrap(), IDLE, is_idle).unwrap();
        let invitation = state.invitations.pop_front();
        if invitation.is_none() {
            state.helpers -= 1;
        }
        invitation
    }
}
