//! A connection's methods. Each checks its arguments, with the GIL, and hands them to the session.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvsidecar_client::{Chain, Direction, Lease, Method, Options, Origin, Restraint, Session, Terms};
use kvsidecar_protocol::messages::{
    Account, Describe, Fetched, Group, Hint, MatchChain, Matched, Outlook, Scale,
};
use kvsidecar_protocol::{ClientId, codec, limits};
use pyo3::prelude::*;

use super::{Connection, misuse, start};
use crate::account::AccountFields;
use crate::buffers::borrow;
use crate::span::Span;
use crate::transfer::Transfer;
use crate::views::Views;
use crate::{Unavailable, items, key};

/// A device, "load" or "save", a method, its bytes a second, why it cannot be used, and whether it is chosen.
type Trial = (u16, &'static str, &'static str, Option<f64>, Option<String>, bool);

/// A group's keys, `last` and `period`.
type GroupFields<'py> = (Bound<'py, PyAny>, Option<u32>, Option<u32>);

/// A chain's keys and groups, and how many chunks of it the caller holds.
type ChainFields<'py> = (Bound<'py, PyAny>, Vec<GroupFields<'py>>, u32);

/// A leg's chain, `start` and `stop`.
type LegFields = (u32, u32, u32);

/// The fields of `Matched`.
type MatchedFields = (u64, u64, Vec<u64>);

/// The fields of `Fetched`.
type FetchedFields = (u8, bool, u32);

/// The fields of `Terms`, in order.
type TermFields = (Option<String>, Option<f64>, bool, bool, String);

/// Whether a put is optional, and its tenant.
type PutFields = (bool, String);

fn chain(
    keys: &Bound<'_, PyAny>,
    parent: Option<&Bound<'_, PyAny>>,
    anchors: Option<&Bound<'_, PyAny>>,
    part: u16,
    parts: u16,
) -> PyResult<Chain> {
    codec::check_part(part, parts).map_err(misuse)?;
    let (keys, parent) = (crate::keys(keys)?, parent.map(key).transpose()?);
    let anchors = anchors.map(crate::keys).transpose()?;
    if anchors.as_ref().is_some_and(|anchors| anchors.len() != keys.len()) {
        return Err(misuse(format!("there must be one anchor for each of the {} keys", keys.len())));
    }
    let anchors = anchors.unwrap_or_default();
    codec::check_anchors(&keys, &anchors, parent).map_err(misuse)?;
    Ok(Chain { keys, parent, anchors, part, parts, optional: false, tenant: String::new() })
}

fn match_chain((keys, groups, held): ChainFields<'_>) -> PyResult<MatchChain> {
    let group = |(keys, last, period)| Ok(Group { keys: crate::keys(&keys)?, last, period });
    Ok(MatchChain {
        keys: crate::keys(&keys)?,
        groups: groups.into_iter().map(group).collect::<PyResult<_>>()?,
        held,
    })
}

fn fetched(tiers: Vec<Fetched>) -> Vec<FetchedFields> {
    tiers.into_iter().map(|fetched| (fetched.tier, fetched.is_local, fetched.chunks)).collect()
}

