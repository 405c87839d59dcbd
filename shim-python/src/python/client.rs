//! A session as Python sees it: arguments are checked with the GIL, the work is done without it, and a
//! sidecar that is out of reach becomes a miss or an exception.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvsidecar_protocol::messages::{Clear, Departures, Describe, Lookup, Remove, Reset, Stats, Unpin};
use kvsidecar_protocol::{ClientId, codec, limits};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use super::buffers::Borrowed;
use super::span::Span;
use super::{Unavailable, items, key};
use crate::copy::Direction;
use crate::error::{Fault, Result};
use crate::fork::Origin;
use crate::session::{Notice, Options, Session};
use crate::transfer::{Chain, Lease};

#[pyclass(frozen, module = "kvsidecar._core")]
pub struct Connection {
    /// `None` once closed. Locked only with the GIL held, so never at a fork.
    session: Mutex<Option<(Origin, Arc<Session>)>>,
    /// For a forked child's session. Locked only with the GIL held, too.
    description: Mutex<Option<Arc<Describe>>>,
    logged: Mutex<HashSet<String>>,
    options: Options,
    strict: bool,
}

fn misuse(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn chain(
    keys: &Bound<'_, PyAny>,
    parent: Option<&Bound<'_, PyAny>>,
    part: u16,
    parts: u16,
) -> PyResult<Chain> {
    codec::check_part(part, parts).map_err(misuse)?;
    Ok(Chain { keys: super::keys(keys)?, parent: parent.map(key).transpose()?, part, parts })
}

fn leases<'a>(spans: &'a [Bound<'_, Span>]) -> PyResult<Vec<&'a Lease>> {
    spans.iter().map(|span| span.get().lease()).collect()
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
        populate: bool,
        cuda_device: Option<u16>,
        copy_threads: usize,
    ) -> PyResult<Self> {
        codec::text_within("model", &model, limits::MODEL_NAME_BYTES).map_err(misuse)?;
        if !(timeout > 0.0 && timeout <= 86_400.0) {
            return Err(misuse(format!("timeout must be above 0 and at most a day, not {}", timeout)));
        }
        let options = Options {
            socket: kvsidecar_protocol::socket_path(socket).map_err(misuse)?.to_owned(),
            timeout: Duration::from_secs_f64(timeout),
            model,
            populate,
            cuda_device,
            copy_threads,
        };
        let session = Mutex::new(Some((Origin::here(), start(&options)?)));
        let connection =
            Self { session, description: Mutex::default(), logged: Mutex::default(), options, strict };
        if connection.strict {
            connection.nonce(py)?;
        }
        Ok(connection)
    }

    fn close(&self, py: Python<'_>) {
        if let Some(session) = self.take_session() {
            py.detach(move || session.close());
        }
    }

    fn put(
        &self,
        keys: &Bound<'_, PyAny>,
        buffers: &Bound<'_, PyAny>,
        parent: Option<&Bound<'_, PyAny>>,
        part: u16,
        parts: u16,
    ) -> PyResult<u64> {
        let chain = chain(keys, parent, part, parts)?;
        let borrowed = Borrowed::new(buffers, chain.keys.len(), Direction::ToPool)?;
        self.run(keys.py(), |session| session.put(&chain, &borrowed.batch))
    }

    fn get_into(&self, keys: &Bound<'_, PyAny>, buffers: &Bound<'_, PyAny>, part: u16) -> PyResult<u64> {
        let (py, keys) = (keys.py(), super::keys(keys)?);
        let borrowed = Borrowed::new(buffers, keys.len(), Direction::FromPool)?;
        self.run(py, |session| session.get_into(&keys, part, &borrowed.batch))
    }

    fn lookup(&self, keys: &Bound<'_, PyAny>, pin: Option<String>) -> PyResult<u64> {
        let (py, keys) = (keys.py(), super::keys(keys)?);
        codec::text_within("pin", pin.as_deref().unwrap_or_default(), limits::ID_BYTES).map_err(misuse)?;
        self.run(py, |session| {
            let was_down = session.is_down();
            let deadline = session.deadline();
            let reply = session.attempt(deadline, |attachment| {
                // The keeper would too, but maybe not before this lookup's tokens have to be counted.
                session.describe(attachment, deadline)?;
                let (client, wait_ms) = (Some(attachment.id), session.tier_wait_ms());
                let request = Lookup { client, keys: keys.clone(), pin: pin.clone(), wait_ms };
                session.link.call(&request, Some(attachment), deadline)
            });
            if let Some(pin) = pin.filter(|_| reply.is_err() && !was_down) {
                unpin_later(session, pin);
            }
            Ok(reply?.count)
        })
    }

    fn unpin(&self, py: Python<'_>, pin: String) -> PyResult<()> {
        codec::text_within("pin", &pin, limits::ID_BYTES).map_err(misuse)?;
        self.run(py, |session| {
            let reply = session.ask(|attachment| Unpin { client: Some(attachment.id), pin: pin.clone() });
            reply.map(drop).inspect_err(|_| unpin_later(session, pin))
        })
    }

    fn view(&self, keys: &Bound<'_, PyAny>, part: u16, writable: bool) -> PyResult<Vec<Span>> {
        let (py, keys) = (keys.py(), super::keys(keys)?);
        let leases = self.run(py, |session| session.view(&keys, part))?;
        Ok(leases.into_iter().map(|lease| Span::new(lease, writable)).collect())
    }

    fn read(&self, spans: Vec<Bound<'_, Span>>, buffers: &Bound<'_, PyAny>, offset: u64) -> PyResult<()> {
        let (leases, borrowed) = (leases(&spans)?, Borrowed::new(buffers, spans.len(), Direction::FromPool)?);
        let session = self.session()?;
        buffers
            .py()
            .detach(|| session.read(&leases, &borrowed.batch, offset))
            .map_err(|fault| self.exception(&fault))
    }

    fn reserve(&self, sizes: &Bound<'_, PyAny>) -> PyResult<Vec<Span>> {
        let (py, sizes) = (sizes.py(), items("sizes", sizes)?);
        let sizes: Vec<u64> = sizes.iter().map(|size| size.extract()).collect::<PyResult<_>>()?;
        codec::check_sizes(&sizes, true).map_err(misuse)?;
        let leases = self.run(py, |session| session.reserve(&sizes))?;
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
        let (chain, leases) = (chain(keys, parent, part, parts)?, leases(&spans)?);
        if leases.len() != chain.keys.len() {
            return Err(misuse(format!("there are {} spans for {} chunks", leases.len(), chain.keys.len())));
        }
        self.run(keys.py(), |session| session.commit_leases(&chain, &leases))
    }

    fn remove(&self, keys: &Bound<'_, PyAny>) -> PyResult<u64> {
        let (py, keys) = (keys.py(), super::keys(keys)?);
        self.run(py, |session| {
            Ok(session.ask(|_| Remove { keys: keys.clone(), wait_ms: session.tier_wait_ms() })?.count)
        })
    }

    fn clear(&self, py: Python<'_>, model: Option<String>) -> PyResult<u64> {
        self.run(py, |session| {
            Ok(session.ask(|_| Clear { model: model.clone(), wait_ms: session.tier_wait_ms() })?.count)
        })
    }

    fn flush(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        if timeout.is_nan() || timeout < 0.0 {
            return Err(misuse(format!("timeout must be 0 or more, not {timeout}")));
        }
        self.run(py, |session| session.flush(Duration::from_secs_f64(timeout.min(86_400.0))))
    }

    /// The keys that have left the pool since `after`, joined, and the position to ask from next.
    #[allow(clippy::type_complexity)]
    fn departures(
        &self,
        py: Python<'_>,
        after: Option<(u64, u64)>,
    ) -> PyResult<Option<(Option<Vec<u8>>, (u64, u64))>> {
        self.run(py, |session| {
            let reply = session.ask(|_| Departures { after })?;
            Ok(Some((reply.keys.map(|keys| keys.iter().flat_map(|key| key.0).collect()), reply.position)))
        })
    }

    /// Never waits: the keeper tells this sidecar, and each later one.
    fn describe(
        &self,
        identity: &Bound<'_, PyAny>,
        fields: BTreeMap<String, String>,
        chunk_tokens: u32,
        keys_per_chunk: u16,
        tallies_loads: bool,
    ) -> PyResult<()> {
        let description = Arc::new(Describe {
            client: ClientId::default(),
            identity: key(identity)?,
            fields,
            chunk_tokens,
            keys_per_chunk,
            tallies_loads,
        });
        codec::check_description(&description).map_err(misuse)?;
        let session = self.session()?;
        *self.description.lock().unwrap() = Some(description.clone());
        session.state().description = Some(description);
        session.wake_keeper();
        Ok(())
    }

    /// Never waits: the keeper tells the sidecar.
    fn tally(&self, loaded_tokens: u64, errors: u64) -> PyResult<()> {
        let session = self.session()?;
        let mut state = session.state();
        state.loaded_tokens += loaded_tokens;
        state.errors += errors;
        drop(state);
        session.wake_keeper();
        Ok(())
    }

    /// The path and the size of the pool, after waiting for it as any call would. It raises instead of logging.
    fn pool(&self, py: Python<'_>) -> PyResult<(String, u64)> {
        let session = self.session()?;
        let attachment = py.detach(|| session.attachment(session.deadline()));
        session.take_notices();
        let attachment = attachment.map_err(|fault| Unavailable::new_err(fault.to_string()))?;
        Ok((attachment.path.display().to_string(), attachment.data.bytes()))
    }

    #[getter]
    fn socket(&self) -> &str {
        &self.options.socket
    }

    fn nonce(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.run(py, |session| session.attachment(session.deadline()).map(|_| Some(session.state().nonce)))
    }

    /// If the sidecar is out of reach, the keeper records the nonce when it is back.
    fn reset(&self, py: Python<'_>, nonce: u64) -> PyResult<bool> {
        self.run(py, |session| {
            session.state().pending_nonce = Some(nonce);
            session.ask(|attachment| Reset { client: attachment.id, nonce })?;
            session.state().pending_nonce.take_if(|pending| *pending == nonce);
            Ok(true)
        })
    }

    /// As JSON.
    fn stats(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.run(py, |session| {
            let deadline = session.deadline();
            let report = session.attempt(deadline, |attachment| {
                // So that a client sees its own counts.
                session.send_tally(attachment, deadline)?;
                session.link.call(&Stats {}, Some(attachment), deadline)
            })?;
            Ok(serde_json::to_string(&report.stats).ok())
        })
    }
}

fn unpin_later(session: &Session, pin: String) {
    let attachment = session.state().attachment.clone();
    if let Some(attachment) = attachment {
        attachment.ledger.unpin_later(pin);
    }
}

fn start(options: &Options) -> PyResult<Arc<Session>> {
    Session::start(options.clone()).map_err(|fault| PyRuntimeError::new_err(fault.to_string()))
}

impl Connection {
    /// A forked child leaves its parent's session untouched, threads and all, and starts its own.
    fn session(&self) -> PyResult<Arc<Session>> {
        let mut guard = self.session.lock().unwrap();
        let current = guard.as_mut().ok_or_else(|| misuse(Fault::Closed))?;
        if !current.0.is_this_process() {
            std::mem::forget(std::mem::replace(current, (Origin::here(), start(&self.options)?)));
            current.1.state().description = self.description.lock().unwrap().clone();
        }
        Ok(current.1.clone())
    }

    fn take_session(&self) -> Option<Arc<Session>> {
        let (origin, session) = self.session.lock().unwrap().take()?;
        if !origin.is_this_process() {
            std::mem::forget(session);
            return None;
        }
        Some(session)
    }

    /// The default of `T` is the answer that means "nothing".
    fn run<T: Default + Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Session) -> Result<T> + Send,
    ) -> PyResult<T> {
        let session = self.session()?;
        let (outcome, notices) = py.detach(move || (work(&session), session.take_notices()));
        let socket = &self.options.socket;
        for notice in notices {
            match notice {
                Notice::Lost(reason) => {
                    log(py, "warning", format!("no cache until the sidecar on {socket:?} is back: {reason}"))?
                }
                Notice::Regained => log(py, "info", format!("the sidecar on {socket:?} is back"))?,
            }
        }
        match outcome {
            Ok(value) => Ok(value),
            Err(fault) if self.strict || matches!(fault, Fault::Misuse(_) | Fault::Closed) => {
                Err(self.exception(&fault))
            }
            Err(Fault::Down(_)) => Ok(T::default()),
            Err(fault) => {
                let mut logged = self.logged.lock().unwrap();
                let is_news = logged.len() < 64 && logged.insert(fault.to_string());
                drop(logged);
                if is_news {
                    log(py, "warning", format!("a call to the sidecar on {socket:?} missed: {fault}"))?;
                }
                Ok(T::default())
            }
        }
    }

    fn exception(&self, fault: &Fault) -> PyErr {
        match fault {
            Fault::Misuse(_) | Fault::Closed => misuse(fault),
            _ => Unavailable::new_err(format!(
                "the sidecar on {:?} is unavailable: {fault}",
                self.options.socket
            )),
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(session) = self.take_session() {
            session.close();
        }
    }
}

fn log(py: Python<'_>, level: &str, message: String) -> PyResult<()> {
    py.import("logging")?
        .call_method1("getLogger", ("kvsidecar",))?
        .call_method1(level, ("%s", message))
        .map(drop)
}
