//! Replies that wait for the tiers, and the turn of the loop that sends them.

use std::time::{Duration, Instant};

use kvsidecar_protocol::codec;
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::{Code, Count, Flushed, Refusal};

use super::{Caller, Service};
use crate::pool::GROWTH_POLL;
use crate::tiering::Mark;
use crate::tiers::time;

const DEFERRED: usize = 4096;

/// The reply to a flush, or to a removal of `removed` chunks.
pub struct Deferred {
    caller: Caller,
    seq: Option<u64>,
    mark: Mark,
    deadline: Instant,
    removed: Option<u64>,
}

impl Service {
    /// The replies that are ready. Call it after each request, each ring of the doorbell and `next_deadline`.
    pub fn advance(&mut self) -> Vec<(Caller, Vec<u8>)> {
        let now = Instant::now();
        self.store.set_time(time());
        self.scrub_and_sweep(now);
        let mut replies = Vec::new();
        if now >= self.next_retry {
            self.next_retry = now + GROWTH_POLL;
            replies = self.retry_writes();
        }
        let carrier = self.carrier.as_mut();
        if let Some(announced) = carrier.and_then(|carrier| carrier.receive(&self.pool, &mut self.store, now))
        {
            self.follow_peers(announced);
        }
        replies.extend(self.continue_clear(now));
        self.note_departures();
        self.post_statistics();
        self.tend_membership();
        let Some(carrier) = &mut self.carrier else { return replies };
        let answered = carrier.advance(&self.pool, &mut self.store, now);
        let tiering = &carrier.tiering;
        let is_due =
            |deferred: &mut Deferred| now >= deferred.deadline || tiering.has_reached(&deferred.mark);
        let due = self
            .deferred
            .extract_if(.., is_due)
            .map(|it| (tiering.has_reached(&it.mark), it))
            .collect::<Vec<_>>();

        for ready in answered {
            let question = &ready.asker;
            let (timed, arrived) = (question.form.timed(), question.arrived);
            replies.push((question.caller.clone(), self.answer_fetched(ready)));
            self.observer.latencies.add(timed, arrived.elapsed());
        }
        for (done, Deferred { caller, seq, removed, .. }) in due {
            let reply =
                removed.map_or_else(|| self.flushed(done, seq), |count| codec::encode(&Count { count }, seq));
            replies.push((caller, reply));
        }
        replies
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let deferred = self.deferred.iter().map(|deferred| deferred.deadline);
        let fetches = self.carrier.as_ref().and_then(|carrier| carrier.tiering.next_deadline());
        let writes = (!self.waiting_writes.is_empty()).then_some(self.next_retry);
        let draft = self.membership.as_ref().filter(|it| it.is_drafting()).map(|_| Instant::now());
        let erasing = self.clears.next_deadline().into_iter().chain(self.next_scrub());
        deferred.chain(fetches).chain(writes).chain(draft).chain(erasing).min()
    }

    /// The end of the writes that are queued now, if there are tiers.
    pub fn mark(&self) -> Option<Mark> {
        self.carrier.as_ref().map(|carrier| carrier.tiering.mark())
    }

    pub fn has_reached(&self, mark: &Mark) -> bool {
        self.carrier.as_ref().is_none_or(|carrier| carrier.tiering.has_reached(mark))
    }

    pub fn close(&self) {
        self.carrier.iter().for_each(|carrier| carrier.close());
        self.observer.recorder.finish();
    }

    pub(super) fn flush(
        &mut self,
        caller: &Caller,
        seq: Option<u64>,
        wait: Duration,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let Some(mark) = self.mark() else { return Ok(Some(self.flushed(true, seq))) };
        if self.deferred.len() >= DEFERRED {
            return Err(
                Code::Exhausted.because(format!("the limit of {DEFERRED} waiting flushes is reached"))
            );
        }
        self.deferred.push(Deferred {
            caller: caller.clone(),
            seq,
            mark,
            deadline: Instant::now() + wait,
            removed: None,
        });
        Ok(None)
    }

    /// The reply to a removal of `count` chunks, unless it waits for the tiers to reach the mark.
    pub(super) fn reply_after_tiers(
        &mut self,
        caller: &Caller,
        seq: Option<u64>,
        mark: Option<Mark>,
        count: u64,
        deadline: Instant,
    ) -> Option<Vec<u8>> {
        let Some(mark) = mark.filter(|_| self.deferred.len() < DEFERRED) else {
            return Some(codec::encode(&Count { count }, seq));
        };
        self.deferred.push(Deferred { caller: caller.clone(), seq, mark, deadline, removed: Some(count) });
        None
    }

    /// When to stop waiting for the tiers, for a request that comes now.
    pub(super) fn deadline(&self, wait_ms: Option<u32>) -> Instant {
        let patience = wait_ms.map_or(Duration::MAX, |wait| Duration::from_millis(wait.into()));
        Instant::now() + patience.min(self.tier_deadline)
    }

    fn flushed(&self, done: bool, seq: Option<u64>) -> Vec<u8> {
        codec::encode(&Flushed { done, losses: self.store.control().get(Header::Losses) }, seq)
    }
}
