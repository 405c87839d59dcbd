use kvsidecar_protocol::messages::Refusal;

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("it did not answer in time")]
    Timeout,
    /// A new sidecar took over while the request was out, so no reply will come.
    #[error("it restarted")]
    Restarted,
    /// Known to be out of reach, which has been logged.
    #[error("{0}")]
    Down(String),
    #[error("{0}")]
    Refused(#[from] Refusal),
    #[error("{0}")]
    System(String),
    #[error("{0}")]
    Device(String),
    /// The caller's mistake, which is raised even by a client that is not strict.
    #[error("{0}")]
    Misuse(String),
    #[error("the client is closed")]
    Closed,
}

impl From<zmq::Error> for Fault {
    fn from(error: zmq::Error) -> Self {
        Self::System(format!("ZeroMQ: {error}"))
    }
}
