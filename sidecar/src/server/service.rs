//! Turns a request into calls on the store, and tells the store what only the system knows: who is alive,
//! how much of the pool has memory, and the time.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvsidecar_protocol::codec::{self, Envelope, Request};
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::lookup::{Hash, LookupRequestMsg, Scope};
use kvsidecar_protocol::messages::*;
use kvsidecar_protocol::{ClientId, Key, PROTOCOL_VERSION};
use tracing::{debug, warn};

use super::audit_breaker::AuditBreaker;
use super::carrier::Carrier;
use super::clears::{Asker, Clears};
use super::deferred::Deferred;
use super::departures::DepartureLog;
use super::erasing::Timers;
use super::membership::Membership;
use super::questions::{Form, Question};
use super::writes::Write;
use super::{Caller, Doorbell};
use crate::config::Config;
use crate::fleet::Exchange;
use crate::observe::{Miss, Observer, Timed};
use crate::pool::{Pool, Segment};
use crate::store::{Departure, PinOwner, Query, Store};
use crate::tiers::{Planned, time};

pub struct Service {
    pub(super) pool: Pool,
    pub(super) store: Store<Segment>,
    pub(super) carrier: Option<Carrier<Question>>,
    pub(super) membership: Option<Membership>,
    pub(super) clears: Clears,
    pub(super) deferred: Vec<Deferred>,
    pub(super) waiting_writes: Vec<Write>,
    /// When those are next looked at.
    pub(super) next_retry: Instant,
    pub(super) pin_ttl: Duration,
    pub(super) tier_deadline: Duration,
    pub(super) observer: Observer,
    pub(super) audit_breaker: AuditBreaker,
    pub(super) timers: Timers,
    departures: DepartureLog,
    locations: Vec<Location>,
    /// The connection that each client last attached on, for messages that name no client.
    attached_on: HashMap<Vec<u8>, ClientId>,
    bad_requests: u64,
}

impl Service {
    pub fn new(
        pool: Pool,
        mut store: Store<Segment>,
        socket: &Path,
        config: &Config,
        observer: Observer,
    ) -> Self {
        store.set_eviction(config.eviction);
        store.take_departures();
        store.track_leftovers(pool.files.owns_data() && store.control().get(Header::Epoch) == 1);
        if let Some(max_age) = config.max_age {
            store.set_max_age(max_age);
        }
        store.set_time(time());
        Self {
            timers: Timers::new(config.max_age),
            locations: pool.files.locations(socket),
            pool,
            store,
            carrier: None,
            membership: None,
            clears: Clears::new(),
            deferred: Vec::new(),
            waiting_writes: Vec::new(),
            next_retry: Instant::now(),
            observer,
            audit_breaker: AuditBreaker::default(),
            departures: DepartureLog::default(),
            pin_ttl: config.pin_ttl,
            tier_deadline: config.tier_deadline,
            attached_on: HashMap::new(),
            bad_requests: 0,
        }
    }

    /// `group` names the sidecars to exchange outlines with.
    pub fn start_tiers(
        &mut self,
        plans: &[Planned],
        group: Option<&str>,
        doorbell: Arc<Doorbell>,
    ) -> anyhow::Result<()> {
        if plans.is_empty() {
            return Ok(());
        }
        self.detach_dead_clients();
        let carrier =
            Carrier::start(plans, self.timers.max_age, &self.pool, &mut self.store, doorbell.clone())?;
        let tiers = carrier.tiers.iter().cloned().zip(plans.iter().map(|plan| plan.is_read_only));
        if let Some(exchange) =
            group.and_then(|group| Exchange::new(tiers, group, Arc::new(move || doorbell.ring())))
        {
            if self.store.statistics().chunks == 0 {
                exchange.gather(self.store.time_of_clear(&Selection::All));
            }
            self.membership = Some(Membership::new(exchange));
        }
        self.carrier = Some(carrier);
        Ok(())
    }

    /// Call it after `start_tiers`, so that a chunk that it evicts before a tier has it counts as lost.
    pub fn set_quotas(&mut self, config: &Config) {
        self.store.set_quotas(&config.quotas);
    }

    pub fn upkeep(&mut self, now: Instant) {
        self.detach_dead_clients();
        self.store.expire_pins(now);
        self.store.grow_to(self.pool.growth.ready_bytes());
        self.observer.recorder.hand_over();
        self.refresh_outline(now);
    }

