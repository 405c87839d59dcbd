//! The boundary between a session and the sidecar, which the store's simulation implements too.

use std::path::PathBuf;

use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::messages::Welcome;

use crate::error::Result;
use crate::mapping::Mapping;

/// All that a session touches outside its process.
pub trait Transport: Send + Sync {
    /// Sends a request, and does not wait.
    fn send(&self, request: &[u8]) -> Result<Box<dyn Exchange + '_>>;
    /// Maps the pool under a new client id.
    fn map(&self, welcome: &Welcome) -> Result<MappedPool>;
    /// Gives up whatever is kept for later requests.
    fn close(&self);
}

/// A request that is out. Once this is dropped, its reply reaches nobody.
pub trait Exchange {
    /// Waits a moment for the reply.
    fn receive(&mut self) -> Result<Option<Vec<u8>>>;
}

/// The control segment. The sidecar takes the client for alive for exactly as long as this exists.
pub trait ControlWords: Send + Sync {
    /// The word at a byte offset.
    fn word(&self, offset: u64) -> Option<u64>;
}

/// The pool's two segments in this process.
pub struct MappedPool {
    /// The id under which the sidecar sees them.
    pub client: ClientId,
    /// The data file.
    pub path: PathBuf,
    /// The data segment.
    pub data: Mapping,
    /// The control segment.
    pub control: Box<dyn ControlWords>,
}
