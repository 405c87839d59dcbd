//! What eviction has learned: rows of words that only the sidecar gives a meaning. They are hints, so a row that
//! is damaged, or that a crash has torn, is simply absent.

use super::{Control, Memory, checksum, pair, tables};

pub const LESSONS: usize = 256;
pub const LESSON_WORDS: usize = 47;

pub(super) const END: usize = start(LESSONS);

/// A row is a check, then its words.
const fn start(lesson: usize) -> usize {
    tables::END + lesson * (1 + LESSON_WORDS)
}

fn check(words: &[u64; LESSON_WORDS]) -> u64 {
    pair(checksum(*words), 1)
}

impl<M: Memory> Control<M> {
    pub fn lesson(&self, lesson: usize) -> Option<[u64; LESSON_WORDS]> {
        let recorded = Some(self.memory.load(start(lesson))).filter(|&check| check != 0)?;
        Some(self.load_array(start(lesson) + 1)).filter(|words| check(words) == recorded)
    }

    pub fn set_lesson(&self, lesson: usize, words: Option<&[u64; LESSON_WORDS]>) {
        if let Some(words) = words {
            self.store_all(start(lesson) + 1, words);
        }
        self.memory.store(start(lesson), words.map_or(0, check));
    }
}
