//! Lookups, matches and reads. They count only chunks that have all their parts.

use std::borrow::Cow;

use kvsidecar_protocol::control::{HoldKind, Memory};
use kvsidecar_protocol::messages::{Acquire, Acquired, Found, Matched, Refusal};
use kvsidecar_protocol::{HoldId, Key};

use super::eviction::Call;
use super::index::ChunkId;
use super::{Pin, Query, Store};

impl<M: Memory> Store<M> {
    pub fn lookup(&mut self, keys: &[Key], pin: Option<Pin>) -> Result<usize, Refusal> {
        let run = self.leading_run(keys);
        self.grant(keys, &run, run.len(), &[], pin)?;
        Ok(run.len())
    }

    pub fn match_groups(&mut self, query: &Query, pin: Option<Pin>) -> Result<Matched, Refusal> {
        let run = self.leading_run(&query.keys);
        let mut prefixes = query.prefixes(run.len(), |key| self.has(key));
        let hits = prefixes.pop().unwrap_or(0);
        let anchored: Vec<ChunkId> = query.anchored(hits).filter_map(|(key, _)| self.whole(&key)).collect();
        self.grant(&query.keys, &run, hits, &anchored, pin)?;
        anchored.iter().for_each(|&id| self.visit_anchored(id));
        let shorter = prefixes.into_iter().map(|length| length as u64).collect();
        Ok(Matched { count: hits as u64, leading: run.len() as u64, shorter })
    }

    /// What a match would find. It is no use of any chunk.
    pub fn peek(&self, query: &Query) -> Matched {
        let has = |key: &Key| self.has(key);
        Matched { count: query.longest(has) as u64, leading: query.leading(has) as u64, shorter: Vec::new() }
    }

    pub fn acquire(&mut self, request: &Acquire) -> Result<Acquired, Refusal> {
        self.check_layout(request.client)?;
        let (mut positions, mut keys) = (Vec::new(), Cow::from(&request.keys));
        if request.skip_missing {
            (positions, *keys.to_mut()) = (0..).zip(&request.keys).filter(|(_, key)| self.has(key)).unzip();
        }
        let hits = self.leading_run(&keys);
        let parts: Vec<_> = hits.iter().map_while(|&chunk| self.index[chunk].part(request.part)).collect();
        if let Some(first) = request.first_hold {
            self.check_new_holds(request.client, first, parts.len())?;
            for (id, &part) in (first.0..).map(HoldId).zip(&parts) {
                self.new_hold(request.client, id, part, HoldKind::View);
            }
        }
        self.visit_chain(&hits[..parts.len()]);
        // Eviction learns from chains alone.
        if !hits.first().is_some_and(|&first| self.index[first].is_anchored) {
            self.expected.note(&keys, hits.len());
            self.observe((Call::Get, false), None, &keys, hits.iter().copied().map(Some));
        }
        self.counters.read_bytes += parts.iter().map(|&part| self.parts[part].length).sum::<u64>();
        let found = |id| Found {
            extents: self.extents(id),
            word: self.control.generation_offset(self.parts[id].head()),
            generation: self.parts[id].generation,
        };
        positions.truncate(parts.len());
        Ok(Acquired { parts: parts.into_iter().map(found).collect(), positions })
    }

    /// The whole run counts as used, even past the hit: the engine will store what that part lacks.
    fn grant(
        &mut self,
        keys: &[Key],
        run: &[ChunkId],
        hits: usize,
        anchored: &[ChunkId],
        pin: Option<Pin>,
    ) -> Result<(), Refusal> {
        let holds_pin = pin.as_ref().is_some_and(|pin| self.pins.has(pin));
        if let Some(pin) = pin {
            self.pin(pin, [&run[..hits], anchored].concat())?;
        }
        self.visit_chain(run);
        self.expected.note(keys, run.len());
        self.observe((Call::Lookup, holds_pin), None, keys, run.iter().copied().map(Some));
        self.counters.lookups += 1;
        self.counters.asked_chunks += keys.len() as u64;
        self.counters.hit_chunks += hits as u64;
        Ok(())
    }

    fn leading_run(&self, keys: &[Key]) -> Vec<ChunkId> {
        let mut hits = Vec::with_capacity(keys.len());
        hits.extend(keys.iter().map_while(|key| self.whole(key)));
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
