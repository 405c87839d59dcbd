//! A prompt that several writers have stored in turns, each in chunks of its own size. Any of their chains may go
//! on where another ends. It turns them into plain chains, which are fetched, pinned and counted as any are.
//!
//! The tiers are asked in rounds, each for all the chains from where the pool's hit ends.

use kvsidecar_protocol::messages::{Leg, Scale};
use kvsidecar_protocol::{Key, limits};

use super::fetch::Provenance;
use super::miss::Miss;
use super::query::Query;
use super::store::Store;

/// One writer's chain. Its groups are the chains of that writer's other ranks.
struct Track {
    query: Query,
    scale: Scale,
}

pub(crate) struct Relay {
    /// The first is the asker's own.
    tracks: Vec<Track>,
    /// Where the last round began.
    reach: u64,
    /// For each chain of that round, how many of the asker's own chunks one of its chunks stands for.
    worths: Vec<f64>,
    /// How many of those each tier has supplied in all rounds.
    from_tiers: [f64; limits::TIERS],
}

/// How far the pool serves a relay.
pub(crate) struct Course {
    pub legs: Vec<Leg>,
    /// The first token that no leg has.
    reach: u64,
}

impl Relay {
    pub(crate) fn new(queries: Vec<Query>, scales: Vec<Scale>) -> Self {
        let tracks = queries.into_iter().zip(scales).map(|(query, scale)| Track { query, scale }).collect();
        Self { tracks, reach: 0, worths: Vec::new(), from_tiers: [0.0; limits::TIERS] }
    }

    /// The chunks that the asker holds. Those that the pool has, under any writer's keys, count as there.
    pub(crate) fn held_part(&self, store: &Store) -> Query {
        let own = &self.tracks[0];
        let mut course = Course { legs: Vec::new(), reach: own.token_at(0) };
        self.extend(&mut course, own.query.held, store);
        Query { held: self.own_chunks(&course).min(own.query.held), ..own.query.held_part() }
    }

    /// It passes over a gap in what the asker holds.
    pub(crate) fn course(&self, store: &Store) -> Course {
        let own = &self.tracks[0];
        let mut course = Course { legs: Vec::new(), reach: own.token_at(0) };
        self.extend(&mut course, own.query.held, store);
        course.reach = course.reach.max(own.token_at(own.query.held));
        self.extend(&mut course, own.query.keys.len(), store);
        course
    }

    /// Adds legs until the course has so many of the asker's own chunks. Its own chain goes first, and otherwise
    /// the one that goes furthest.
    fn extend(&self, course: &mut Course, chunks: usize, store: &Store) {
        while course.reach < self.tracks[0].token_at(chunks) {
            let leg_of = |chain: usize| self.tracks[chain].leg(chain, course.reach, store);
            let longest =
                || (1..self.tracks.len()).rev().filter_map(leg_of).max_by_key(|leg| self.end_of(leg));
            let Some(leg) = leg_of(0).or_else(longest) else { break };
            course.reach = self.end_of(&leg);
            course.legs.push(leg);
        }
    }

    /// Returns the chains that could go on from the pool's hit, the asker's own first.
    pub(crate) fn begin_round(&mut self, store: &Store) -> Vec<Query> {
        let course = self.course(store);
        let last = course.legs.last().filter(|leg| self.end_of(leg) == course.reach);
        let parent = last.and_then(|leg| self.chains_of(leg).next()?.last().copied());
        let own = &self.tracks[0];
        let is_whole = self.own_chunks(&course) == own.query.keys.len();
        let mut rests = Vec::new();
        for track in &self.tracks[..if is_whole { 1 } else { self.tracks.len() }] {
            let Some(start) = track.chunk_at(course.reach) else { continue };
            let mut worth = f64::from(track.scale.chunk_tokens) / f64::from(own.scale.chunk_tokens);
            for keys in track.chains() {
                let rest = Query { parent, ..Query::of_chain(keys[start..].to_vec()) };
                // A writer's other ranks have the same tokens again.
                rests.push((rest, std::mem::take(&mut worth)));
            }
        }
        let queries;
        (queries, self.worths) = rests.into_iter().unzip();
        self.reach = course.reach;
        queries
    }

    /// Returns whether another round may add to the hit.
    pub(crate) fn end_round(&mut self, store: &Store, provenances: &[Provenance]) -> bool {
        for (provenance, worth) in provenances.iter().zip(&self.worths) {
            for (total, chunks) in self.from_tiers.iter_mut().zip(provenance.from_tiers) {
                *total += f64::from(chunks) * worth;
            }
        }
        let is_late = provenances.iter().any(|provenance| provenance.shortfall == Some(Miss::TierSlow));
        !is_late && self.course(store).reach > self.reach
    }

    /// What the tiers have done in all rounds, given what they did in the last.
    pub(crate) fn provenance(&self, last: &[Provenance]) -> Provenance {
        let shortfall = last.iter().filter_map(|provenance| provenance.shortfall).max();
        Provenance {
            from_tiers: self.from_tiers.map(|chunks| chunks as u32),
            shortfall,
            ..Provenance::default()
        }
    }

    /// The hit as one chain that ends with what the asker has yet to store, and then the other ranks' chunks.
    pub(crate) fn found(&self, course: &Course) -> Vec<Query> {
        let mut found = vec![Query::default()];
        for leg in &course.legs {
            let mut chains = self.chains_of(leg);
            found[0].keys.extend(chains.next().into_iter().flatten());
            found.extend(chains.map(|keys| Query::of_chain(keys.to_vec())));
        }
        found[0].keys.extend(&self.own().keys[self.own_chunks(course)..]);
        found
    }

    pub(crate) fn own(&self) -> &Query {
        &self.tracks[0].query
    }

    /// How many of the asker's own chunks have all their tokens in a course.
    pub(crate) fn own_chunks(&self, course: &Course) -> usize {
        self.tracks[0].chunk_at(course.reach).expect("a course begins with the first track")
    }

    /// The token after its last.
    fn end_of(&self, leg: &Leg) -> u64 {
        self.tracks[leg.chain as usize].token_at(leg.stop as usize)
    }

    fn chains_of(&self, leg: &Leg) -> impl Iterator<Item = &[Key]> {
        self.tracks[leg.chain as usize].chains().map(|keys| &keys[leg.start as usize..leg.stop as usize])
    }
}

impl Track {
    fn chains(&self) -> impl Iterator<Item = &[Key]> {
        std::iter::once(&self.query.keys[..]).chain(self.query.groups.iter().map(|group| &group.keys[..]))
    }

    fn token_at(&self, chunk: usize) -> u64 {
        u64::from(self.scale.first_token) + chunk as u64 * u64::from(self.scale.chunk_tokens)
    }

    /// The place of the chunk that has a token, or the end. `None` if the track begins later.
    fn chunk_at(&self, token: u64) -> Option<usize> {
        let chunk = token.checked_sub(self.scale.first_token.into())? / u64::from(self.scale.chunk_tokens);
        Some(self.query.keys.len().min(chunk as usize))
    }

    /// Its chunks in a row from a token on, if it has any.
    fn leg(&self, chain: usize, token: u64, store: &Store) -> Option<Leg> {
        let start = self.chunk_at(token)?;
        let is_whole = |chunk: &usize| self.chains().all(|keys| store.has(&keys[*chunk]));
        let last = (start..self.query.keys.len()).take_while(is_whole).last()?;
        Some(Leg { chain: chain as u32, start: start as u32, stop: last as u32 + 1 })
    }
}
