//! Reserving pages, evicting to make room for them, and binding them to keys.

use std::collections::VecDeque;

use kvsidecar_protocol::control::{HoldKind, Memory, Name};
use kvsidecar_protocol::messages::{Commit, Refusal, Reserve, Reserved};
use kvsidecar_protocol::{Generation, HoldId, Key};

use super::eviction::Call;
use super::holds::Hold;
use super::index::ChunkId;
use super::pages::Runs;
use super::{Part, PartId, Store, TierSet};

/// Chains that were lately cut short for lack of room: the last key that was asked for, and the last that was
/// stored. A put that continues such a chain names a parent that is not here, and would otherwise evict the
/// chain's head to store its tail.
#[derive(Default)]
pub struct Cuts(VecDeque<(Key, Key)>);

impl Cuts {
    const REMEMBERED: usize = 256;

    fn last_stored(&self, asked: &Key) -> Option<Key> {
        self.0.iter().rev().find(|(key, _)| key == asked).map(|&(_, stored)| stored)
    }

    fn remember(&mut self, asked: Key, stored: Key) {
        if self.0.len() == Self::REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back((asked, stored));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Client,
    Tier,
}

impl<M: Memory> Store<M> {
    pub fn reserve(&mut self, request: &Reserve) -> Result<Reserved, Refusal> {
        self.check_layout(request.client)?;
        let first = request.first_item as usize;
        self.check_new_holds(request.client, request.first_hold, request.sizes.len() - first)?;
        self.tick();

        // A chain never evicts itself.
        let is_chain = request.anchors.is_empty();
        let parent_key = self.expected.parent(request.parent, &request.keys).filter(|_| is_chain);
        let parent = parent_key.and_then(|key| self.index.find(&key));
        let tip = parent.or_else(|| self.index.find(&self.cuts.last_stored(&parent_key?)?));
        let cached: Vec<Option<ChunkId>> = request.keys.iter().map(|key| self.index.find(key)).collect();
        let anchors: Vec<ChunkId> = request.anchors.iter().filter_map(|key| self.index.find(key)).collect();
        let own_chain = || cached.iter().flatten().chain(&anchors).copied().chain(tip);
        own_chain().for_each(|chunk| self.index.guard(chunk));
        if is_chain {
            self.observe((Call::Put, false), parent_key, &request.keys, cached.iter().copied());
        }

        let slice_end = self.slice_end(request, &cached);
        let fitting = self.count_fitting(request, tip, &cached);
        let mut extents = Vec::with_capacity(fitting);
        let mut previous = parent;
        let mut is_declined = false;
        for (item, &length) in request.sizes[..fitting].iter().enumerate() {
            let chunk = cached.get(item).copied().flatten();
            match chunk {
                Some(chunk) if is_chain => self.visit(chunk, previous),
                Some(chunk) => self.visit_anchored(chunk),
                None => {}
            }
            previous = chunk;
            if item < first {
                continue;
            }
            if self.has_part(chunk, request.part) {
                extents.push(None);
                continue;
            }
            is_declined = self.is_optional(request) && !self.admits(request, item, parent_key);
            if is_declined {
                break;
            }
            let Some(part) = self.new_part(length, request.contiguous) else { break };
            if let Some(&key) = request.keys.get(item).filter(|_| request.parts > 1) {
                self.underway.begin(part, key);
            }
            let id = HoldId(request.first_hold.0 + (item - first) as u64);
            self.new_hold(request.client, id, part, HoldKind::Reservation);
            extents.push(Some(self.extents(part)));
        }
        own_chain().for_each(|chunk| self.index.unguard(chunk));

        let end = first + extents.len();
        if is_declined {
            self.decline(&request.keys[end..], cached[..end].iter().rev().flatten().next().copied().or(tip));
        } else if end < slice_end {
            self.counters.refused_chunks += (request.sizes.len() - end) as u64;
            let stored = request.keys.iter().take(end).next_back().copied();
            let stored = stored.or(tip.map(|chunk| self.index[chunk].key));
            if let Some((&asked, stored)) = request.keys.last().zip(stored).filter(|_| is_chain) {
                self.cuts.remember(asked, stored);
            }
        }
        Ok(Reserved { extents, growing: false, more: end == slice_end && end < request.sizes.len() })
    }

