//! What eviction has learned: rows of words that only the sidecar gives a meaning. They are hints, so a row that
//! is damaged, or that a crash has torn, is simply absent.

use super::{Control, Memory, checksum, pair, tables};

/// How many rows the segment has for eviction.
pub const POLICY_ROWS: usize = 256;
/// The words in one such row.
pub const POLICY_ROW_WORDS: usize = 47;

pub(super) const END: usize = start(POLICY_ROWS);

/// A row is a check, then its words.
const fn start(row: usize) -> usize {
    tables::END + row * (1 + POLICY_ROW_WORDS)
}

fn check(words: &[u64; POLICY_ROW_WORDS]) -> u64 {
    pair(checksum(*words), 1)
}

impl<M: Memory> Control<M> {
    /// A row of what eviction has learned, unless it is absent or damaged.
    pub fn policy_row(&self, row: usize) -> Option<[u64; POLICY_ROW_WORDS]> {
        let recorded = Some(self.memory.load(start(row))).filter(|&check| check != 0)?;
        Some(self.load_array(start(row) + 1)).filter(|words| check(words) == recorded)
    }

    /// Writes or removes such a row.
    pub fn set_policy_row(&self, row: usize, words: Option<&[u64; POLICY_ROW_WORDS]>) {
        if let Some(words) = words {
            self.store_all(start(row) + 1, words);
        }
        self.memory.store(start(row), words.map_or(0, check));
    }
}
