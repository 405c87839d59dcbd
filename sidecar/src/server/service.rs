//! Turns a request into calls on the store, and tells the store what only the system knows: who is alive,
//! how much of the pool has memory, and the time.

use std::path::Path;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvsidecar_protocol::codec::{self, Envelope, Request};
use kvsidecar_protocol::lookup::{Hash, LookupRequestMsg, LookupResponseMsg, Scope};
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, Key, PROTOCOL_VERSION};
use tracing::{debug, info, warn};

use crate::pool::{Pool, Segment};
use crate::store::{Pin, PinOwner, Store};

/// How long a write may wait for a pool that is still growing before it evicts instead.
const GROWTH_PATIENCE: Duration = Duration::from_secs(1);

pub struct Service {
    pool: Pool,
    store: Store<Segment>,
    locations: Vec<Location>,
    pin_ttl: Duration,
    /// The connection that each client last attached on, for messages that name no client.
    attached_on: HashMap<Vec<u8>, ClientId>,
    bad_requests: u64,
}

impl Service {
    pub fn new(pool: Pool, store: Store<Segment>, socket: &Path, pin_ttl: Duration) -> Self {
        let locations = pool.files.locations(socket);
        Self { pool, store, locations, pin_ttl, attached_on: HashMap::new(), bad_requests: 0 }
    }

    pub fn upkeep(&mut self, now: Instant) {
        self.bury_the_dead();
        self.store.expire_pins(now);
        self.store.grow_to(self.pool.growth.ready_bytes());
    }

    pub fn handle(&mut self, peer: &[u8], message: &[u8]) -> Option<Vec<u8>> {
        let (envelope, request) = codec::decode_request(message);
        let reply = request.and_then(|request| self.dispatch(peer, request, envelope.seq));
        reply.unwrap_or_else(|refusal| Some(self.refuse(&refusal, envelope)))
    }

    pub fn refuse(&mut self, refusal: &Refusal, request: Envelope<'_>) -> Vec<u8> {
        self.bad_requests += 1;
        // Ever more rarely, so that a flood cannot fill the log.
        if self.bad_requests.is_power_of_two() {
            warn!(code = ?refusal.code, reason = ?refusal.message, so_far = self.bad_requests, "refused a request");
        }
        codec::encode_refusal(refusal, request)
    }

    fn dispatch(
        &mut self,
        peer: &[u8],
        request: Request,
        seq: Option<u64>,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let count = |count: u64| codec::encode(&Count { count }, seq);
        let done = |()| codec::encode(&Done {}, seq);
        Ok(Some(match request {
            Request::Lookup(Lookup { client, keys, pin }) => {
                let pin = pin.map(|id| self.pin(self.owner(peer, client), id));
                count(self.store.lookup(&keys, pin)? as u64)
            }
            Request::Acquire(request) => codec::encode(&self.store.acquire(&request)?, seq),
            Request::Reserve(request) => codec::encode(&self.reserve(&request)?, seq),
            Request::Commit(request) => count(self.store.commit(&request)?),
            Request::Release(request) => self.store.release(&request).map(done)?,
            Request::Unpin(Unpin { client, pin }) => {
                self.store.unpin(&self.owner(peer, client), &pin);
                done(())
            }
            Request::LookupRequestMsg(request) => codec::encode(&self.lookup_tokens(peer, request)?, seq),
            Request::LookupCleanupMsg(cleanup) => {
                self.store.unpin(&self.owner(peer, cleanup.client), &cleanup.lookup_id);
                return Ok(None);
            }
            Request::Hello(hello) => codec::encode(&self.welcome(&hello)?, seq),
            Request::Attach(request) => codec::encode(&self.attach(peer, &request)?, seq),
            Request::Declare(request) => self.store.declare(&request).map(done)?,
            Request::Remove(request) => count(self.store.remove(&request.keys)),
            Request::Clear(request) => {
                let chunks = self.store.clear(request.model.as_deref());
                info!(model = ?request.model, chunks, "cleared");
                count(chunks)
            }
            Request::Reset(request) => self.store.reset(&request).map(done)?,
            Request::Stats(_) => codec::encode(&Report { stats: self.statistics() }, seq),
        }))
    }

