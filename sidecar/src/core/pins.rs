//! A lookup's promise that its hit will still be there. A pin only keeps eviction away, and readers check
//! what they copied, so it is safe for one to expire or to be lost in a restart.

use std::time::Instant;

use hashbrown::HashMap;
use kvsidecar_protocol::limits;
use kvsidecar_protocol::messages::{Code, Refusal};

use super::ids::ChunkId;
use super::output::Asker;
use super::store::{Pinned, Store};

struct Pin {
    pinned: Pinned,
    chunks: usize,
    expires: Instant,
}

#[derive(Default)]
struct Owned {
    by_id: HashMap<String, Pin>,
    chunks: usize,
}

#[derive(Default)]
pub(crate) struct Pins {
    by_asker: HashMap<Asker, Owned>,
    pins: usize,
    chunks: usize,
}

impl Pins {
    pub(crate) fn len(&self) -> usize {
        self.pins
    }

    pub(crate) fn has(&self, asker: &Asker, id: &str) -> bool {
        self.by_asker.get(asker).is_some_and(|owned| owned.by_id.contains_key(id))
    }

    /// It takes the place of any pin with the same asker and id.
    pub(crate) fn set(
        &mut self,
        store: &mut Store,
        (asker, id): (&Asker, &str),
        chunks: Vec<ChunkId>,
        expires: Instant,
    ) -> Result<(), Refusal> {
        asker.client().map(|client| store.clients.get(client)).transpose()?;
        if chunks.is_empty() {
            self.end(store, asker, id);
            return Ok(());
        }
        self.check_room(asker, id, chunks.len())?;
        let mut pin = Pin { pinned: Pinned::default(), chunks: chunks.len(), expires };
        store.pin(&mut pin.pinned, chunks);
        self.end(store, asker, id);
        let owned = self.by_asker.entry(asker.clone()).or_default();
        owned.chunks += pin.chunks;
        self.chunks += pin.chunks;
        self.pins += 1;
        owned.by_id.insert(id.to_owned(), pin);
        Ok(())
    }

    /// Does nothing if there is no such pin.
    pub(crate) fn end(&mut self, store: &mut Store, asker: &Asker, id: &str) {
        let Some(owned) = self.by_asker.get_mut(asker) else { return };
        let Some(pin) = owned.by_id.remove(id) else { return };
        owned.chunks -= pin.chunks;
        if owned.by_id.is_empty() {
            self.by_asker.remove(asker);
        }
        self.chunks -= pin.chunks;
        self.pins -= 1;
        store.unpin(pin.pinned);
    }

    /// Ends those that have expired, or whose clients have gone.
    pub(crate) fn expire(&mut self, store: &mut Store, now: Instant) {
        let mut expired = Vec::new();
        for (asker, owned) in &self.by_asker {
            let has_gone = asker.client().is_some_and(|client| store.clients.get(client).is_err());
            let pins = owned.by_id.iter().filter(|(_, pin)| has_gone || pin.expires <= now);
            expired.extend(pins.map(|(id, _)| (asker.clone(), id.clone())));
        }
        expired.iter().for_each(|(asker, id)| self.end(store, asker, id));
    }

    fn check_room(&self, asker: &Asker, id: &str, chunks: usize) -> Result<(), Refusal> {
        let owned = self.by_asker.get(asker);
        let (own_pins, own_chunks) = owned.map_or((0, 0), |owned| (owned.by_id.len(), owned.chunks));
        let replaced = owned.and_then(|owned| owned.by_id.get(id));
        let (new_pins, old_chunks) = replaced.map_or((1, 0), |old| (0, old.chunks));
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
