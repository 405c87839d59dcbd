//! What a simulated client does with its session. It checks every byte that it is given.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use kvsidecar_client::{Batch, Buffer, Chain, Fault, Lease, Piece, Session, Terms};
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::MatchChain;

use super::chunks::{Name, content, groups_of, put_of, some_chain, tenant_name};
use super::process::pause;
use crate::core::tests::PAGE;

/// The pin of a match that has groups.
pub(crate) const GROUPED: &str = "grouped";

/// What the clients have done and seen.
#[derive(Default)]
pub(crate) struct Record {
    /// The world's time.
    pub clock: u64,
    /// When each put was acknowledged.
    pub puts: Vec<Option<u64>>,
    pub reads: u64,
    pub grouped_hits: u64,
    pub saw_wrong_bytes: bool,
    /// Once this is set, no client begins another call.
    pub is_ending: bool,
}

impl Record {
    pub(crate) fn begin_put(&mut self) -> u32 {
        self.puts.push(None);
        self.puts.len() as u32 - 1
    }

    pub(crate) fn end_put(&mut self, put: u32) {
        self.puts[put as usize] = Some(self.clock);
    }
}

pub(crate) type SharedRecord = Rc<RefCell<Record>>;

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

fn blanks(keys: &[Key]) -> Vec<Vec<u8>> {
    keys.iter().map(|key| vec![0; Name::of(key).bytes() as usize]).collect()
}

pub(crate) struct Program {
    session: Arc<Session>,
    model: u8,
    rng: Rng,
    record: SharedRecord,
}

impl Program {
    pub(crate) fn new(session: Arc<Session>, model: u8, seed: u64, record: SharedRecord) -> Self {
        Self { session, model, rng: Rng::with_seed(seed), record }
    }

    pub(crate) fn run(&mut self) -> Result<(), Fault> {
        loop {
            pause()?;
            // A call would wait for the keeper, which cannot run during this turn.
            if self.record.borrow().is_ending || !self.session.is_attached() {
                continue;
            }
            let keys = some_chain(&mut self.rng, self.model);
            let name = Name::of(&keys[0]);
            let (part, parts, tenant) =
                (self.rng.u16(..name.parts()), name.parts(), tenant_name(name.tenant));
            let chain =
                Chain { keys, parent: None, anchors: Vec::new(), part, parts, optional: part == 0, tenant };
            let terms = Terms { pin: Some("pin".into()), tenant: chain.tenant.clone(), ..Terms::default() };
            let outcome = match self.rng.u32(..34) {
                0..7 => self.put(&chain),
                7..10 => self.fill_in_place(&chain),
                10..14 => self.get(&chain.keys, part),
                14..17 => self.view(&chain),
                17..19 => self.session.lookup(&chain.keys, &terms).map(drop),
                19..25 => self.put_with_groups(&chain),
                25..32 => self.get_match(&chain, Terms { pin: Some(GROUPED.into()), ..terms }),
                32 => self.session.reserve(&[self.rng.u64(4..12) * PAGE], &chain.tenant).map(drop),
                _ => self.session.unpin("pin".into()),
            };
            match outcome {
                Ok(()) | Err(Fault::Down(_)) => {}
                Err(Fault::Closed) => return Ok(()),
                Err(fault) => panic!("a call failed: {fault}"),
            }
        }
    }

    fn put(&self, chain: &Chain) -> Result<(), Fault> {
        let put = self.record.borrow_mut().begin_put();
        let mut contents: Vec<Vec<u8>> =
            chain.keys.iter().map(|&key| content(key, chain.part, put)).collect();
        lend(&mut contents, |batch| self.session.put(chain, batch))?;
        self.record.borrow_mut().end_put(put);
        Ok(())
    }

    /// Stores what the chain's end needs of each group, or now and then only some of it, and mostly the chain.
    fn put_with_groups(&mut self, chain: &Chain) -> Result<(), Fault> {
        if self.rng.u32(..4) > 0 {
            self.put(chain)?;
        }
        for group in groups_of(&chain.keys) {
            let mut needed = group.needed(chain.keys.len());
            needed.start += usize::from(needed.len() > 1 && self.rng.u32(..3) == 0);
            let (keys, anchors) = (group.keys[needed.clone()].to_vec(), chain.keys[needed].to_vec());
            self.put(&Chain { keys, anchors, tenant: chain.tenant.clone(), ..*chain })?;
        }
        Ok(())
    }

    fn get_match(&self, chain: &Chain, terms: Terms) -> Result<(), Fault> {
        let groups = groups_of(&chain.keys);
        let asked = MatchChain { keys: chain.keys.clone(), groups: groups.to_vec(), held: 0 };
        let hits = self.session.match_chains(&[asked], &[], &terms)?.chains[0].count as usize;
        self.record.borrow_mut().grouped_hits += u64::from(hits > 0);
        groups
            .iter()
            .filter(|_| hits > 0)
            .try_for_each(|group| self.get(&group.keys[group.needed(hits)], chain.part))
    }

    fn fill_in_place(&mut self, chain: &Chain) -> Result<(), Fault> {
        let put = self.record.borrow_mut().begin_put();
        let sizes: Vec<u64> = chain.keys.iter().map(|key| Name::of(key).bytes()).collect();
        let leases = self.session.reserve(&sizes, &chain.tenant)?;
        for (lease, &key) in leases.iter().zip(&chain.keys) {
            pause()?;
            let (address, content) = (lease.pieces()?[0].address, content(key, chain.part, put));
            // SAFETY: the lease is mapped, contiguous, and as long as the content.
            unsafe { std::ptr::copy_nonoverlapping(content.as_ptr(), address as *mut u8, content.len()) };
        }
        self.session.commit(chain, &leases.iter().collect::<Vec<_>>())?;
        self.record.borrow_mut().end_put(put);
        self.use_in_place(&leases, chain)
    }

    /// It names no tenant, whoever the chunks belong to.
    fn get(&self, keys: &[Key], part: u16) -> Result<(), Fault> {
        let mut chunks = blanks(keys);
        let hits = lend(&mut chunks, |batch| self.session.get_into(keys, part, "", batch))? as usize;
        self.compare(&chunks[..hits], keys, part);
        Ok(())
    }

    fn view(&mut self, chain: &Chain) -> Result<(), Fault> {
        let leases = self.session.view(&chain.keys, chain.part, "")?;
        self.use_in_place(&leases, chain)
    }

    /// It has no chance to check the bytes afterwards.
    fn use_in_place(&mut self, leases: &[Lease], chain: &Chain) -> Result<(), Fault> {
        for _ in 0..self.rng.u32(..4) {
            pause()?;
        }
        let mut chunks = blanks(&chain.keys[..leases.len()]);
        lend(&mut chunks, |batch| self.session.read(&leases.iter().collect::<Vec<_>>(), batch, 0))?;
        self.compare(&chunks, &chain.keys, chain.part);
        Ok(())
    }

    fn compare(&self, given: &[Vec<u8>], keys: &[Key], part: u16) {
        let mut record = self.record.borrow_mut();
        record.saw_wrong_bytes |=
            given.iter().zip(keys).any(|(bytes, &key)| *bytes != content(key, part, put_of(bytes) as u32));
        record.reads += u64::from(!given.is_empty());
    }
}