    /// Returns the reply, unless there is none or `advance` will give it.
    pub fn handle(&mut self, caller: &Caller, message: &[u8]) -> Option<Vec<u8>> {
        let arrived = Instant::now();
        self.store.set_time(time());
        let (envelope, request) = codec::decode_request(message);
        let timed = request.as_ref().ok().and_then(Timed::of);
        let reply = request.and_then(|request| self.dispatch(caller, request, envelope.seq, arrived));
        let reply = reply.unwrap_or_else(|refusal| Some(self.refuse(&refusal, envelope)))?;
        if let Some(timed) = timed {
            self.observer.latencies.add(timed, arrived.elapsed());
        }
        Some(reply)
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
        caller: &Caller,
        request: Request,
        seq: Option<u64>,
        arrived: Instant,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let count = |count: u64| codec::encode(&Count { count }, seq);
        let done = |()| codec::encode(&Done {}, seq);
        let peer = &caller.peer[..];
        let question = |owner, pin, form| Question {
            caller: caller.clone(),
            seq,
            arrived,
            owner,
            pin,
            form,
            recompute: None,
            is_peek: false,
            tenant: String::new(),
            given: Vec::new(),
        };
        Ok(Some(match request {
            Request::Lookup(Lookup { client, keys, pin, wait_ms, recompute_seconds, peek, tenant }) => {
                let mut question = question(self.owner(peer, client), pin, Form::Chunks);
                question.recompute = recompute_seconds.map(Duration::from_secs_f64);
                question.is_peek = peek;
                question.tenant = tenant;
                return self.ask(question, vec![Query::of_chain(keys)], wait_ms);
            }
            Request::Match(Match { client, chains, pin, wait_ms, recompute_seconds, peek, tenant }) => {
                let mut question = question(self.owner(peer, client), pin, Form::Match);
                question.recompute = recompute_seconds.map(Duration::from_secs_f64);
                question.is_peek = peek;
                question.tenant = tenant;
                return self.ask(question, chains.into_iter().map(Query::from).collect(), wait_ms);
            }
            Request::Acquire(mut request) => {
                let (keys, wait_ms) = (std::mem::take(&mut request.keys), request.wait_ms);
                let query = Query { is_scattered: request.skip_missing, ..Query::of_chain(keys) };
                let tenant = std::mem::take(&mut request.tenant);
                let mut question = question(PinOwner::Client(request.client), None, Form::Acquire(request));
                question.tenant = tenant;
                return self.ask(question, vec![query], wait_ms);
            }
            Request::Reserve(request) => {
                return Ok(self.reserve(Write { caller: caller.clone(), seq, arrived, request }));
            }
            Request::Commit(mut request) => {
                let keys = [&mut request.keys[..], request.parent.as_mut_slice(), &mut request.anchors[..]];
                self.scope_write(&PinOwner::Client(request.client), &request.tenant, keys)?;
                let stored = self.store.commit(&request)?;
                self.note_commit(&request);
                self.write_behind(&request.keys);
                count(stored)
            }
            Request::Release(request) => self.store.release(&request).map(done)?,
            Request::Unpin(Unpin { client, pin }) => {
                self.unpin(&self.owner(peer, client), &pin);
                done(())
            }
            Request::LookupRequestMsg(request) => {
                let owner = self.owner(peer, request.client);
                let keys = self.keys_of(&owner, &request)?;
                let LookupRequestMsg { lookup_id, offsets, .. } = request;
                let question = question(owner, Some(lookup_id.clone()), Form::Tokens { lookup_id, offsets });
                return self.ask(question, vec![Query::of_chain(keys)], None);
            }
            Request::LookupCleanupMsg(cleanup) => {
                self.unpin(&self.owner(peer, cleanup.client), &cleanup.lookup_id);
                return Ok(None);
            }
            Request::Hello(_) => codec::encode(&self.welcome(), seq),
            Request::Attach(request) => codec::encode(&self.attach(peer, &request)?, seq),
            Request::Describe(request) => self.describe(request).map(done)?,
            Request::Tally(request) => self.tally(&request).map(done)?,
            Request::Declare(request) => self.store.declare(&request).map(done)?,
            Request::Hint(hint) => {
                self.store.hint(&hint);
                done(())
            }
            Request::Remove(Remove { client, keys, wait_ms, tenant }) => {
                let (chunks, erasure) = self.remove(&self.owner(peer, client), tenant, keys)?;
                let mark = self.erase_in_tiers(&erasure);
                return Ok(self.reply_after_tiers(caller, seq, mark, chunks, self.deadline(wait_ms)));
            }
            Request::Clear(Clear { model, wait_ms }) => {
                let asker = Asker::Client { caller: caller.clone(), seq, deadline: self.deadline(wait_ms) };
                self.clear(model.map_or(Selection::All, Selection::Model), asker)?;
                return Ok(None);
            }
            Request::Erase(Erase { selection, everywhere }) => {
                self.clear(selection, Asker::Command { caller: caller.clone(), seq, everywhere })?;
                return Ok(None);
            }
            Request::Flush(flush) => {
                return self.flush(caller, seq, Duration::from_millis(flush.wait_ms.into()));
            }
            Request::Departures(request) => {
                let epoch = self.store.control().get(Header::Epoch);
                codec::encode(&self.departures.since(&request, epoch, |key| self.store.has(key)), seq)
            }
            Request::Reuse(Reuse { action }) => {
                self.observer.recorder.control(action);
                codec::encode(&Report { stats: self.statistics() }, seq)
            }
            Request::Stats(_) => codec::encode(&Report { stats: self.statistics() }, seq),
        }))
    }

