//! The replies that wait: those to a flush or a removal for the tiers, and reservations for the pool to grow.

use std::time::{Duration, Instant};

use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::limits;
use kvsidecar_protocol::messages::{Code, Count, Flushed, Refusal, Reserve, Reserved};

use super::context::{Context, GROWTH_POLL};
use super::output::ReplyTo;
use super::writes::{Mark, Writer};

const WAITS: usize = 4096;
/// How long a reservation that names no `wait_ms` waits before it evicts instead.
const DEFAULT_WAIT: Duration = Duration::from_secs(1);
/// Past this many that wait, a reservation evicts at once.
const RESERVATIONS: usize = 4 * limits::CLIENTS;

struct Wait {
    reply_to: ReplyTo,
    mark: Mark,
    deadline: Instant,
    /// How many chunks were removed. A flush has none.
    removed: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Deferred {
    waits: Vec<Wait>,
    reservations: Vec<(ReplyTo, Reserve)>,
    /// When those are next looked at.
    next_retry: Option<Instant>,
}

impl Deferred {
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.waits.iter().map(|wait| wait.deadline).chain(self.next_retry).min()
    }

    pub(crate) fn flush(&mut self, reply_to: ReplyTo, mark: Mark, deadline: Instant) -> Result<(), Refusal> {
        if self.waits.len() >= WAITS {
            return Err(Code::Exhausted.because(format!("the limit of {WAITS} waiting flushes is reached")));
        }
        self.waits.push(Wait { reply_to, mark, deadline, removed: None });
        Ok(())
    }

    pub(crate) fn count_removed(
        &mut self,
        cx: &mut Context,
        reply_to: ReplyTo,
        count: u64,
        mark: Mark,
        deadline: Instant,
    ) {
        if self.waits.len() >= WAITS {
            return cx.reply(reply_to, &Count { count });
        }
        self.waits.push(Wait { reply_to, mark, deadline, removed: Some(count) });
    }

    /// Returns a reservation unless it would evict from a pool that is still growing. Other requests then pass it.
    pub(crate) fn unless_growing(
        &mut self,
        cx: &mut Context,
        reply_to: ReplyTo,
        request: Reserve,
    ) -> Option<(ReplyTo, Reserve)> {
        let waited = cx.now - reply_to.arrived;
        if self.reservations.len() >= RESERVATIONS || !cx.is_growing_for(&request, waited) {
            return Some((reply_to, request));
        }
        let wait = request.wait_ms.map(|wait| Duration::from_millis(wait.into()));
        if waited < wait.unwrap_or(DEFAULT_WAIT) {
            self.reservations.push((reply_to, request));
            self.next_retry.get_or_insert(cx.now + GROWTH_POLL);
        } else if wait.is_some() {
            cx.reply(reply_to, &Reserved { extents: Vec::new(), growing: true, more: false });
        } else {
            return Some((reply_to, request));
        }
        None
    }

    /// The reservations that are to be tried again now.
    pub(crate) fn take_reservations(&mut self, now: Instant) -> Vec<(ReplyTo, Reserve)> {
        let due = self.next_retry.take_if(|retry| now >= *retry);
        due.map(|_| std::mem::take(&mut self.reservations)).unwrap_or_default()
    }

    /// Sends the replies whose tiers have finished, or whose time is up.
    pub(crate) fn reply(&mut self, cx: &mut Context, writer: &Writer) {
        for wait in std::mem::take(&mut self.waits) {
            let done = writer.has_reached(cx, &wait.mark);
            match wait.removed {
                _ if !done && cx.now < wait.deadline => self.waits.push(wait),
                Some(count) => cx.reply(wait.reply_to, &Count { count }),
                None => {
                    cx.reply(wait.reply_to, &Flushed { done, losses: cx.store.control.get(Header::Losses) })
                }
            }
        }
    }
}
