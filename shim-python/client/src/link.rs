//! Requests and their replies, and how long one is waited for.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::{Call, Hello};
use kvsidecar_protocol::{PROTOCOL_VERSION, codec};

use crate::attachment::Attachment;
use crate::error::{Fault, Result};
use crate::transport::{Exchange, Transport};

/// A sidecar that has the pool mapped anew still answers what it has been asked, within this many waits.
const WAITS_WHEN_STALE: u32 = 5;

pub(crate) struct Link {
    pub(crate) transport: Box<dyn Transport>,
    requests: AtomicU64,
    closed: AtomicBool,
}

/// A request whose reply has yet to be read.
pub(crate) struct Pending<'a> {
    link: &'a Link,
    exchange: Box<dyn Exchange + 'a>,
    seq: u64,
    /// The one in which the request was sent.
    epoch: Option<u64>,
}

impl Link {
    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        Self { transport, requests: AtomicU64::new(0), closed: AtomicBool::new(false) }
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::Release);
        self.transport.close();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    /// Given an attachment, the call ends as soon as that shows a restart.
    pub(crate) fn call<C: Call>(
        &self,
        request: &C,
        attachment: Option<&Attachment>,
        deadline: Instant,
    ) -> Result<C::Reply> {
        self.send(request, attachment)?.reply::<C>(attachment, deadline)
    }

    pub(crate) fn send(&self, request: &impl Call, attachment: Option<&Attachment>) -> Result<Pending<'_>> {
        let seq = self.requests.fetch_add(1, Ordering::Relaxed);
        let epoch = attachment.map(Attachment::epoch);
        let exchange = self.transport.send(&codec::encode(request, Some(seq)))?;
        Ok(Pending { link: self, exchange, seq, epoch })
    }
}

impl Pending<'_> {
    pub(crate) fn reply<C: Call>(
        mut self,
        attachment: Option<&Attachment>,
        deadline: Instant,
    ) -> Result<C::Reply> {
        self.wait::<C>(attachment, deadline)
    }

    /// Waits until `last`, but only while the sidecar answers other requests. Its silence is noticed within `timeout`.
    pub(crate) fn reply_while_alive<C: Call>(
        mut self,
        attachment: &Attachment,
        timeout: Duration,
        last: Instant,
    ) -> Result<C::Reply> {
        loop {
            match self.wait::<C>(Some(attachment), last.min(Instant::now() + timeout / 4)) {
                Err(Fault::Timeout) if Instant::now() < last => {}
                reply => return reply,
            }
            let hello = Hello { version: PROTOCOL_VERSION };
            self.link.call(&hello, Some(attachment), Instant::now() + timeout * 2 / 3)?;
        }
    }

    fn wait<C: Call>(&mut self, attachment: Option<&Attachment>, deadline: Instant) -> Result<C::Reply> {
        let mut waits = 0;
        let mut was_late = false;
        loop {
            if let Some(reply) = self.exchange.receive()? {
                return Ok(codec::decode_reply(&reply, self.seq)?);
            }
            waits += 1;
            if self.link.is_closed() {
                return Err(Fault::Closed);
            }
            if let Some((attachment, epoch)) = attachment.zip(self.epoch)
                && (attachment.epoch() != epoch || attachment.is_stale() && waits > WAITS_WHEN_STALE)
            {
                return Err(Fault::Restarted);
            }
            // One more wait, in case it was this process that was paused, and the reply is on its way in.
            if was_late {
                return Err(Fault::Timeout);
            }
            was_late = Instant::now() >= deadline;
        }
    }
}
