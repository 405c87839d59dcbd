//! What an object has turned out to be.

use kvsidecar_protocol::Timestamp;

use crate::core::Header;

#[derive(Debug, PartialEq)]
pub(crate) enum Decoded {
    Intact(Header),
    /// It is not encrypted, although there are keys. Anyone may have written it, so it is never served.
    Plain(Header),
    /// It needs a key that this sidecar lacks, or a later release.
    Locked {
        birth: Timestamp,
    },
    Damaged,
}
