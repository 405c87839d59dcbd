//! Lookups, matches and reads. They count only chunks that have all their parts.

use std::borrow::Cow;

use kvsidecar_protocol::control::{HoldKind, Memory};
use kvsidecar_protocol::messages::{Acquire, Acquired, Found, Matched, Refusal};
use kvsidecar_protocol::{HoldId, Key};

use super::eviction::Call;
use super::index::ChunkId;
use super::{Pin, Query, Store};

/// What the pool has of one chain.
struct Hit {
    matched: Matched,
    /// The leading chunks of the chain.
    run: Vec<ChunkId>,
    /// The groups' chunks that the matched prefix needs.
    anchored: Vec<ChunkId>,
}

impl Hit {
    fn needed(&self) -> [&[ChunkId]; 2] {
        [&self.run[..self.matched.count as usize], &self.anchored]
    }
}

impl<M: Memory> Store<M> {
    pub fn lookup(&mut self, keys: &[Key], pin: Option<Pin>) -> Result<usize, Refusal> {
        Ok(self.match_chains(&[Query::of_chain(keys.to_vec())], pin)?[0].count as usize)
    }

    /// It counts as one lookup, of the first chain. Of the others, eviction hears only what the pool has.
    pub fn match_chains(&mut self, queries: &[Query], pin: Option<Pin>) -> Result<Vec<Matched>, Refusal> {
        let hits: Vec<Hit> = queries.iter().map(|query| self.hit(query)).collect();
        let holds_pin = pin.as_ref().is_some_and(|pin| self.pins.has(pin));
        if let Some(pin) = pin {
            let needed: Vec<&[ChunkId]> = hits.iter().flat_map(Hit::needed).collect();
            self.pin(pin, needed.concat())?;
        }
        for (number, (query, hit)) in queries.iter().zip(&hits).enumerate() {
            if number == 0 {
                self.use_hit(&query.keys, hit, holds_pin);
            } else if !hit.run.is_empty() {
                self.use_hit(&query.keys[..hit.run.len()], hit, holds_pin);
            }
        }
        let asked = queries[0].keys.len() as u64;
        self.counters.lookups += 1;
        self.counters.asked_chunks += asked;
        self.counters.hit_chunks += hits.iter().map(|hit| hit.matched.count).max().unwrap_or(0).min(asked);
        Ok(hits.into_iter().map(|hit| hit.matched).collect())
    }

    /// What a match would find. It is no use of any chunk.
    pub fn peek(&self, query: &Query) -> Matched {
        self.hit(query).matched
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

    fn hit(&self, query: &Query) -> Hit {
        let run = self.leading_run(&query.keys);
        let matched = query.matched(run.len(), |key| self.has(key));
        let anchored = query.anchored(matched.count as usize).filter_map(|(key, _)| self.whole(&key));
        Hit { anchored: anchored.collect(), run, matched }
    }

    /// The whole run counts as used, even past the hit: the engine will store what that part lacks.
    fn use_hit(&mut self, keys: &[Key], Hit { run, anchored, .. }: &Hit, holds_pin: bool) {
        self.visit_chain(run);
        self.expected.note(keys, run.len());
        self.observe((Call::Lookup, holds_pin), None, keys, run.iter().copied().map(Some));
        anchored.iter().for_each(|&id| self.visit_anchored(id));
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
