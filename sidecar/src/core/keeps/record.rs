//! What a pool records of the kept prefixes, so that they outlast its sidecar.

use std::collections::BTreeSet;

use crc_fast::crc32_iscsi;
use serde::{Deserialize, Serialize};

use super::book::{Addition, Book, LabelId};
use crate::core::store::Store;

/// It ends with the format's version.
const MAGIC: &[u8] = b"KVSIDEK1";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeptRecord {
    pub(super) book: Book,
    /// The labels that this pool holds: those that were kept here, and those that its engines can read.
    pub(super) adopted: BTreeSet<LabelId>,
}

impl KeptRecord {
    pub(super) fn encode(&self) -> Vec<u8> {
        let body = rmp_serde::to_vec(self).expect("a record is plain data");
        [MAGIC, &crc32_iscsi(&body).to_le_bytes(), &body].concat()
    }

    /// `None` if it is damaged, or of a later format.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (check, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        (crc32_iscsi(body).to_le_bytes() == *check).then(|| rmp_serde::from_slice(body).ok())?
    }

    /// Has the store hold the chunks of the adopted labels, up to this many bytes.
    pub(crate) fn hold_in(&self, store: &mut Store, bytes: u64) {
        store.kept.set_limit((bytes / store.geometry().page_bytes()) as u32);
        hold(store, self.book.additions().filter(|(id, _)| self.adopted.contains(id)).map(|(_, it)| it));
    }
}

/// In the place of all that the store held before.
pub(super) fn hold<'a>(store: &mut Store, additions: impl Iterator<Item = &'a Addition>) {
    let chunks = additions.flat_map(|addition| &addition.chunks);
    store.keep_only(chunks.map(|chunk| (chunk.key, chunk.place().parent())));
}
