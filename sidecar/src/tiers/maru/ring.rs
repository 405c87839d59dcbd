//! A share's layout: a page of state, then a circular log of records, each a key, a length and an object. Maru
//! cannot list keys, so the log is also how the share's next owner learns what to delete.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use kvsidecar_protocol::Key;

use super::region::Region;

pub(super) const STATE_BYTES: u64 = 4096;
const MAGIC: u64 = u64::from_le_bytes(*b"KVSHARE1");
/// Also the alignment of records: a cache line.
const PREFIX_BYTES: u64 = 64;
/// The key of a record that only fills the end of the region.
const PADDING: Key = Key([0; 32]);

#[derive(Clone, Copy)]
pub(super) enum Word {
    Magic,
    Size,
    /// Zero if it has none.
    Owner,
    /// Of the last write, in seconds since 1970.
    Time,
    /// Positions in the log, which only grow. The records are between them.
    Tail,
    Head,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Record {
    pub key: Key,
    /// Of the object, in the region.
    pub offset: u64,
    pub length: u64,
}

/// The oldest records, and where the log starts without them.
pub(super) struct Oldest {
    pub records: Vec<Record>,
    end: u64,
}

pub(super) struct Ring {
    region: Arc<Region>,
    capacity: u64,
}

impl Ring {
    pub(super) fn create(region: Arc<Region>, size: u64) -> io::Result<Self> {
        region.reserve(0, STATE_BYTES)?;
        region.write(0, &[0; STATE_BYTES as usize])?;
        region.word(Word::Size as usize).store(size, SeqCst);
        region.word(Word::Magic as usize).store(MAGIC, SeqCst);
        Self::open(region).ok_or_else(|| io::Error::other("the region is smaller than was asked"))
    }

    pub(super) fn open(region: Arc<Region>) -> Option<Self> {
        let [magic, size] = [Word::Magic, Word::Size].map(|word| region.word(word as usize).load(SeqCst));
        (magic == MAGIC && (2 * STATE_BYTES..=region.bytes()).contains(&size))
            .then(|| Self { region, capacity: (size - STATE_BYTES) / PREFIX_BYTES * PREFIX_BYTES })
    }

    pub(super) fn word(&self, word: Word) -> &AtomicU64 {
        self.region.word(word as usize)
    }

    pub(super) fn get(&self, word: Word) -> u64 {
        self.word(word).load(SeqCst)
    }

    pub(super) fn can_hold(&self, length: u64) -> bool {
        span(length) <= self.capacity
    }

    /// Appends an object that the ring can hold, or returns `None` if old records must go first.
    pub(super) fn append<'a>(
        &self,
        key: Key,
        length: u64,
        slices: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<Option<Record>> {
        let to_end = self.capacity - self.get(Word::Head) % self.capacity;
        if span(length) > to_end && self.push(PADDING, to_end.saturating_sub(PREFIX_BYTES))?.is_none() {
            return Ok(None);
        }
        let Some(record) = self.push(key, length)? else { return Ok(None) };
        let mut offset = record.offset;
        for slice in slices {
            self.region.write(offset, slice)?;
            offset += slice.len() as u64;
        }
        Ok(Some(record))
    }

    /// Enough to be worth a call on the server. `None` if the log is empty.
    pub(super) fn oldest(&self) -> Option<Oldest> {
        let (tail, head) = (self.get(Word::Tail), self.get(Word::Head));
        let mut oldest = Oldest { records: Vec::new(), end: tail };
        while oldest.end != head && oldest.end - tail < self.capacity / 32 && oldest.records.len() < 64 {
            let Some(record) = self.record(oldest.end, head) else {
                // The log is damaged. Keys that point to what is overwritten fail their checks, and are removed.
                oldest.end = head;
                break;
            };
            oldest.end += span(record.length);
            oldest.records.extend((record.key != PADDING).then_some(record));
        }
        (tail != head).then_some(oldest)
    }

    /// Once the server no longer names them.
    pub(super) fn discard(&self, oldest: Oldest) {
        self.word(Word::Tail).store(oldest.end, SeqCst);
    }

    fn push(&self, key: Key, length: u64) -> io::Result<Option<Record>> {
        let (tail, head) = (self.get(Word::Tail), self.get(Word::Head));
        if head.wrapping_sub(tail) > self.capacity - span(length) {
            return Ok(None);
        }
        let start = STATE_BYTES + head % self.capacity;
        self.region.reserve(start, span(length))?;
        self.region.write(start, &[&key.0[..], &length.to_le_bytes()].concat())?;
        self.word(Word::Head).store(head + span(length), SeqCst);
        Ok(Some(Record { key, offset: start + PREFIX_BYTES, length }))
    }

    fn record(&self, position: u64, head: u64) -> Option<Record> {
        let (start, mut key, mut length) = (STATE_BYTES + position % self.capacity, [0; 32], [0; 8]);
        self.region.read(start, &mut key).and_then(|()| self.region.read(start + 32, &mut length)).ok()?;
        let (length, left) = (u64::from_le_bytes(length), head.checked_sub(position)?);
        (length < self.capacity && span(length) <= left && left <= self.capacity).then_some(Record {
            key: Key(key),
            offset: start + PREFIX_BYTES,
            length,
        })
    }
}

fn span(length: u64) -> u64 {
    PREFIX_BYTES + length.next_multiple_of(PREFIX_BYTES)
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const SIZE: u64 = 100_003;

    fn region() -> Arc<Region> {
        let path = std::env::temp_dir().join(format!("kvsidecar-{:x}", fastrand::u64(..)));
        std::fs::write(&path, vec![0xff; SIZE as usize]).unwrap();
        let region = Region::map(&path, 0, SIZE, true).unwrap();
        std::fs::remove_file(path).unwrap();
        Arc::new(region)
    }

    #[test]
    fn every_record_is_intact_until_a_later_owner_finds_it_as_the_oldest() {
        let (region, mut random, mut live) = (region(), fastrand::Rng::with_seed(1), VecDeque::new());
        assert!(Ring::open(region.clone()).is_none());
        let largest = Ring::create(region.clone(), SIZE).unwrap().capacity - PREFIX_BYTES;
        for _ in 0..3000 {
            let ring = Ring::open(region.clone()).unwrap();
            let length = if random.u8(..) < 4 { largest } else { random.u64(1..9000) };
            let key = Key([random.u8(1..); 32]);
            let bytes = vec![key.0[0]; length as usize];
            let record = loop {
                if let Some(record) = ring.append(key, length, bytes.chunks(1000)).unwrap() {
                    break record;
                }
                let oldest = ring.oldest().unwrap();
                assert_eq!(oldest.records, live.drain(..oldest.records.len()).collect::<Vec<_>>());
                ring.discard(oldest);
            };
            live.push_back(record);
            for record in &live {
                let mut bytes = vec![0; record.length as usize];
                region.read(record.offset, &mut bytes).unwrap();
                assert_eq!(bytes, vec![record.key.0[0]; bytes.len()]);
            }
        }
    }

    #[test]
    fn a_damaged_log_is_given_up_and_the_share_is_used_again() {
        let region = region();
        let ring = Ring::create(region.clone(), SIZE).unwrap();
        let append = || ring.append(Key([1; 32]), 60_000, std::iter::empty()).unwrap();
        assert!(append().is_some() && append().is_none());
        region.write(STATE_BYTES, &[0xff; 64]).unwrap();
        ring.discard(ring.oldest().unwrap());
        assert!(ring.oldest().is_none() && append().is_some());
    }
}
