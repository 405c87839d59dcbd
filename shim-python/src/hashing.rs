//! Derives a prompt's keys in a few calls, which do not keep the GIL while they hash.

use kvsidecar_client::hashing::{self, Digest, Template, TokenChain};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::integers;

/// Less than this is hashed in less time than it can take to get the GIL back.
const BYTES_WITH_GIL: usize = 64 << 10;

type Keys<'py> = Vec<Bound<'py, PyBytes>>;

/// How many tokens a link covers, and that link.
type Link = (usize, Vec<u8>);

/// Places among tokens: the first, the step to the next, and how many there are.
type Steps = (usize, usize, usize);

/// The hash of each item, of the type `tag`, in a list between the encoded `before` and `after`.
#[pyfunction]
pub fn hash_each<'py>(
    py: Python<'py>,
    domain: &[u8],
    before: &[u8],
    tag: u8,
    items: Vec<PyBackedBytes>,
    after: &[u8],
) -> Keys<'py> {
    let template = Template { domain, before, after };
    let bytes = items.len() * (domain.len() + before.len() + after.len() + 64);
    to_keys(py, &hash(py, bytes, || items.iter().map(|item| template.hash(tag, item)).collect::<Vec<_>>()))
}

/// The digests of the prefixes that have these ends, and the last whole link. `last` is a link before them all.
#[pyfunction]
pub fn token_digests<'py>(
    tokens: &Bound<'py, PyAny>,
    last: Link,
    link_tokens: usize,
    ends: Steps,
) -> PyResult<(Keys<'py>, Link)> {
    let ((covered, link), (first, step, count)) = (last, ends);
    if link_tokens == 0 || step == 0 || first <= covered {
        return Err(PyValueError::new_err("a link has tokens, and each prefix must end after the last"));
    }
    let ends = (0..count).map(|number| first + number * step);
    let mut high_bits = 0;
    let read = integers::read_as(tokens, covered..ends.clone().next_back().unwrap_or(covered), |token| {
        high_bits |= token >> 32;
        (token as u32).to_le_bytes()
    })?;
    if high_bits != 0 {
        return Err(PyValueError::new_err("a token must be from 0 to 2**32 - 1"));
    }
    let mut chain = TokenChain { link, covered, link_tokens };
    let digests = hash(tokens.py(), size_of_val(&read[..]), || chain.digests(&read, ends));
    Ok((to_keys(tokens.py(), &digests), (chain.covered, chain.link)))
}

/// The keys of the chunks after `parent` that have these starts. Each covers `covered` tokens.
#[pyfunction]
pub fn linked_keys<'py>(
    domain: &[u8],
    parent: &[u8],
    tokens: &Bound<'py, PyAny>,
    starts: Steps,
    covered: usize,
    after: &[u8],
) -> PyResult<Keys<'py>> {
    let (first, step, count) = starts;
    let Some(last) = count.checked_sub(1) else { return Ok(Vec::new()) };
    let read = integers::read_as(tokens, first..first + last * step + covered, i64::to_le_bytes)?;
    let chunks = (0..count).map(|number| &read[number * step..][..covered]);
    let keys =
        hash(tokens.py(), size_of_val(&read[..]), || hashing::linked_keys(domain, parent, chunks, after));
    Ok(to_keys(tokens.py(), &keys))
}

fn hash<T: Send>(py: Python<'_>, bytes: usize, work: impl FnOnce() -> T + Send) -> T {
    if bytes < BYTES_WITH_GIL { work() } else { py.detach(work) }
}

fn to_keys<'py>(py: Python<'py>, digests: &[Digest]) -> Keys<'py> {
    digests.iter().map(|digest| PyBytes::new(py, digest)).collect()
}
