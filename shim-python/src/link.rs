//! Requests and replies over ZeroMQ. Each call in progress has a socket to itself, so threads never wait for
//! one another, and a socket whose reply did not come is thrown away with whatever it has queued.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use kvsidecar_protocol::codec;
use kvsidecar_protocol::messages::Call;

use crate::attachment::Attachment;
use crate::error::{Fault, Result};
use crate::spin::Spin;

/// How often a waiting call looks whether there is still any point.
const SLICE_MS: i32 = 20;
const IDLE_SOCKETS: usize = 16;

pub struct Link {
    idle: Mutex<Vec<(zmq::Socket, Spin)>>,
    context: zmq::Context,
    endpoint: String,
    requests: AtomicU64,
    closed: AtomicBool,
}

impl Link {
    pub fn new(path: &str) -> Self {
        Self {
            idle: Mutex::default(),
            context: zmq::Context::new(),
            endpoint: format!("ipc://{path}"),
            requests: AtomicU64::new(0),
            closed: AtomicBool::new(false),
        }
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::Release);
        self.idle.lock().unwrap().clear();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    /// Given an attachment, the call ends as soon as that shows a restart.
    pub fn call<C: Call>(
        &self,
        request: &C,
        attachment: Option<&Attachment>,
        deadline: Instant,
    ) -> Result<C::Reply> {
        let idle = self.idle.lock().unwrap().pop();
        let (socket, mut spin) = match idle {
            Some(idle) => idle,
            None => (self.connect()?, Spin::default()),
        };
        let seq = self.requests.fetch_add(1, Ordering::Relaxed);
        let epoch = attachment.map(Attachment::epoch);
        let message = codec::encode(request, Some(seq));
        while let Err(error) = socket.send(&message, zmq::DONTWAIT) {
            if error != zmq::Error::EINTR {
                return Err(error.into());
            }
        }

        let (mut reply, mut slices) = (zmq::Message::new(), 0);
        let mut was_late = false;
        let early = spin.until(|| socket.recv(&mut reply, zmq::DONTWAIT).ok());
        while early.is_none() {
            match socket.recv(&mut reply, 0) {
                Ok(()) => break,
                Err(zmq::Error::EAGAIN | zmq::Error::EINTR) => slices += 1,
                Err(error) => return Err(error.into()),
            }
            if self.is_closed() {
                return Err(Fault::Closed);
            }
            if attachment.is_some_and(|it| Some(it.epoch()) != epoch || it.is_stale() && slices > 5) {
                return Err(Fault::Restarted);
            }
            // One more slice, in case it was this process that was paused, and the reply is on its way in.
            if std::mem::replace(&mut was_late, Instant::now() >= deadline) {
                return Err(Fault::Timeout);
            }
        }
        let mut idle = self.idle.lock().unwrap();
        if idle.len() < IDLE_SOCKETS && !self.is_closed() {
            idle.push((socket, spin));
        }
        drop(idle);
        Ok(codec::decode_reply(&reply, seq)?)
    }

    fn connect(&self) -> Result<zmq::Socket> {
        let socket = self.context.socket(zmq::DEALER)?;
        socket.set_linger(0)?;
        socket.set_rcvtimeo(SLICE_MS)?;
        socket.set_reconnect_ivl(10)?;
        socket.set_reconnect_ivl_max(100)?;
        socket.connect(&self.endpoint)?;
        Ok(socket)
    }
}
