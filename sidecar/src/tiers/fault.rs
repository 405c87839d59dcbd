//! How a call on a tier can fail.

/// Its text reaches logs and statistics, so it must hold no secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// The tier is left alone until a probe succeeds, and writes are tried again then.
    #[error("{0}")]
    Unreachable(String),
    /// Only this call has failed, as a write does on a store that is full or read-only.
    #[error("{0}")]
    Refused(String),
    /// The tier is well, and wants fewer calls. This one is made again later.
    #[error("{0}")]
    Throttled(String),
    /// The call was ended, or never made, because of another's failure.
    #[error("it is down")]
    Down,
}
