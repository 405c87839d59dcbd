//! What every buffer comes down to.

/// Contiguous memory.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Where it starts.
    pub address: usize,
    /// In bytes.
    pub length: usize,
    /// The CUDA device that it is on, unless it is on the host.
    pub device: Option<u16>,
}