    fn welcome(&self) -> Welcome {
        let control = self.store.control();
        let (size_bytes, data_offset) = (control.geometry().data_bytes(), self.pool.data_offset());
        let locations = self.locations.clone();
        Welcome { version: PROTOCOL_VERSION, layout: control.layout(), size_bytes, data_offset, locations }
    }

    fn attach(&mut self, peer: &[u8], request: &Attach) -> Result<Attached, Refusal> {
        check_version(request.version)?;
        let client = request.client;
        if !self.pool.control.is_alive(client) {
            return Err(Code::NotAttached
                .because(format!("client: byte {} of the control file is not locked", client.0)));
        }
        let attached = self.store.attach(request).or_else(|_| {
            self.detach_dead_clients();
            self.store.attach(request)
        })?;
        self.attached_on.retain(|_, other| *other != client);
        self.attached_on.insert(peer.to_vec(), client);
        debug!(client = client.0, model = ?request.model, "a client has attached");
        Ok(attached)
    }

    pub(super) fn note_departures(&mut self) {
        for (key, departure) in self.store.take_departures() {
            let miss = match departure {
                Departure::Evicted => Miss::Evicted,
                Departure::Removed => Miss::Cleared,
                Departure::Expired => Miss::Expired,
            };
            self.observer.absences.remember(&key, miss);
            self.departures.push(key);
        }
    }

    pub(super) fn write_behind(&mut self, keys: &[Key]) {
        if let Some(carrier) = &mut self.carrier {
            carrier.tiering.write_behind(&self.store, keys);
        }
    }

    /// The keys of the leading hashes that have one.
    fn keys_of(&self, owner: &PinOwner, request: &LookupRequestMsg) -> Result<Vec<Key>, Refusal> {
        let identity = match *owner {
            PinOwner::Client(client) => self.store.identity(client)?,
            PinOwner::Connection(_) => None,
        };
        let scope = identity.map(|identity| Scope::new(identity, &request.tags().unwrap_or_default()));
        let key = |hash: &Hash| match *hash {
            Hash::Key(key) => Some(key),
            Hash::Integer(hash) => Some(scope.as_ref()?.key(hash)),
        };
        Ok(request.hashes.iter().map_while(key).collect())
    }

    pub fn statistics(&mut self) -> Statistics {
        self.upkeep(Instant::now());
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let mut statistics =
            Statistics { version, bad_requests: self.bad_requests, ..self.store.statistics() };
        if let Some(carrier) = &self.carrier {
            statistics.clients -= 1;
            statistics.waiting_lookups = carrier.tiering.waiting_lookups() as u64;
            statistics.tiers = carrier.statistics();
            (statistics.warmed_chunks, statistics.warming_chunks) = carrier.tiering.warming();
        }
        self.observer.report(&mut statistics);
        statistics
    }

    fn owner(&self, peer: &[u8], client: Option<ClientId>) -> PinOwner {
        let client = client.or_else(|| self.attached_on.get(peer).copied());
        client.map_or_else(|| PinOwner::Connection(peer.to_vec()), PinOwner::Client)
    }

    fn detach_dead_clients(&mut self) {
        let dead: Vec<_> =
            self.store.clients().filter(|&client| !self.pool.control.is_alive(client)).collect();
        for client in dead {
            debug!(client = client.0, "a client has gone");
            self.store.detach(client);
            self.observer.identities.forget(client);
            self.attached_on.retain(|_, other| *other != client);
        }
    }
}

/// The public messages are the same in each version so far.
fn check_version(version: u32) -> Result<(), Refusal> {
    if !(1..=PROTOCOL_VERSION).contains(&version) {
        return Err(Code::Version.because(format!("version: {version} is not from 1 to {PROTOCOL_VERSION}")));
    }
    Ok(())
}