    fn welcome(&self, hello: &Hello) -> Result<Welcome, Refusal> {
        let (version, control) = (hello.version.min(PROTOCOL_VERSION), self.store.control());
        check_version(version)?;
        let size_bytes = control.geometry().data_bytes();
        Ok(Welcome { version, layout: control.layout(), size_bytes, locations: self.locations.clone() })
    }

    fn attach(&mut self, peer: &[u8], request: &Attach) -> Result<Attached, Refusal> {
        check_version(request.version)?;
        let client = request.client;
        if !self.pool.control.is_alive(client) {
            return Err(Code::NotAttached
                .because(format!("client: byte {} of the control file is not locked", client.0)));
        }
        let attached = self.store.attach(request).or_else(|_| {
            self.bury_the_dead();
            self.store.attach(request)
        })?;
        self.attached_on.retain(|_, other| *other != client);
        self.attached_on.insert(peer.to_vec(), client);
        debug!(client = client.0, model = ?request.model, "a client has attached");
        Ok(attached)
    }

    /// Grows before it evicts.
    fn reserve(&mut self, request: &Reserve) -> Result<Reserved, Refusal> {
        let usable = self.store.usable_bytes();
        if usable < self.store.control().geometry().data_bytes() {
            self.store
                .grow_to(self.pool.growth.wait_for(usable + self.store.shortfall(request), GROWTH_PATIENCE));
        }
        self.store.reserve(request)
    }

    fn lookup_tokens(
        &mut self,
        peer: &[u8],
        request: LookupRequestMsg,
    ) -> Result<LookupResponseMsg, Refusal> {
        let owner = self.owner(peer, request.client);
        let identity = match owner {
            PinOwner::Client(client) => self.store.identity(client)?,
            PinOwner::Connection(_) => None,
        };
        let scope = identity.map(|identity| Scope::new(identity, &request.tags().unwrap_or_default()));
        let key = |hash: &Hash| match *hash {
            Hash::Key(key) => Some(key),
            Hash::Integer(hash) => Some(scope.as_ref()?.key(hash)),
        };
        let keys: Vec<Key> = request.hashes.iter().map_while(key).collect();
        let hits = self.store.lookup(&keys, Some(self.pin(owner, request.lookup_id.clone())))?;
        let num_hit_tokens = request.offsets[..hits].iter().copied().map(u64::from).sum();
        Ok(LookupResponseMsg { lookup_id: request.lookup_id, num_hit_tokens })
    }

    fn statistics(&mut self) -> Statistics {
        self.upkeep(Instant::now());
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Statistics { version, bad_requests: self.bad_requests, ..self.store.statistics() }
    }

    fn owner(&self, peer: &[u8], client: Option<ClientId>) -> PinOwner {
        let client = client.or_else(|| self.attached_on.get(peer).copied());
        client.map_or_else(|| PinOwner::Connection(peer.to_vec()), PinOwner::Client)
    }

    fn pin(&self, owner: PinOwner, id: String) -> Pin {
        Pin { owner, id, expires: Instant::now() + self.pin_ttl }
    }

    fn bury_the_dead(&mut self) {
        let dead: Vec<_> =
            self.store.clients().filter(|&client| !self.pool.control.is_alive(client)).collect();
        for client in dead {
            debug!(client = client.0, "a client has gone");
            self.store.bury(client);
            self.attached_on.retain(|_, other| *other != client);
        }
    }
}

fn check_version(version: u32) -> Result<(), Refusal> {
    if !(1..=PROTOCOL_VERSION).contains(&version) {
        return Err(Code::Version.because(format!("version: {version} is not from 1 to {PROTOCOL_VERSION}")));
    }
    Ok(())
}
