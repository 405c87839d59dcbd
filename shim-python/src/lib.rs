//! `kvsidecar._core`: the client crate as Python sees it. The package's Python modules wrap it, and it is no public
//! interface.

mod account;
mod blocks;
mod buffers;
mod chunks;
mod connection;
mod hashing;
mod integers;
mod span;
mod strided;
mod transfer;
mod views;

use std::time::Duration;

use kvsidecar_client::Method;
use kvsidecar_protocol::lookup::Scope;
use kvsidecar_protocol::{Key, limits};
use pyo3::exceptions::{PyConnectionError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyString};

pyo3::create_exception!(
    kvsidecar,
    Unavailable,
    PyConnectionError,
    "The sidecar cannot serve a strict client's call."
);

fn key(object: &Bound<'_, PyAny>) -> PyResult<Key> {
    let key = if let Ok(bytes) = object.cast::<PyBytes>() {
        Key::try_from(bytes.as_bytes())
    } else if let Ok(bytes) = object.cast::<PyByteArray>() {
        Key::try_from(&*bytes.to_vec())
    } else {
        return Err(PyTypeError::new_err(format!("a key is 32 bytes, not {}", object.get_type().name()?)));
    };
    key.map_err(PyValueError::new_err)
}

/// The items of a sequence that is within the batch limit.
fn items<'py>(what: &str, sequence: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    if sequence.is_instance_of::<PyBytes>()
        || sequence.is_instance_of::<PyByteArray>()
        || sequence.is_instance_of::<PyString>()
    {
        return Err(PyTypeError::new_err(format!(
            "{what} must be a list, not one {}",
            sequence.get_type().name()?
        )));
    }
    let items: Vec<_> = sequence.try_iter()?.take(limits::BATCH + 1).collect::<PyResult<_>>()?;
    if items.len() > limits::BATCH {
        return Err(PyValueError::new_err(format!("{what}: past the batch limit of {}", limits::BATCH)));
    }
    Ok(items)
}

fn keys(sequence: &Bound<'_, PyAny>) -> PyResult<Vec<Key>> {
    items("keys", sequence)?.iter().map(key).collect()
}

/// A timeout. Anything past a day counts as a day.
fn seconds(timeout: f64) -> PyResult<Duration> {
    if timeout.is_nan() || timeout < 0.0 {
        return Err(PyValueError::new_err(format!("timeout must be 0 or more, not {timeout}")));
    }
    Ok(Duration::from_secs_f64(timeout.min(86_400.0)))
}

/// The keys that the sidecar derives from integer hashes, for a client with this identity.
#[pyfunction]
fn scoped_keys<'py>(
    identity: &Bound<'py, PyAny>,
    mut tags: Vec<(String, String)>,
    hashes: Vec<i128>,
) -> PyResult<Vec<Bound<'py, PyBytes>>> {
    tags.sort();
    let tags: Vec<_> = tags.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    let scope = Scope::new(key(identity)?, &tags);
    Ok(hashes.into_iter().map(|hash| PyBytes::new(identity.py(), &scope.key(hash).0)).collect())
}

/// PyO3 sets some things up on first use, with the GIL released. A child that was forked just then would wait
/// for that forever, so they are used once here, and this crate makes no more of them: it has no `intern!`, nor a
/// derived `FromPyObject`, which uses that.
fn finish_lazy_set_up(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.hasattr("absent")?;
    module.get_type().name()?;
    PyList::empty(module.py()).try_iter()?.size_hint();
    u64::MAX.into_pyobject(module.py())?.extract::<i128>()?;
    let _ = module.extract::<Vec<u64>>().map_err(|error| error.to_string());
    Ok(())
}

/// Forking relies on the GIL: no thread that lacks it has a client's `session` locked.
#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    finish_lazy_set_up(module)?;
    module.add_class::<connection::Connection>()?;
    module.add_class::<transfer::Transfer>()?;
    module.add_class::<span::Span>()?;
    module.add_class::<views::Views>()?;
    module.add_class::<blocks::BlockMap>()?;
    module.add_class::<chunks::Blocks>()?;
    module.add_class::<chunks::Chunks>()?;
    module.add_class::<chunks::Tables>()?;
    module.add_class::<strided::FieldMap>()?;
    module.add_function(wrap_pyfunction!(strided::slots, module)?)?;
    module.add_function(wrap_pyfunction!(hashing::hash_each, module)?)?;
    module.add_function(wrap_pyfunction!(hashing::token_digests, module)?)?;
    module.add_function(wrap_pyfunction!(hashing::linked_keys, module)?)?;
    module.add_function(wrap_pyfunction!(scoped_keys, module)?)?;
    module.add("Unavailable", module.py().get_type::<Unavailable>())?;
    module.add("DEFAULT_SOCKET", kvsidecar_protocol::DEFAULT_SOCKET)?;
    module.add("COPY_METHODS", Method::ALL.map(Method::name))?;
    module.add("BATCH", limits::BATCH)?;
    module.add("CHAINS", limits::CHAINS)?;
    module.add("REASONS", limits::REASONS)?;
    module.add("REASON_BYTES", limits::REASON_BYTES)?;
    module.add("MATCH_KEYS", limits::MATCH_KEYS)?;
    module.add("MODEL_NAME_BYTES", limits::MODEL_NAME_BYTES)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))
}
