//! What the store keeps for the tiers: which of them each chunk has yet to reach, and when things were cleared.
//! Both are in the control segment, so a restart finishes the writes that its predecessor had queued.

use hashbrown::HashSet;
use kvsidecar_protocol::control::{Header, HoldKind, Memory, Name};
use kvsidecar_protocol::messages::Refusal;
use kvsidecar_protocol::{ClientId, Extent, Generation, HoldId, Key, Timestamp};

use super::holds::Hold;
use super::index::ChunkId;
use super::write::Source;
use super::{PartId, Place, Store};

/// Tiers, by their place in the configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TierSet(pub(super) u64);

impl TierSet {
    pub fn first(count: usize) -> Self {
        Self((1 << count) - 1)
    }

    pub fn has(self, tier: usize) -> bool {
        self.0 >> tier & 1 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// A whole chunk, with a view of each part.
pub struct Lent {
    pub model: String,
    pub lengths: Vec<u64>,
    pub extents: Vec<Extent>,
    /// Tells this chunk from a later one under the same key.
    pub generation: Generation,
}

/// The leading chunks of a chain, kept from eviction until they are given to `unguard`.
#[derive(Default)]
pub struct Guarded(Vec<ChunkId>);

impl Guarded {
    pub fn count(&self) -> usize {
        self.0.len()
    }
}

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
            model: self.models.get(self.index[id].model).name.clone(),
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
        model: &str,
    ) -> Result<(), Refusal> {
        let (model, parts) = (self.model_named(model)?, holds.len() as u16);
        let anchor = place.parent().filter(|_| matches!(place, Place::Anchored(_)));
        for (part, &id) in (0..).zip(holds) {
            let hold = self.clients.get(client)?.holds[&id];
            let name = Name { key, part, parts, model, is_anchored: anchor.is_some() };
            self.bind(hold.part, &name, anchor.as_ref(), Source::Tier);
            self.record_hold(client, id, Hold { kind: HoldKind::View, ..hold });
        }
        if let Some(chunk) = self.index.find(&key) {
            self.visit(chunk, place.parent().and_then(|parent| self.index.find(&parent)));
        }
        self.index.finish_arrivals();
        Ok(())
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

    /// Guards as many more of the leading keys as the pool has.
    pub fn guard_more(&mut self, guarded: &mut Guarded, keys: &[Key]) {
        while let Some(id) = keys.get(guarded.0.len()).and_then(|key| self.whole(key)) {
            self.index.guard(id);
            guarded.0.push(id);
        }
    }

    pub fn unguard(&mut self, guarded: Guarded) {
        guarded.0.into_iter().for_each(|id| self.index.unguard(id));
    }

    /// What a tier holds from this time or before is ignored.
    pub fn cleared_at(&self, model: Option<&str>) -> Timestamp {
        let own = model.and_then(|name| self.models.find(name)).map(|slot| self.models.get(slot).cleared_at);
        Timestamp(self.control.get(Header::ClearedAt)).max(own.unwrap_or_default())
    }

    pub fn record_clear(&mut self, model: Option<&str>, now: Timestamp) -> Result<(), Refusal> {
        let time = self.timestamp(model, now);
        let Some(name) = model else {
            self.control.set(Header::ClearedAt, time.0);
            return Ok(());
        };
        let slot = self.model_named(name)?;
        self.control.set_cleared_at(slot, time);
        self.models.entry(slot).cleared_at = time;
        Ok(())
    }

    /// After the last clear, even if the clock has been set back since.
    pub fn timestamp(&self, model: Option<&str>, now: Timestamp) -> Timestamp {
        now.max(Timestamp(self.cleared_at(model).0.saturating_add(1)))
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

    fn parts_of(&self, id: ChunkId) -> impl Iterator<Item = PartId> {
        self.index[id].parts.iter().flatten().copied()
    }

    fn generation_of(&self, id: ChunkId) -> Generation {
        self.parts_of(id).map(|part| self.parts[part].generation).max().unwrap_or_default()
    }
}
