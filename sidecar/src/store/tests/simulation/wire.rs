//! The clients' transport. Their messages wait here until the world carries or loses them.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::sync::{Arc, Mutex, Weak};

use kvsidecar_client::{ControlWords, Exchange, Fault, MappedPool, Mapping, Transport};
use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::control::{Header, Memory};
use kvsidecar_protocol::messages::Welcome;

use super::process::pause;
use crate::store::audit::Heap;

#[derive(Default)]
pub struct Network {
    /// Each with its number.
    pub requests: VecDeque<(u64, Vec<u8>)>,
    /// By the number of the request. `None` makes its sender time out.
    pub replies: BTreeMap<u64, Option<Vec<u8>>>,
    pub locks: Vec<Lock>,
    sent: u64,
}

/// What shows that a client is alive.
pub struct Lock {
    pub client: ClientId,
    pub process: usize,
    pub mapping: Weak<()>,
}

pub struct Wire {
    pub process: usize,
    pub network: Arc<Mutex<Network>>,
    pub heap: Heap,
    pub data: Arc<File>,
}

struct Sent<'a> {
    network: &'a Mutex<Network>,
    number: u64,
}

struct MappedControl {
    heap: Heap,
    _lock: Arc<()>,
}

impl Transport for Wire {
    fn send(&self, request: &[u8]) -> Result<Box<dyn Exchange + '_>, Fault> {
        let mut network = self.network.lock().unwrap();
        network.sent += 1;
        let number = network.sent;
        network.requests.push_back((number, request.to_vec()));
        drop(network);
        pause()?;
        Ok(Box::new(Sent { network: &self.network, number }))
    }

    fn map(&self, welcome: &Welcome) -> Result<MappedPool, Fault> {
        let locks = &mut self.network.lock().unwrap().locks;
        let client = ClientId(locks.len() as u64 + 1);
        let lock = Arc::new(());
        locks.push(Lock { client, process: self.process, mapping: Arc::downgrade(&lock) });
        let data = Mapping::new(&self.data, 0, welcome.size_bytes, true)?;
        let control = Box::new(MappedControl { heap: self.heap.clone(), _lock: lock });
        Ok(MappedPool { client, path: "pool".into(), data, control })
    }

    fn close(&self) {}
}

impl Exchange for Sent<'_> {
    fn receive(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        let reply = self.network.lock().unwrap().replies.remove(&self.number);
        match reply {
            Some(reply) => reply.map(Some).ok_or(Fault::Timeout),
            None => pause().map(|()| None),
        }
    }
}

impl ControlWords for MappedControl {
    fn word(&self, offset: u64) -> Option<u64> {
        let index = offset as usize / 8;
        let word = self.heap.load(index);
        // A chunk can be replaced just after its generation was read.
        if index > Header::Lead as usize {
            pause().ok()?;
        }
        Some(word)
    }
}
