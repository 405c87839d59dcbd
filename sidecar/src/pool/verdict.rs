//! What a check of the pool says when it lets the sidecar start.

pub(crate) enum Verdict {
    Fine(String),
    /// It says what to change.
    Warning(String),
}
