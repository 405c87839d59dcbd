//! What the store keeps for the tiers: which of them each chunk has yet to reach.
//! That is in the control segment, so a restart finishes the writes that its predecessor had queued.

use hashbrown::HashSet;
use kvsidecar_protocol::control::{Header, HoldKind, Memory, Name, NamespaceSlot};
use kvsidecar_protocol::messages::{Code, Refusal, Reserve};
use kvsidecar_protocol::{ClientId, Extent, Generation, HoldId, Key, Namespace, Timestamp, limits};
use smallvec::SmallVec;

use super::holds::Hold;
use super::index::ChunkId;
use super::write::Source;
use super::{PartId, Place, Store};

/// Tiers, by their place in the configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TierSet(pub(super) u64);

impl TierSet {
    pub fn insert(&mut self, tier: usize) {
        self.0 |= 1 << tier;
    }

    pub fn remove(&mut self, tier: usize) {
        self.0 &= !(1 << tier);
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..limits::TIERS).filter(move |&tier| self.has(tier))
    }

    pub fn has(self, tier: usize) -> bool {
        self.0 >> tier & 1 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<usize> for TierSet {
    fn from_iter<I: IntoIterator<Item = usize>>(tiers: I) -> Self {
        Self(tiers.into_iter().fold(0, |set, tier| set | 1 << tier))
    }
}

/// A whole chunk, with a view of each part.
pub struct Lent {
    pub namespace: Namespace,
    pub birth: Timestamp,
    pub lengths: Vec<u64>,
    pub extents: Vec<Extent>,
    /// Tells this chunk from a later one under the same key.
    pub generation: Generation,
}

/// Chunks that are kept from eviction until this is given to `unguard`.
#[derive(Default)]
pub struct Guarded(SmallVec<[ChunkId; 1]>);

impl<M: Memory> Store<M> {
    /// Returns the chunks that are owed to any of them, in the order of their commits.
    pub fn set_tiers(&mut self, tiers: TierSet) -> Vec<Key> {
        self.tiers = tiers;
        let owed = self.index.iter().filter(|&(id, chunk)| chunk.is_whole() && !self.owed_of(id).is_empty());
        let mut owed: Vec<_> = owed.map(|(id, chunk)| (self.generation_of(id), chunk.key)).collect();
        owed.sort_unstable();
        owed.into_iter().map(|(_, key)| key).collect()
    }

    pub fn has(&self, key: &Key) -> bool {
        self.whole(key).is_some()
    }

    /// The lengths of a whole chunk's parts.
    pub fn lengths(&self, key: &Key) -> Option<Vec<u64>> {
        Some(self.parts_of(self.whole(key)?).map(|part| self.parts[part].length).collect())
    }

    pub fn parent(&self, key: &Key) -> Option<Key> {
        Some(self.index[self.index.parent(self.index.find(key)?)?].key)
    }

    /// From 0 to 3, by how often a chunk or its conversation has come back. Under LRU it is 0.
    pub fn worth(&self, key: &Key) -> u8 {
        let usage = self.index.find(key).map(|id| self.index[id].standing().usage).unwrap_or_default();
        usage.uses().saturating_sub(1).max(usage.turn()).min(3)
    }

    pub fn owed(&self, key: &Key) -> TierSet {
        self.whole(key).map_or_else(TierSet::default, |id| self.owed_of(id))
    }

    /// Records that a tier has the chunk that was lent, unless another has taken its key since.
    pub fn settle(&mut self, key: &Key, generation: Generation, tier: usize) {
        let Some(id) = self.whole(key).filter(|&id| self.generation_of(id) == generation) else { return };
        for head in self.parts_of(id).map(|part| self.parts[part].head()) {
            self.control.set_owed(head, self.control.owed(head) & !(1 << tier));
        }
    }

    pub fn count_loss(&self) {
        self.control.set(Header::Losses, self.control.get(Header::Losses).wrapping_add(1));
    }

    /// Takes views from `first_hold` on. It is no use of the chunk. `None` if the chunk is gone.
    pub fn lend(&mut self, client: ClientId, first_hold: HoldId, key: &Key) -> Result<Option<Lent>, Refusal> {
        let Some(id) = self.whole(key) else { return Ok(None) };
        let parts: Vec<PartId> = self.parts_of(id).collect();
        self.check_new_holds(client, first_hold, parts.len())?;
        for (hold, &part) in (first_hold.0..).map(HoldId).zip(&parts) {
            self.new_hold(client, hold, part, HoldKind::View);
        }
        Ok(Some(Lent {
            namespace: self.namespaces.name(self.index[id].namespace).clone(),
            birth: self.birth_of(id),
            lengths: parts.iter().map(|&part| self.parts[part].length).collect(),
            extents: parts.iter().flat_map(|&part| self.extents(part)).collect(),
            generation: self.generation_of(id),
        }))
    }

    /// Commits a chunk that came from a tier, from one reservation for each part. They live on as views.
    pub fn admit(
        &mut self,
        client: ClientId,
        holds: &[HoldId],
        (key, place): (Key, Place),
        (namespace, birth): (&Namespace, Timestamp),
    ) -> Result<(), Refusal> {
        let namespace = self.namespace_named(namespace)?;
        self.charge_reservations(client, holds, namespace)?;
        let parts = holds.len() as u16;
        let anchor = place.parent().filter(|_| matches!(place, Place::Anchored(_)));
        for (part, &id) in (0..).zip(holds) {
            let hold = self.clients.get(client)?.holds[&id];
            let name = Name { key, part, parts, namespace, is_anchored: anchor.is_some() };
            self.bind(hold.part, &name, anchor.as_ref(), Source::Tier { birth });
            self.record_hold(client, id, Hold { kind: HoldKind::View, ..hold });
        }
        self.follow(&key, place);
        self.index.finish_arrivals();
        Ok(())
    }

    /// Records a use of a chunk, and what it comes after.
    pub fn follow(&mut self, key: &Key, place: Place) {
        if let Some(chunk) = self.index.find(key) {
            self.visit(chunk, place.parent().and_then(|parent| self.index.find(&parent)));
        }
    }

    /// Reserves all the parts of a chunk from `first_hold` on, or else evicts nothing.
    pub fn reserve_chunk(
        &mut self,
        client: ClientId,
        first_hold: HoldId,
        tenant: &str,
        lengths: &[u64],
    ) -> Option<Vec<Extent>> {
        let request =
            Reserve { tenant: tenant.to_owned(), ..Reserve::new(client, first_hold, lengths.to_vec()) };
        let namespace = self.namespace_of(client, tenant).ok()?;
        if self.count_fitting(&request, namespace, None, &[]) < lengths.len() {
            return None;
        }
        let places = self.reserve(&request).ok()?.extents;
        // Among tenants, the count can be a chunk too high.
        if places.len() < lengths.len() {
            (first_hold.0..).take(places.len()).for_each(|hold| self.release_one(client, HoldId(hold)));
            return None;
        }
        Some(places.into_iter().flatten().flatten().collect())
    }

    /// The keys and their ancestors, each once, and each before its parent.
    pub fn with_ancestors(&self, keys: &[Key], most: usize) -> Vec<Key> {
        let (mut seen, mut listed) = (HashSet::new(), Vec::new());
        for key in keys {
            let line = std::iter::successors(self.index.find(key), |&id| self.index.parent(id));
            let start = listed.len();
            listed.extend(line.take_while(|&id| seen.insert(id)).map(|id| self.index[id].key));
            listed[start..].reverse();
        }
        listed.truncate(most);
        listed.reverse();
        listed
    }

    /// Returns whether the pool has the chunk.
    pub fn guard(&mut self, guarded: &mut Guarded, key: &Key) -> bool {
        let Some(id) = self.whole(key) else { return false };
        self.index.guard(id);
        guarded.0.push(id);
        true
    }

    pub fn unguard(&mut self, guarded: Guarded) {
        guarded.0.into_iter().for_each(|id| self.index.unguard(id));
    }

    pub(super) fn owed_of(&self, id: ChunkId) -> TierSet {
        if self.tiers.is_empty() {
            return self.tiers;
        }
        let owed = self.parts_of(id).fold(0, |owed, part| owed | self.control.owed(self.parts[part].head()));
        TierSet(owed & self.tiers.0)
    }

    pub(super) fn whole(&self, key: &Key) -> Option<ChunkId> {
        self.index.find(key).filter(|&id| self.index[id].is_whole())
    }

    /// Charges reservations to the namespace of the chunk that has arrived in them, which may be another tenant's.
    fn charge_reservations(
        &mut self,
        client: ClientId,
        holds: &[HoldId],
        namespace: NamespaceSlot,
    ) -> Result<(), Refusal> {
        for hold in holds {
            let part = self.clients.get(client)?.holds[hold].part;
            let demand = self.demand(namespace, self.parts[part].pages().into());
            if self.namespaces[self.parts[part].namespace].tenant != demand.tenant && !self.meet_quota(demand)
            {
                return Err(Code::Exhausted.because("the tenant's quota is reached"));
            }
            self.recharge(part, namespace);
        }
        Ok(())
    }

    fn parts_of(&self, id: ChunkId) -> impl Iterator<Item = PartId> {
        self.index[id].parts.iter().flatten().copied()
    }

    fn generation_of(&self, id: ChunkId) -> Generation {
        self.parts_of(id).map(|part| self.parts[part].generation).max().unwrap_or_default()
    }
}
