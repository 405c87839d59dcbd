//! Reserving pages, evicting to make room for them, and binding them to keys.

use std::collections::VecDeque;

use kvsidecar_protocol::control::{HoldKind, Memory, Name, NamespaceSlot};
use kvsidecar_protocol::messages::{Commit, Refusal, Reserve, Reserved};
use kvsidecar_protocol::{ClientId, HoldId, Key, Namespace, Timestamp};

use super::eviction::Call;
use super::holds::Hold;
use super::index::{Chunk, ChunkId};
use super::pages::Runs;
use super::tenants::Demand;
use super::{PartId, Store, TierSet};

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
    Tier { birth: Timestamp },
}

impl<M: Memory> Store<M> {
    pub fn reserve(&mut self, request: &Reserve) -> Result<Reserved, Refusal> {
        self.check_layout(request.client)?;
        let first = request.first_item as usize;
        self.check_new_holds(request.client, request.first_hold, request.sizes.len() - first)?;
        let namespace = self.namespace_of(request.client, &request.tenant)?;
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
        let fitting = self.count_fitting(request, namespace, tip, &cached);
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
            is_declined = self.is_optional(request) && !self.admits(request, namespace, item, parent_key);
            if is_declined {
                break;
            }
            let Some(part) = self.new_part(namespace, length, request.contiguous) else { break };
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
        self.clients.get(request.client)?;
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
                    let namespace = self.parts[hold.part].namespace;
                    let name = Name {
                        key,
                        part: request.part,
                        parts: request.parts,
                        namespace,
                        is_anchored: !is_chain,
                    };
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
        let &Chunk { namespace, is_anchored, home, .. } = &self.index[chunk];
        let birth = match source {
            _ if home != head => self.birth_of(chunk),
            Source::Client => self.birth_in(namespace),
            Source::Tier { birth } => birth,
        };
        if let Some(&anchor) = anchor.filter(|_| is_anchored) {
            self.anchors.add(chunk, anchor);
            self.link_to_anchor(chunk);
        }
        let anchor = self.index.parent(chunk).filter(|_| is_anchored);
        let owed = if source == Source::Client { self.tiers } else { TierSet::default() };
        let generation = self.control.next_generation();
        self.control.set_parent(head, anchor.map(|anchor| self.parent_link(anchor)));
        self.control.set_last_use(head, self.now.0);
        self.control.set_usage(head, 0);
        self.control.set_owed(head, owed.0);
        self.control.set_birth(head, birth);
        self.control.publish(head, &Name { namespace, is_anchored, ..*name }, generation);
        self.join_chunk(part, chunk, name.part, generation);
        self.note_filled(part);
        self.note_scrubbing();
        if source == Source::Client {
            self.newest_birth = self.newest_birth.max(self.control.birth(head));
        }
        if home == head {
            if let Some(expiry) = &mut self.expiry {
                expiry.by_birth.insert((self.control.birth(head), chunk));
            }
            self.on_insert(chunk, source != Source::Client);
            if !is_anchored {
                self.adopt_early_arrivals(chunk);
            }
        }
        self.counters.written_bytes += self.parts[part].length;
    }

    /// That of a client's model and this tenant.
    pub(super) fn namespace_of(&mut self, client: ClientId, tenant: &str) -> Result<NamespaceSlot, Refusal> {
        let own = self.clients.get(client)?.entry.namespace;
        if tenant.is_empty() {
            return Ok(own);
        }
        self.namespace_named(&Namespace::new(&self.namespaces.name(own).model, tenant))
    }

    fn new_part(&mut self, namespace: NamespaceSlot, length: u64, contiguous: bool) -> Option<PartId> {
        let runs = self.make_room(self.demand(namespace, self.geometry().pages_for(length)), contiguous)?;
        self.control.set_shape(length, &runs);
        self.control.set_owner(runs[0].start, namespace);
        let part = self.add_part(runs, length, namespace);
        self.note_leftovers(part, None);
        Some(part)
    }

    fn make_room(&mut self, demand: Demand, contiguous: bool) -> Option<Runs> {
        let pages = demand.pages.try_into().ok()?;
        if contiguous && !self.can_free_run(demand) || !self.meet_quota(demand) {
            return None;
        }
        loop {
            if let Some(runs) = self.free.take(pages, contiguous) {
                return Some(runs);
            }
            self.has_been_full |= self.evict_from(self.next_donor(Some(demand))?);
        }
    }
}
