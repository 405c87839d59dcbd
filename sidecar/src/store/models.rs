//! The names that chunks are filed under, each with its reset nonce and the time when it was cleared.

use kvsidecar_protocol::control::{ModelEntry, ModelSlot};
use kvsidecar_protocol::messages::ModelStatistics;
use kvsidecar_protocol::{Timestamp, limits};

struct Model {
    entry: ModelEntry,
    chunks: u64,
}

pub struct Models(Vec<Option<Model>>);

impl Models {
    pub fn new(entries: Vec<Option<ModelEntry>>) -> Self {
        assert_eq!(entries.len(), limits::MODELS);
        Self(entries.into_iter().map(|entry| entry.map(|entry| Model { entry, chunks: 0 })).collect())
    }

    pub fn find(&self, name: &str) -> Option<ModelSlot> {
        self.slot_where(|_, model| model.is_some_and(|model| model.entry.name == name))
    }

    /// A slot that is empty, or else one that nothing depends on. A nonce is never forgotten, nor a clear
    /// that came after `all_cleared_at`.
    pub fn spare(
        &self,
        has_clients: impl Fn(ModelSlot) -> bool,
        all_cleared_at: Timestamp,
    ) -> Option<ModelSlot> {
        self.slot_where(|_, model| model.is_none()).or_else(|| {
            self.slot_where(|slot, model| {
                model.is_some_and(|Model { entry, chunks }| {
                    *chunks == 0 && entry.nonce == 0 && entry.cleared_at <= all_cleared_at
                }) && !has_clients(slot)
            })
        })
    }

    /// Those with a nonce.
    pub fn reset(&self) -> impl Iterator<Item = ModelSlot> {
        let slots = (0..).map(ModelSlot).zip(&self.0);
        slots
            .filter(|(_, model)| model.as_ref().is_some_and(|model| model.entry.nonce != 0))
            .map(|(slot, _)| slot)
    }

    pub fn set(&mut self, slot: ModelSlot, entry: ModelEntry) {
        self.0[usize::from(slot.0)] = Some(Model { entry, chunks: 0 });
    }

    pub fn get(&self, slot: ModelSlot) -> &ModelEntry {
        &self.0[usize::from(slot.0)].as_ref().expect("a model outlives its chunks and clients").entry
    }

    pub fn entry(&mut self, slot: ModelSlot) -> &mut ModelEntry {
        &mut self.model(slot).entry
    }

    pub fn add_chunk(&mut self, slot: ModelSlot) {
        self.model(slot).chunks += 1;
    }

    pub fn remove_chunk(&mut self, slot: ModelSlot) {
        self.model(slot).chunks -= 1;
    }

    pub fn statistics(&self) -> Vec<ModelStatistics> {
        let in_use = self.0.iter().flatten().filter(|model| model.chunks > 0);
        in_use.map(|model| ModelStatistics { name: model.entry.name.clone(), chunks: model.chunks }).collect()
    }

    fn model(&mut self, slot: ModelSlot) -> &mut Model {
        self.0[usize::from(slot.0)].as_mut().expect("a model outlives its chunks and clients")
    }

    fn slot_where(&self, wanted: impl Fn(ModelSlot, Option<&Model>) -> bool) -> Option<ModelSlot> {
        (0..)
            .map(ModelSlot)
            .zip(&self.0)
            .find(|(slot, model)| wanted(*slot, model.as_ref()))
            .map(|(slot, _)| slot)
    }
}
