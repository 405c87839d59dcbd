//! Which objects a purge deletes, by their headers. It is the same for a disk and for a shared tier.

use kvsidecar_protocol::Key;

use super::format::{self, Decoded, Keyring};
use super::object::time;
use crate::core::{Fault, Purge, Purged};

pub(crate) struct Purging<'a> {
    purge: &'a Purge,
    keys: &'a Keyring,
    purged: Purged,
    /// How many objects may be covered, for all that this sidecar can tell.
    locked: u64,
}

impl<'a> Purging<'a> {
    pub(crate) fn new(purge: &'a Purge, keys: &'a Keyring) -> Self {
        Self { purge, keys, purged: Purged::default(), locked: 0 }
    }

    /// Whether to delete the object that starts with these bytes.
    pub(crate) fn covers(&mut self, key: &Key, bytes: &[u8]) -> bool {
        match format::decode_header(bytes, key, self.keys) {
            Decoded::Intact(header) | Decoded::Plain(header) => {
                let is_covered = self.purge.covers(&header.origin, time());
                if is_covered {
                    self.purged.add(self.purge, Some(&header.origin));
                }
                is_covered
            }
            Decoded::Locked { birth } if matches!(self.purge, Purge::Expired(_)) => {
                !self.purge.spares_birth(birth, time())
            }
            Decoded::Locked { .. } => {
                self.locked += 1;
                false
            }
            // It may be anyone's.
            Decoded::Damaged => true,
        }
    }

    /// It fails if an object may have escaped it.
    pub(crate) fn finish(self) -> Result<Purged, Fault> {
        if self.locked == 0 {
            return Ok(self.purged);
        }
        Err(Fault::Refused(format!(
            "{} objects need a key that is not in --tier-key-file, so it is not known whose they are",
            self.locked
        )))
    }
}
