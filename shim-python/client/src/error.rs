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

/// Why block tables do not fit their planes.
#[derive(Debug, thiserror::Error)]
pub enum BadTable {
    /// A plane uses a table that was not given.
    #[error("block table {0} is missing")]
    Missing(usize),
    /// A table's ids cannot be shared out among the chunks.
    #[error("{0} block ids are not as many for each of {1} chunks")]
    Uneven(usize, usize),
    /// An id is past a plane's number of blocks.
    #[error("block {0} is not one of {1}")]
    NoSuchBlock(i64, usize),
    /// A slot's tokens would end past their tensor.
    #[error("slot {0} is past the end of its tensor")]
    NoSuchSlot(i64),
    /// A field would be read from past the end of its chunk.
    #[error("a field ends past its chunk of {0} bytes")]
    PastChunk(usize),
}
