//! What a simulated client does with its session. It checks every byte that it is given.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use kvsidecar_client::{Batch, Buffer, Chain, Fault, Lease, Piece, Session};
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{Group, MatchChain};

use super::process::pause;
use crate::store::tests::{PAGE, key};

const CHAINS: u64 = 6;
const DEPTH: u64 = 4;

/// What the clients have seen.
#[derive(Default)]
pub struct Record {
    /// Parts that a client was told are cached, and that have not been removed since.
    pub acknowledged: BTreeSet<(Key, u16)>,
    pub removals: u64,
    pub right_reads: u64,
    pub grouped_hits: u64,
    pub saw_wrong_bytes: bool,
    /// Once this is set, no client begins another call.
    pub is_ending: bool,
}

pub type SharedRecord = Arc<Mutex<Record>>;

pub fn some_chain(rng: &mut Rng) -> Vec<Key> {
    let chain = rng.u64(..CHAINS);
    (0..rng.u64(1..=DEPTH)).map(|index| key(chain, index)).collect()
}

/// A recurrent state, and a window of two chunks.
fn groups_of(chain: &[Key]) -> [Group; 2] {
    [1, 2].map(|last| {
        let beside = |&Key(mut bytes): &Key| {
            bytes[16] = last;
            Key(bytes)
        };
        Group { keys: chain.iter().map(beside).collect(), last: Some(last.into()), period: None }
    })
}

pub fn parts_of(key: Key) -> u16 {
    1 + u16::from(key.0[0].is_multiple_of(3))
}

/// No two pages are alike, in any part of any chunk.
fn content(key: Key, part: u16) -> Vec<u8> {
    let pages = (key.0[0] + key.0[8]) % 3 + 1;
    let page = |place| [key.0[0], key.0[8], part as u8 + 2 * key.0[16], place + 1].repeat(PAGE as usize / 4);
    let mut bytes = (0..pages).map(page).collect::<Vec<_>>().concat();
    bytes.truncate(bytes.len() - 100);
    bytes
}

/// Runs a call on a batch over `chunks`.
fn lend<T>(chunks: &mut [Vec<u8>], call: impl FnOnce(&Batch) -> T) -> T {
    let mut batch = Batch::default();
    for chunk in chunks {
        let mut buffer = Buffer::default();
        // SAFETY: the chunks are borrowed until the call has returned, and none of its transfers is submitted.
        unsafe {
            buffer.push(Piece { address: chunk.as_mut_ptr() as usize, length: chunk.len(), device: None })
        };
        batch.buffers.push(buffer);
    }
    call(&batch)
}

fn blanks(contents: &[Vec<u8>]) -> Vec<Vec<u8>> {
    contents.iter().map(|content| vec![0; content.len()]).collect()
}

pub struct Program {
    session: Arc<Session>,
    rng: Rng,
    record: SharedRecord,
}

impl Program {
    pub fn new(session: Arc<Session>, seed: u64, record: SharedRecord) -> Self {
        Self { session, rng: Rng::with_seed(seed), record }
    }

    pub fn run(&mut self) -> Result<(), Fault> {
        loop {
            pause()?;
            // A call would wait for the keeper, which cannot run during this turn.
            if self.record.lock().unwrap().is_ending || !self.session.is_attached() {
                continue;
            }
            let keys = some_chain(&mut self.rng);
            let parts = parts_of(keys[0]);
            let part = self.rng.u16(..parts);
            let contents: Vec<Vec<u8>> = keys.iter().map(|&key| content(key, part)).collect();
            let chain = Chain {
                keys,
                parent: None,
                anchors: Vec::new(),
                part,
                parts,
                optional: part.is_multiple_of(2),
                tenant: ["", "a"][usize::from(parts % 2)].into(),
            };
            let outcome = match self.rng.u32(..26) {
                0..7 => self.put(&chain, contents),
                7..10 => self.fill_in_place(&chain, &contents),
                10..14 => self.get(&chain, &contents),
                14..17 => self.view(&chain, &contents),
                17..19 => self.session.lookup(&chain.keys, &pinned()).map(drop),
                19..22 => self.put_with_groups(&chain, contents),
                22..25 => self.get_match(&chain),
                _ => self.session.unpin("pin".into()),
            };
            match outcome {
                Ok(()) | Err(Fault::Down(_)) => {}
                Err(Fault::Closed) => return Ok(()),
                Err(fault) => panic!("a call failed: {fault}"),
            }
        }
    }

    fn put(&self, chain: &Chain, mut contents: Vec<Vec<u8>>) -> Result<(), Fault> {
        self.acknowledge(chain, || lend(&mut contents, |batch| self.session.put(chain, batch)))
    }

