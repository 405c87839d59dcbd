//! Why a call did not work.

use kvsidecar_protocol::messages::Refusal;

/// What each call of a session returns.
pub type Result<T> = std::result::Result<T, Fault>;

/// Why a call did not work. "It" is the sidecar.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// No reply came.
    #[error("it did not answer in time")]
    Timeout,
    /// A new sidecar took over while the request was out, so no reply will come.
    #[error("it restarted")]
    Restarted,
    /// The sidecar is known to be out of reach, and a notice has said so.
    #[error("{0}")]
    Down(String),
    /// The sidecar answered with an error.
    #[error("{0}")]
    Refused(#[from] Refusal),
    /// The operating system or libzmq failed.
    #[error("{0}")]
    System(String),
    /// A device could not copy. Nothing is in flight.
    #[error("{0}")]
    Device(String),
    /// A device began a copy and did not finish it. The caller must never free or reuse that memory.
    #[error("CUDA device {0} has not finished a copy in time, and may still touch its buffers")]
    Stuck(u16),
    /// The caller's mistake.
    #[error("{0}")]
    Misuse(String),
    /// The session was closed.
    #[error("the client is closed")]
    Closed,
}

impl From<zmq::Error> for Fault {
    fn from(error: zmq::Error) -> Self {
        Self::System(format!("ZeroMQ: {error}"))
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::System(error.to_string())
    }
}