fn leases<'a>(spans: &'a [Bound<'_, Span>]) -> PyResult<Vec<&'a Lease>> {
    spans.iter().map(|span| span.get().lease()).collect()
}

impl Connection {
    fn terms(
        &self,
        (pin, recompute_seconds, may_outlast_timeout, peek, tenant): TermFields,
    ) -> PyResult<Terms> {
        codec::check_lookup(pin.as_deref(), recompute_seconds).map_err(misuse)?;
        self.check_tenant(&tenant)?;
        Ok(Terms { pin, recompute_seconds, may_outlast_timeout, peek, tenant })
    }

    fn for_put(&self, chain: Chain, (optional, tenant): PutFields) -> PyResult<Chain> {
        self.check_tenant(&tenant)?;
        Ok(Chain { optional, tenant, ..chain })
    }
}

#[pymethods]
impl Connection {
    #[new]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        socket: &str,
        strict: bool,
        timeout: f64,
        model: String,
        keys_name_tenant: bool,
        populate: bool,
        copy_threads: usize,
    ) -> PyResult<Self> {
        codec::text_within("model", &model, limits::MODEL_NAME_BYTES).map_err(misuse)?;
        if !(timeout > 0.0 && timeout <= 86_400.0) {
            return Err(misuse(format!("timeout must be above 0 and at most a day, not {}", timeout)));
        }
        let socket = kvsidecar_protocol::socket_path(socket).map_err(misuse)?.to_owned();
        let options = Options {
            timeout: Duration::from_secs_f64(timeout),
            model,
            keys_name_tenant,
            populate,
            copy_threads,
            sliced_put_bytes: Options::SLICED_PUT_BYTES,
        };
        let connection = Self {
            session: Mutex::new(Some((Origin::here(), start(&socket, &options)?))),
            description: Mutex::default(),
            adopted: Mutex::default(),
            logged: Mutex::default(),
            socket,
            options,
            strict,
        };
        if connection.strict {
            connection.is_connected(py)?;
        }
        Ok(connection)
    }

    /// The last two are the fields of `Restraint`.
    fn register(&self, py: Python<'_>, device: u16, promised_bytes: u64, copies_spans: bool) -> PyResult<()> {
        self.run(py, |session| session.register(device, Restraint { promised_bytes, copies_spans }))
    }

    fn close(&self, py: Python<'_>) {
        if let Some(session) = self.take_session() {
            py.detach(move || session.close());
        }
        self.release_adopted();
    }

    fn check_tenant(&self, tenant: &str) -> PyResult<()> {
        codec::check_tenant(tenant).map_err(misuse)?;
        codec::check_names(&self.options.model, tenant).map_err(misuse)
    }

    #[allow(clippy::too_many_arguments)]
    fn put(
        &self,
        keys: &Bound<'_, PyAny>,
        buffers: &Bound<'_, PyAny>,
        parent: Option<&Bound<'_, PyAny>>,
        anchors: Option<&Bound<'_, PyAny>>,
        part: u16,
        parts: u16,
        fields: PutFields,
    ) -> PyResult<u64> {
        let chain = self.for_put(chain(keys, parent, anchors, part, parts)?, fields)?;
        let (batch, owners) = borrow(buffers, chain.keys.len(), Direction::ToPool, None)?;
        let outcome = self.run_copy(keys.py(), owners, |session| session.put(&chain, &batch))?;
        self.conclude(keys.py(), outcome)
    }

    fn get_into(
        &self,
        keys: &Bound<'_, PyAny>,
        buffers: &Bound<'_, PyAny>,
        part: u16,
        tenant: &str,
    ) -> PyResult<u64> {
        self.check_tenant(tenant)?;
        let keys = crate::keys(keys)?;
        let (batch, owners) = borrow(buffers, keys.len(), Direction::FromPool, None)?;
        let outcome =
            self.run_copy(buffers.py(), owners, |session| session.get_into(&keys, part, tenant, &batch))?;
        self.conclude(buffers.py(), outcome)
    }

    #[allow(clippy::too_many_arguments)]
    fn submit_put(
        this: &Bound<'_, Self>,
        keys: &Bound<'_, PyAny>,
        buffers: &Bound<'_, PyAny>,
        parent: Option<&Bound<'_, PyAny>>,
        anchors: Option<&Bound<'_, PyAny>>,
        part: u16,
        parts: u16,
        fields: PutFields,
        after: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        let chain = this.get().for_put(chain(keys, parent, anchors, part, parts)?, fields)?;
        let (batch, owners) = borrow(buffers, chain.keys.len(), Direction::ToPool, after)?;
        let transfer = this.get().submit(|session| session.submit_put(chain, batch))?;
        Ok(Transfer::new(this, transfer, Direction::ToPool, owners))
    }

    fn submit_get(
        this: &Bound<'_, Self>,
        keys: &Bound<'_, PyAny>,
        buffers: &Bound<'_, PyAny>,
        part: u16,
        tenant: String,
        after: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        this.get().check_tenant(&tenant)?;
        let keys = crate::keys(keys)?;
        let (batch, owners) = borrow(buffers, keys.len(), Direction::FromPool, after)?;
        let transfer = this.get().submit(|session| session.submit_get(keys, part, tenant, batch))?;
        Ok(Transfer::new(this, transfer, Direction::FromPool, owners))
    }

    /// It raises if a device cannot even be opened.
    fn calibrate(&self, buffers: &Bound<'_, PyAny>, names: Vec<String>) -> PyResult<Vec<Trial>> {
        let methods: Vec<Method> =
            Method::ALL.into_iter().filter(|method| names.iter().any(|name| name == method.name())).collect();
        let (batch, owners) = borrow(buffers, buffers.len()?, Direction::FromPool, None)?;
        let trials = self.run_copy(buffers.py(), owners, |session| session.calibrate(&batch, &methods))?;
        let describe = |trial: kvsidecar_client::Trial| {
            let direction = match trial.direction {
                Direction::ToPool => "save",
                Direction::FromPool if trial.is_strided => "strided load",
                Direction::FromPool => "load",
            };
            (
                trial.device,
                direction,
                trial.method.name(),
                trial.outcome.clone().ok(),
                trial.outcome.err(),
                trial.is_chosen,
            )
        };
        Ok(trials.map_err(|fault| self.exception(&fault))?.into_iter().map(describe).collect())
    }

    fn pause_registration(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, |session| session.pause_registration())
    }

    fn registered_bytes(&self) -> PyResult<u64> {
        Ok(self.session()?.registered_bytes())
    }

    fn lookup(&self, keys: &Bound<'_, PyAny>, fields: TermFields) -> PyResult<u64> {
        let py = keys.py();
        let keys = crate::keys(keys)?;
        let terms = self.terms(fields)?;
        self.run(py, |session| session.lookup(&keys, &terms))
    }

    /// What each chain has matched, and what the tiers have supplied.
    fn match_chains(
        &self,
        py: Python<'_>,
        chains: Vec<ChainFields<'_>>,
        fields: TermFields,
    ) -> PyResult<(Vec<MatchedFields>, Vec<FetchedFields>)> {
        let chains: Vec<MatchChain> = chains.into_iter().map(match_chain).collect::<PyResult<_>>()?;
        codec::check_chains(&chains).map_err(misuse)?;
        let terms = self.terms(fields)?;
        let mut found = self.run(py, |session| session.match_chains(&chains, &[], &terms))?;
        // A sidecar that is out of reach has matched nothing.
        found.chains.resize(chains.len(), Matched::default());
        let matches =
            found.chains.into_iter().map(|matched| (matched.count, matched.leading, matched.shorter));
        Ok((matches.collect(), fetched(found.fetched)))
    }

    /// Each chain comes with its first token and the tokens in a chunk. Returns the fields of each `Leg`, how
    /// many leading chunks of the first chain are stored, and what the tiers have supplied.
    fn relay(
        &self,
        py: Python<'_>,
        chains: Vec<ChainFields<'_>>,
        scales: Vec<(u32, u32)>,
        fields: TermFields,
    ) -> PyResult<(Vec<LegFields>, u64, Vec<FetchedFields>)> {
        let chains: Vec<MatchChain> = chains.into_iter().map(match_chain).collect::<PyResult<_>>()?;
        let scales: Vec<Scale> = scales
            .into_iter()
            .map(|(first_token, chunk_tokens)| Scale { first_token, chunk_tokens })
            .collect();
        codec::check_chains(&chains).and_then(|()| codec::check_relay(&chains, &scales)).map_err(misuse)?;
        let terms = self.terms(fields)?;
        let found = self.run(py, |session| session.match_chains(&chains, &scales, &terms))?;
        let legs = found.legs.into_iter().map(|leg| (leg.chain, leg.start, leg.stop)).collect();
        Ok((legs, found.chains.first().map_or(0, |own| own.leading), fetched(found.fetched)))
    }

    fn unpin(&self, py: Python<'_>, pin: String) -> PyResult<()> {
        codec::text_within("pin", &pin, limits::ID_BYTES).map_err(misuse)?;
        self.run(py, |session| session.unpin(pin))
    }

    fn view(&self, keys: &Bound<'_, PyAny>, part: u16, writable: bool, tenant: &str) -> PyResult<Vec<Span>> {
        self.check_tenant(tenant)?;
        let py = keys.py();
        let keys = crate::keys(keys)?;
        let leases = self.run(py, |session| session.view(&keys, part, tenant))?;
        Ok(leases.into_iter().map(|lease| Span::new(lease, writable)).collect())
    }

    fn view_all(&self, keys: &Bound<'_, PyAny>, part: u16, tenant: &str) -> PyResult<Views> {
        let py = keys.py();
        let keys = crate::keys(keys)?;
        self.run(py, |session| session.view(&keys, part, tenant).map(Arc::from)).map(Views::new)
    }

    fn read_all(&self, views: &Views, buffers: &Bound<'_, PyAny>, offset: u64) -> PyResult<()> {
        let leases = views.leases()?;
        let (batch, owners) = borrow(buffers, leases.len(), Direction::FromPool, None)?;
        let read = |session: &Arc<Session>| session.read(&leases.iter().collect::<Vec<_>>(), &batch, offset);
        self.run_copy(buffers.py(), (owners, leases.clone()), read)?.map_err(|fault| self.exception(&fault))
    }

    fn view_each(&self, keys: &Bound<'_, PyAny>, tenant: &str) -> PyResult<Vec<(u32, Span)>> {
        let py = keys.py();
        let keys = crate::keys(keys)?;
        let leases = self.run(py, |session| session.view_each(&keys, 0, tenant))?;
        Ok(leases.into_iter().map(|(position, lease)| (position, Span::new(lease, false))).collect())
    }

    fn read(&self, spans: Vec<Bound<'_, Span>>, buffers: &Bound<'_, PyAny>, offset: u64) -> PyResult<()> {
        let leases = leases(&spans)?;
        let (batch, owners) = borrow(buffers, spans.len(), Direction::FromPool, None)?;
        let owners = (owners, spans.clone());
        let outcome = self.run_copy(buffers.py(), owners, |session| session.read(&leases, &batch, offset))?;
        outcome.map_err(|fault| self.exception(&fault))
    }

    fn reserve(&self, sizes: &Bound<'_, PyAny>, tenant: &str) -> PyResult<Vec<Span>> {
        self.check_tenant(tenant)?;
        let py = sizes.py();
        let sizes = items("sizes", sizes)?;
        let sizes: Vec<u64> = sizes.iter().map(|size| size.extract()).collect::<PyResult<_>>()?;
        codec::check_sizes(&sizes, true).map_err(misuse)?;
        let leases = self.run(py, |session| session.reserve(&sizes, tenant))?;
        Ok(leases.into_iter().map(|lease| Span::new(lease, true)).collect())
    }

    fn commit(
        &self,
        keys: &Bound<'_, PyAny>,
        spans: Vec<Bound<'_, Span>>,
        parent: Option<&Bound<'_, PyAny>>,
        part: u16,
        parts: u16,
    ) -> PyResult<u64> {
        let chain = chain(keys, parent, None, part, parts)?;
        let leases = leases(&spans)?;
        if leases.len() != chain.keys.len() {
            return Err(misuse(format!("there are {} spans for {} chunks", leases.len(), chain.keys.len())));
        }
        let tenant = leases.first().map_or("", |lease| lease.tenant());
        if !self.options.keys_name_tenant && leases.iter().any(|lease| lease.tenant() != tenant) {
            return Err(misuse("the spans of one commit must all be reserved for the same tenant"));
        }
        let chain = Chain { tenant: tenant.to_owned(), ..chain };
        self.run(keys.py(), |session| session.commit(&chain, &leases))
    }

    fn keep(&self, name: &str, chain: ChainFields<'_>, seconds: Option<f64>, tenant: &str) -> PyResult<u64> {
        let py = chain.0.py();
        let chain = match_chain(chain)?;
        self.check_tenant(tenant)?;
        codec::check_keep(name, seconds).map_err(misuse)?;
        codec::check_chains(std::slice::from_ref(&chain)).map_err(misuse)?;
        self.run(py, |session| session.keep_prefix(name, &chain, seconds, tenant))
    }

    fn unkeep(&self, py: Python<'_>, name: &str, tenant: &str, erase: bool) -> PyResult<bool> {
        self.check_tenant(tenant)?;
        codec::check_keep(name, None).map_err(misuse)?;
        self.run(py, |session| session.unkeep(name, tenant, erase))
    }

    fn account(&self, fields: AccountFields) -> PyResult<()> {
        let account = Account::from(fields);
        codec::check_account(&account).map_err(misuse)?;
        self.session()?.account(account);
        Ok(())
    }

    fn hint(&self, last: &Bound<'_, PyAny>, outlook: Option<&str>, session: Option<u64>) -> PyResult<()> {
        let hint = Hint { key: key(last)?, outlook: outlook.map(Outlook::named), session };
        self.run(last.py(), |session| session.hint(&hint))
    }

    fn remove(&self, keys: &Bound<'_, PyAny>, tenant: &str) -> PyResult<u64> {
        self.check_tenant(tenant)?;
        let py = keys.py();
        let keys = crate::keys(keys)?;
        self.run(py, |session| session.remove(&keys, tenant))
    }

    fn clear(&self, py: Python<'_>, model: Option<String>) -> PyResult<u64> {
        self.run(py, |session| session.clear(model))
    }

    fn flush(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let timeout = crate::seconds(timeout)?;
        self.run(py, |session| session.flush(timeout))
    }

    /// The keys that have left the pool since `after`, joined, and the position to ask from next.
    #[allow(clippy::type_complexity)]
    fn departures(
        &self,
        py: Python<'_>,
        after: Option<(u64, u64)>,
    ) -> PyResult<Option<(Option<Vec<u8>>, (u64, u64))>> {
        self.run(py, |session| {
            let reply = session.departures(after)?;
            Ok(Some((reply.keys.map(|keys| keys.iter().flat_map(|key| key.0).collect()), reply.position)))
        })
    }

    #[allow(clippy::too_many_arguments)]
    fn describe(
        &self,
        identity: &Bound<'_, PyAny>,
        fields: BTreeMap<String, String>,
        chunk_tokens: u32,
        keys_per_chunk: u16,
        tallies_loads: bool,
        served_name: String,
        unshared: Vec<String>,
    ) -> PyResult<()> {
        let description = Arc::new(Describe {
            client: ClientId::default(),
            number: 0,
            identity: key(identity)?,
            fields,
            chunk_tokens,
            keys_per_chunk,
            tallies_loads,
            served_name,
            unshared,
        });
        codec::check_description(&description).map_err(misuse)?;
        let session = self.session()?;
        *self.description.lock().unwrap() = Some(description.clone());
        session.describe(description);
        Ok(())
    }

    fn tally(&self, loaded_tokens: u64, errors: u64, audits: u64, audit_mismatches: u64) -> PyResult<()> {
        self.session()?.tally(|counts| {
            counts.loaded_tokens += loaded_tokens;
            counts.errors += errors;
            counts.audits += audits;
            counts.audit_mismatches += audit_mismatches;
        });
        Ok(())
    }

    /// The path and the size of the pool, after waiting for it as any call would. It raises instead of logging.
    fn pool(&self, py: Python<'_>) -> PyResult<(String, u64)> {
        let session = self.session()?;
        let pool = py.detach(|| session.pool());
        session.take_notices();
        let (path, bytes) = pool.map_err(|fault| Unavailable::new_err(fault.to_string()))?;
        Ok((path.display().to_string(), bytes))
    }

    #[getter]
    fn socket(&self) -> &str {
        &self.socket
    }

    /// It waits for the sidecar as any call would.
    fn is_connected(&self, py: Python<'_>) -> PyResult<bool> {
        self.run(py, |session| session.connect().map(|()| true))
    }

    /// As JSON.
    fn stats(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.run(py, |session| Ok(serde_json::to_string(&session.stats()?).ok()))
    }
}
