//! An engine's account of a request, as Python gives it.

use kvsidecar_protocol::limits;
use kvsidecar_protocol::messages::{Account, Phases};
use pyo3::prelude::*;

/// Any object with these attributes, which are those of `Account`.
#[derive(FromPyObject)]
pub struct AccountFields {
    id: String,
    pins: Vec<String>,
    tenant: String,
    prompt_tokens: u64,
    engine_tokens: u64,
    loaded_tokens: u64,
    tier_tokens: Vec<u64>,
    reason: Option<String>,
    seconds: (f64, f64, f64, f64),
    seconds_per_token: Option<f64>,
}

impl From<AccountFields> for Account {
    /// An id that is too long is cut, and only the latest pins are taken.
    fn from(mut fields: AccountFields) -> Self {
        while fields.id.len() > limits::ID_BYTES {
            fields.id.pop();
        }
        let (queue, lookup, load, compute) = fields.seconds;
        Self {
            id: fields.id,
            pins: fields.pins.split_off(fields.pins.len().saturating_sub(limits::ACCOUNT_PINS)),
            tenant: fields.tenant,
            prompt_tokens: fields.prompt_tokens,
            engine_tokens: fields.engine_tokens,
            loaded_tokens: fields.loaded_tokens,
            tier_tokens: fields.tier_tokens,
            reason: fields.reason,
            seconds: Phases {
                queue: Some(queue),
                lookup: Some(lookup),
                load: Some(load),
                compute: Some(compute),
            },
            seconds_per_token: fields.seconds_per_token,
        }
    }
}
