//! A lookup's promise that its hit will still be there. A pin only keeps eviction away, and readers check
//! what they copied, so it is safe for one to expire or to be lost in a restart.

use std::time::Instant;

use hashbrown::HashMap;
use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::messages::{Code, Refusal};
use kvsidecar_protocol::{ClientId, limits};

use super::Store;
use super::index::ChunkId;

/// Pin ids are each owner's own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PinOwner {
    Client(ClientId),
    /// A peer that never attached, by its ZeroMQ routing id.
    Connection(Vec<u8>),
}

impl PinOwner {
    pub fn client(&self) -> Option<ClientId> {
        match *self {
            Self::Client(client) => Some(client),
            Self::Connection(_) => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pin {
    pub owner: PinOwner,
    pub id: String,
    pub expires: Instant,
}

struct Pinned {
    chunks: Vec<ChunkId>,
    expires: Instant,
}

#[derive(Default)]
struct Owned {
    by_id: HashMap<String, Pinned>,
    chunks: usize,
}

#[derive(Default)]
pub struct Pins {
    by_owner: HashMap<PinOwner, Owned>,
    pins: usize,
    chunks: usize,
}

impl Pins {
    pub fn len(&self) -> usize {
        self.pins
    }

    pub fn has(&self, pin: &Pin) -> bool {
        self.by_owner.get(&pin.owner).is_some_and(|owned| owned.by_id.contains_key(&pin.id))
    }

    fn check_room(&self, pin: &Pin, chunks: usize) -> Result<(), Refusal> {
        let owned = self.by_owner.get(&pin.owner);
        let (own_pins, own_chunks) = owned.map_or((0, 0), |owned| (owned.by_id.len(), owned.chunks));
        let replaced = owned.and_then(|owned| owned.by_id.get(&pin.id));
        let (new_pins, old_chunks) = replaced.map_or((1, 0), |old| (0, old.chunks.len()));
        for (after, most, what) in [
            (own_pins + new_pins, limits::PINS_PER_CLIENT, "pins per client"),
            (own_chunks + chunks - old_chunks, limits::PINNED_CHUNKS_PER_CLIENT, "pinned chunks per client"),
            (self.pins + new_pins, limits::PINS, "pins in all"),
            (self.chunks + chunks - old_chunks, limits::PINNED_CHUNKS, "pinned chunks in all"),
        ] {
            if after > most {
                return Err(Code::Exhausted.because(format!("the limit of {most} {what} is reached")));
            }
        }
        Ok(())
    }
}

impl<M: Memory> Store<M> {
    /// Replaces any pin of the same owner and id.
    pub(super) fn pin(&mut self, pin: Pin, chunks: Vec<ChunkId>) -> Result<(), Refusal> {
        if let PinOwner::Client(client) = pin.owner {
            self.clients.get(client)?;
        }
        if chunks.is_empty() {
            self.unpin(&pin.owner, &pin.id);
            return Ok(());
        }
        self.pins.check_room(&pin, chunks.len())?;
        self.unpin(&pin.owner, &pin.id);
        chunks.iter().for_each(|&chunk| self.index.guard(chunk));
        let owned = self.pins.by_owner.entry(pin.owner).or_default();
        owned.chunks += chunks.len();
        self.pins.chunks += chunks.len();
        self.pins.pins += 1;
        owned.by_id.insert(pin.id, Pinned { chunks, expires: pin.expires });
        Ok(())
    }

    /// Does nothing if there is no such pin.
    pub fn unpin(&mut self, owner: &PinOwner, id: &str) {
        let Some(owned) = self.pins.by_owner.get_mut(owner) else { return };
        let Some(pinned) = owned.by_id.remove(id) else { return };
        owned.chunks -= pinned.chunks.len();
        if owned.by_id.is_empty() {
            self.pins.by_owner.remove(owner);
        }
        self.pins.chunks -= pinned.chunks.len();
        self.pins.pins -= 1;
        pinned.chunks.into_iter().for_each(|chunk| self.index.unguard(chunk));
    }

    pub fn expire_pins(&mut self, now: Instant) {
        let mut expired = Vec::new();
        for (owner, owned) in &self.pins.by_owner {
            let ids = owned.by_id.iter().filter(|(_, pinned)| pinned.expires <= now);
            expired.extend(ids.map(|(id, _)| (owner.clone(), id.clone())));
        }
        expired.iter().for_each(|(owner, id)| self.unpin(owner, id));
    }

    pub(super) fn unpin_all(&mut self, owner: &PinOwner) {
        let Some(owned) = self.pins.by_owner.get(owner) else { return };
        let ids: Vec<String> = owned.by_id.keys().cloned().collect();
        ids.iter().for_each(|id| self.unpin(owner, id));
    }
}
