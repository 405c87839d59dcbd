//! The clients' transport. Their messages wait here until the world carries or loses them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use kvsidecar_client::{ControlWords, Exchange, Fault, MappedPool, Mapping, Transport};
use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::control::{Header, Memory};
use kvsidecar_protocol::messages::Welcome;

use super::process::pause;
use crate::core::books::Heap;
use crate::core::tests::network::Pool;

pub(crate) struct Request {
    pub node: usize,
    pub number: u64,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Mail {
    pub requests: VecDeque<Request>,
    /// By the number of the request. `None` makes its sender time out.
    pub replies: BTreeMap<u64, Option<Vec<u8>>>,
    /// It numbers the requests and the clients, from a number that no direct caller has.
    sent: u64,
}

impl Mail {
    fn next_number(&mut self) -> u64 {
        self.sent += 1;
        1000 + self.sent
    }
}

pub(crate) struct Wire {
    pub node: usize,
    pub pool: Pool,
    pub mail: Arc<Mutex<Mail>>,
    pub clients: Arc<Mutex<Vec<ClientId>>>,
}

struct Sent<'a> {
    mail: &'a Mutex<Mail>,
    number: u64,
}

struct MappedControl {
    heap: Heap,
    _lock: Arc<()>,
}

impl Transport for Wire {
    fn send(&self, request: &[u8]) -> Result<Box<dyn Exchange + '_>, Fault> {
        let mut mail = self.mail.lock().unwrap();
        let number = mail.next_number();
        mail.requests.push_back(Request { node: self.node, number, bytes: request.to_vec() });
        drop(mail);
        Ok(Box::new(Sent { mail: &self.mail, number }))
    }

    fn map(&self, welcome: &Welcome) -> Result<MappedPool, Fault> {
        let client = ClientId(self.mail.lock().unwrap().next_number());
        self.clients.lock().unwrap().push(client);
        let data = Mapping::new(&self.pool.data.file, 0, welcome.size_bytes, true)?;
        let control = Box::new(MappedControl { heap: self.pool.heap.clone(), _lock: self.pool.lock(client) });
        Ok(MappedPool { client, path: "pool".into(), data, control })
    }

    fn close(&self) {}
}

impl Exchange for Sent<'_> {
    fn receive(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        // Anything may happen between the arrival of a reply and its use.
        pause()?;
        let reply = self.mail.lock().unwrap().replies.remove(&self.number);
        reply.map(|reply| reply.ok_or(Fault::Timeout)).transpose()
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
