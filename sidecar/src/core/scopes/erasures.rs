//! Every erasure that this sidecar knows of, and which objects of the tiers they cover.
//!
//! No clock decides for an erasure that sidecars share. An object has a stamp: the XOR of the ids of all such
//! erasures of its scope that its writer knew. It is served only by a sidecar that gets the same stamp. Erasures
//! are only ever added, so sidecars come to agree in whatever order they hear of them.

use std::io;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use kvsidecar_protocol::{Timestamp, limits};
use smallvec::SmallVec;

use super::name::{Erasure, Reach, ScopeName, Selector};
use super::records::{ERASURE_BYTES, decode_erasure, encode_erasure};
use crate::core::host::{Table, is_in_future};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Stamp(pub u64);

/// What an object says of where it comes from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Origin {
    pub scope: Arc<ScopeName>,
    /// When an engine stored the chunk, however often it has been copied since.
    pub birth: Timestamp,
    /// Release 0.1 wrote none.
    pub stamp: Option<Stamp>,
}

#[derive(Clone, Debug)]
struct Entry {
    erasure: Erasure,
    /// It covers the pool's scopes with lower numbers.
    number: u64,
    slot: usize,
}

/// The erasures as they were at one moment. A clone costs nothing until the next erasure.
#[derive(Clone, Debug, Default)]
pub(crate) struct ErasureSet(Arc<HashMap<Selector, SmallVec<[Entry; 1]>>>);

impl ErasureSet {
    pub(crate) fn stamp(&self, scope: &ScopeName) -> Stamp {
        let shared = self.of(scope).filter(|entry| entry.erasure.reach != Reach::Local);
        Stamp(shared.fold(0, |stamp, entry| stamp ^ entry.erasure.id))
    }

    /// Whether an object must not be served. `is_heard` says which shared erasures reach its tier's writers.
    /// The others can only go by the time.
    pub(crate) fn covers(
        &self,
        origin: &Origin,
        now: Timestamp,
        is_heard: impl Fn(&Erasure) -> bool,
    ) -> bool {
        let mut stamp = 0;
        for Entry { erasure, .. } in self.of(&origin.scope) {
            let is_stamped = match erasure.reach {
                Reach::Local => false,
                Reach::Shared => is_heard(erasure),
                Reach::Timed => is_heard(erasure) && origin.stamp.is_some(),
            };
            if is_stamped {
                stamp ^= erasure.id;
            } else if origin.birth <= erasure.time || is_in_future(origin.birth, now) {
                return true;
            }
        }
        Stamp(stamp) != origin.stamp.unwrap_or_default()
    }

    /// Whether a scope with this number was opened before an erasure of it.
    pub(crate) fn covers_scope(&self, scope: &ScopeName, number: u64) -> bool {
        self.of(scope).any(|entry| entry.number > number)
    }

    /// The latest time that an erasure of exactly this has.
    pub(crate) fn time_of(&self, selector: Selector) -> Timestamp {
        self.0.get(&selector).into_iter().flatten().map(|entry| entry.erasure.time).max().unwrap_or_default()
    }

    /// The first time at which no erasure would cover a chunk of this scope.
    pub(crate) fn earliest_birth(&self, scope: &ScopeName) -> Timestamp {
        Timestamp(self.of(scope).map(|entry| entry.erasure.time.0).max().unwrap_or(0).saturating_add(1))
    }

    /// When release 0.1 last cleared exactly this from the pool.
    pub(super) fn migrated_time(&self, selector: Selector) -> Timestamp {
        let migrated = self.0.get(&selector).into_iter().flatten().filter(|entry| entry.number == 0);
        migrated.map(|entry| entry.erasure.time).max().unwrap_or_default()
    }

    pub(crate) fn shared(&self) -> Vec<Erasure> {
        let all = self.0.values().flatten().map(|entry| entry.erasure);
        all.filter(|erasure| erasure.reach != Reach::Local).collect()
    }

    fn of(&self, scope: &ScopeName) -> impl Iterator<Item = &Entry> {
        scope.selectors().filter_map(|selector| self.0.get(&selector)).flatten()
    }
}

