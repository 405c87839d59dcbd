//! Lookups and reads. Both answer for the leading run of a chain, of chunks that have all their parts.

use kvsidecar_protocol::control::{HoldKind, Memory};
use kvsidecar_protocol::messages::{Acquire, Acquired, Found, Refusal};
use kvsidecar_protocol::{HoldId, Key};

use super::eviction::Call;
use super::index::ChunkId;
use super::{Pin, Store};

impl<M: Memory> Store<M> {
    pub fn lookup(&mut self, keys: &[Key], pin: Option<Pin>) -> Result<usize, Refusal> {
        let hits = self.leading_run(keys);
        let holds_pin = pin.as_ref().is_some_and(|pin| self.pins.has(pin));
        if let Some(pin) = pin {
            self.pin(pin, hits.clone())?;
        }
        self.visit_chain(&hits);
        self.expected.note(keys, hits.len());
        self.observe((Call::Lookup, holds_pin), None, keys, hits.iter().copied().map(Some));
        self.counters.lookups += 1;
        self.counters.asked_chunks += keys.len() as u64;
        self.counters.hit_chunks += hits.len() as u64;
        Ok(hits.len())
    }

    pub fn acquire(&mut self, request: &Acquire) -> Result<Acquired, Refusal> {
        self.check_layout(request.client)?;
        let hits = self.leading_run(&request.keys);
        let parts: Vec<_> = hits.iter().map_while(|&chunk| self.index[chunk].part(request.part)).collect();
        if let Some(first) = request.first_hold {
            self.check_new_holds(request.client, first, parts.len())?;
            for (id, &part) in (first.0..).map(HoldId).zip(&parts) {
                self.new_hold(request.client, id, part, HoldKind::View);
            }
        }
        self.visit_chain(&hits[..parts.len()]);
        self.expected.note(&request.keys, hits.len());
        self.observe((Call::Get, false), None, &request.keys, hits.iter().copied().map(Some));
        self.counters.read_bytes += parts.iter().map(|&part| self.parts[part].length).sum::<u64>();
        let found = |id| Found {
            extents: self.extents(id),
            word: self.control.generation_offset(self.parts[id].head()),
            generation: self.parts[id].generation,
        };
        Ok(Acquired { parts: parts.into_iter().map(found).collect() })
    }

    fn leading_run(&self, keys: &[Key]) -> Vec<ChunkId> {
        let mut hits = Vec::with_capacity(keys.len());
        hits.extend(
            keys.iter().map_while(|key| self.index.find(key).filter(|&id| self.index[id].is_whole())),
        );
        hits
    }

    fn visit_chain(&mut self, chain: &[ChunkId]) {
        self.tick();
        let mut parent = None;
        for &chunk in chain {
            self.visit(chunk, parent.replace(chunk));
        }
    }
}