    /// Stores what the chain's end needs of each group, or now and then only some of it, and mostly the chain.
    fn put_with_groups(&mut self, chain: &Chain, contents: Vec<Vec<u8>>) -> Result<(), Fault> {
        if self.rng.u32(..4) > 0 {
            self.put(chain, contents)?;
        }
        for group in groups_of(&chain.keys) {
            let mut needed = group.needed(chain.keys.len());
            needed.start += usize::from(needed.len() > 1 && self.rng.u32(..3) == 0);
            let (keys, anchors) = (group.keys[needed.clone()].to_vec(), chain.keys[needed].to_vec());
            let contents = keys.iter().map(|&key| content(key, chain.part)).collect();
            self.put(&Chain { keys, anchors, tenant: chain.tenant.clone(), ..*chain }, contents)?;
        }
        Ok(())
    }

    fn get_match(&self, chain: &Chain) -> Result<(), Fault> {
        let groups = groups_of(&chain.keys);
        let asked = MatchChain { keys: chain.keys.clone(), groups: groups.to_vec() };
        let hits = self.session.match_chains(&[asked], &pinned())?[0].count as usize;
        self.record.lock().unwrap().grouped_hits += u64::from(hits > 0);
        for group in groups.iter().filter(|_| hits > 0) {
            let keys = group.keys[group.needed(hits)].to_vec();
            let contents: Vec<Vec<u8>> = keys.iter().map(|&key| content(key, chain.part)).collect();
            self.get(&Chain { keys, anchors: Vec::new(), tenant: String::new(), ..*chain }, &contents)?;
        }
        Ok(())
    }

    fn fill_in_place(&mut self, chain: &Chain, contents: &[Vec<u8>]) -> Result<(), Fault> {
        let sizes: Vec<u64> = contents.iter().map(|content| content.len() as u64).collect();
        let leases = self.session.reserve(&sizes, &chain.tenant)?;
        for (lease, content) in leases.iter().zip(contents) {
            pause()?;
            let address = lease.pieces()?[0].address;
            // SAFETY: the lease is mapped, contiguous, and as long as the content.
            unsafe { std::ptr::copy_nonoverlapping(content.as_ptr(), address as *mut u8, content.len()) };
        }
        self.acknowledge(chain, || self.session.commit(chain, &leases.iter().collect::<Vec<_>>()))?;
        self.use_in_place(&leases, contents)
    }

    fn get(&self, chain: &Chain, contents: &[Vec<u8>]) -> Result<(), Fault> {
        let mut chunks = blanks(contents);
        let hits =
            lend(&mut chunks, |batch| self.session.get_into(&chain.keys, chain.part, "", batch))? as usize;
        self.compare(&chunks[..hits], &contents[..hits]);
        Ok(())
    }

    fn view(&mut self, chain: &Chain, contents: &[Vec<u8>]) -> Result<(), Fault> {
        let leases = self.session.view(&chain.keys, chain.part, "")?;
        self.use_in_place(&leases, contents)
    }

    /// It has no chance to check the bytes afterwards.
    fn use_in_place(&mut self, leases: &[Lease], contents: &[Vec<u8>]) -> Result<(), Fault> {
        for _ in 0..self.rng.u32(..4) {
            pause()?;
        }
        let contents = &contents[..leases.len()];
        let mut chunks = blanks(contents);
        lend(&mut chunks, |batch| self.session.read(&leases.iter().collect::<Vec<_>>(), batch, 0))?;
        self.compare(&chunks, contents);
        Ok(())
    }

    /// A removal during the call may or may not have taken what it stored.
    fn acknowledge(&self, chain: &Chain, store: impl FnOnce() -> Result<u64, Fault>) -> Result<(), Fault> {
        let record = self.record.lock().unwrap();
        let removals = record.removals;
        // A restart forgets a chunk that is there before its anchor.
        let is_lasting = chain.anchors.iter().all(|&key| record.acknowledged.contains(&(key, chain.part)));
        drop(record);
        let stored = store()? as usize;
        let mut record = self.record.lock().unwrap();
        if record.removals == removals && is_lasting {
            record.acknowledged.extend(chain.keys[..stored].iter().map(|&key| (key, chain.part)));
        }
        Ok(())
    }

    fn compare(&self, given: &[Vec<u8>], expected: &[Vec<u8>]) {
        let mut record = self.record.lock().unwrap();
        record.saw_wrong_bytes |= given != expected;
        record.right_reads += u64::from(!given.is_empty());
    }
}

fn pinned() -> kvsidecar_client::Terms {
    kvsidecar_client::Terms { pin: Some("pin".into()), ..Default::default() }
}