pub(crate) struct Erasures {
    table: Box<dyn Table>,
    set: ErasureSet,
    shared_ids: HashSet<u64>,
    /// The XOR of those.
    digest: u64,
    slots: usize,
}

impl Erasures {
    /// Nothing says what a damaged entry had erased, so that is returned, for the caller to erase everything.
    pub(crate) fn load(table: Box<dyn Table>) -> io::Result<(Self, bool)> {
        let bytes = table.read()?;
        let mut erasures =
            Self { table, set: ErasureSet::default(), shared_ids: HashSet::new(), digest: 0, slots: 0 };
        for entry in bytes.as_chunks().0 {
            match decode_erasure(entry) {
                Ok(Some((erasure, number))) => erasures.append(erasure, number),
                Ok(None) => break,
                Err(_) => return Ok((erasures, true)),
            }
        }
        Ok((erasures, false))
    }

    pub(crate) fn set(&self) -> &ErasureSet {
        &self.set
    }

    pub(crate) fn knows(&self, erasure: &Erasure) -> bool {
        self.shared_ids.contains(&erasure.id)
    }

    /// It is equal for equal sets of shared erasures.
    pub(crate) fn digest(&self) -> u64 {
        self.digest
    }

    pub(crate) fn last_number(&self) -> u64 {
        self.set.0.values().flatten().map(|entry| entry.number).max().unwrap_or(0)
    }

    /// Erasures that are past the limit become one of everything, with all the earlier ones.
    pub(crate) fn make_room(&mut self, new: &mut Vec<Erasure>, now: Timestamp) {
        if self.slots + new.len() <= limits::ERASURES {
            return;
        }
        let is_shared =
            !self.shared_ids.is_empty() || new.iter().any(|erasure| erasure.reach != Reach::Local);
        let reach = if is_shared { Reach::Shared } else { Reach::Local };
        let nonce = new.iter().fold(self.digest, |nonce, erasure| nonce ^ erasure.id);
        *new = vec![Erasure::new(Selector::ALL, now, reach, nonce)];
        self.set = ErasureSet::default();
        self.shared_ids.clear();
        self.digest = 0;
        self.slots = 0;
    }

    /// They cover the scopes with numbers below this. They hold even if it fails, but only until a restart.
    pub(crate) fn add(&mut self, new: &[Erasure], number: u64) -> io::Result<()> {
        let first = self.slots;
        let mut appended = Vec::new();
        let mut outcome = Ok(());
        for erasure in new {
            match self.replace_local(erasure, number) {
                Some((slot, bytes)) => outcome = outcome.and(self.table.write(slot * ERASURE_BYTES, &bytes)),
                None => {
                    self.append(*erasure, number);
                    appended.extend(encode_erasure(erasure, number));
                }
            }
        }
        // A vacant entry ends the table.
        appended.extend([0; ERASURE_BYTES]);
        outcome.and(self.table.write(first * ERASURE_BYTES, &appended))
    }

    /// A selector needs only its latest local erasure.
    fn replace_local(&mut self, new: &Erasure, number: u64) -> Option<(usize, [u8; ERASURE_BYTES])> {
        let entries =
            Arc::make_mut(&mut self.set.0).get_mut(&new.selector).filter(|_| new.reach == Reach::Local)?;
        let entry = entries.iter_mut().find(|entry| entry.erasure.reach == Reach::Local)?;
        entry.erasure.time = entry.erasure.time.max(new.time);
        entry.number = entry.number.max(number);
        Some((entry.slot, encode_erasure(&entry.erasure, entry.number)))
    }

    fn append(&mut self, erasure: Erasure, number: u64) {
        let slot = self.slots;
        self.slots += 1;
        if erasure.reach != Reach::Local {
            // A second copy would cancel the first in every stamp.
            if !self.shared_ids.insert(erasure.id) {
                return;
            }
            self.digest ^= erasure.id;
        }
        Arc::make_mut(&mut self.set.0).entry(erasure.selector).or_default().push(Entry {
            erasure,
            number,
            slot,
        });
    }
}