    /// Returns how many leading keys now have this part. Committing twice is committing once.
    pub fn commit(&mut self, request: &Commit) -> Result<u64, Refusal> {
        let model = self.clients.get(request.client)?.entry.model;
        self.tick();
        let parent = self.expected.parent(request.parent, &request.keys);
        let mut previous = parent.and_then(|key| self.index.find(&key));
        let mut chunks = Vec::with_capacity(request.keys.len());
        let (mut stored, mut unbroken) = (0, true);
        let is_chain = request.anchors.is_empty();
        for (item, (&key, &id)) in request.keys.iter().zip(&request.holds).enumerate() {
            let holds = &self.clients.get(request.client)?.holds;
            if let Some((id, &hold)) = id.and_then(|id| Some((id, holds.get(&id)?))) {
                if hold.kind == HoldKind::Reservation {
                    let name =
                        Name { key, part: request.part, parts: request.parts, model, is_anchored: !is_chain };
                    self.bind(hold.part, &name, request.anchors.get(item), Source::Client);
                }
                // It is a view already if a sidecar died in this very commit, after it had bound the part.
                if request.keep {
                    self.record_hold(request.client, id, Hold { kind: HoldKind::View, ..hold });
                } else {
                    self.release_one(request.client, id);
                }
            }
            let chunk = self.index.find(&key);
            match chunk {
                Some(chunk) if is_chain => self.visit(chunk, previous),
                Some(chunk) => self.visit_anchored(chunk),
                None => {}
            }
            previous = chunk;
            chunks.push(chunk);
            unbroken &= self.has_part(chunk, request.part);
            stored += u64::from(unbroken);
        }
        if is_chain {
            self.observe((Call::Put, false), parent, &request.keys, chunks.into_iter());
        }
        self.index.finish_arrivals();
        Ok(stored)
    }

    /// If another writer was first, the part stays nameless and goes with its hold.
    pub(super) fn bind(&mut self, part: PartId, name: &Name, anchor: Option<&Key>, source: Source) {
        self.underway.end(part);
        let head = self.parts[part].head();
        let Some(chunk) = self.chunk_lacking(name, head, self.now) else { return };
        // The first part decides these for the chunk.
        let (model, is_anchored) = (self.index[chunk].model, self.index[chunk].is_anchored);
        if let Some(&anchor) = anchor.filter(|_| is_anchored) {
            self.anchors.add(chunk, anchor);
            self.moor(chunk);
        }
        let anchor = self.index.parent(chunk).filter(|_| is_anchored);
        let owed = if source == Source::Client { self.tiers } else { TierSet::default() };
        let generation = self.control.next_generation();
        self.control.set_parent(head, anchor.map(|anchor| self.link_to(anchor)));
        self.control.set_last_use(head, self.now.0);
        self.control.set_usage(head, 0);
        self.control.set_owed(head, owed.0);
        self.control.publish(head, &Name { model, is_anchored, ..*name }, generation);
        self.join_chunk(part, chunk, name.part, generation);
        if self.index[chunk].home == head {
            self.welcome(chunk, source == Source::Tier);
            if !is_anchored {
                self.adopt_early_arrivals(chunk);
            }
        }
        self.counters.written_bytes += self.parts[part].length;
    }

    fn new_part(&mut self, length: u64, contiguous: bool) -> Option<PartId> {
        let runs = self.make_room(self.geometry().pages_for(length).try_into().ok()?, contiguous)?;
        self.control.set_shape(length, &runs);
        Some(self.parts.insert(Part { runs, length, chunk: None, generation: Generation(0), holds: 0 }))
    }

    fn make_room(&mut self, pages: u32, contiguous: bool) -> Option<Runs> {
        if contiguous && !self.can_free_run(pages) {
            return None;
        }
        loop {
            if let Some(runs) = self.free.take(pages, contiguous) {
                return Some(runs);
            }
            if !self.evict_one() {
                return None;
            }
        }
    }
}
