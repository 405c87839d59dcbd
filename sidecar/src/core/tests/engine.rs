//! Plays requests against a store, with the calls that each kind of client makes for one.

use std::collections::VecDeque;
use std::sync::Arc;

use kvsidecar_protocol::messages::{Acquire, Commit, Reserve};
use kvsidecar_protocol::{HoldId, Key, Timestamp};

use super::PAGE;
use super::fixture::{CLIENT, Fixture, acquire};
use crate::config::Eviction;
use crate::core::books::Heap;
use crate::core::query::Place;
use crate::core::{Asker, Origin, Query, ScopeName, get, put};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Style {
    /// Looks up, then puts the whole chain.
    PutAll,
    /// Looks up, gets its hit, and puts the rest after it.
    PutRest,
    /// The same, but looks up three times under a pin, and each of two ranks gets and puts a part.
    Ranks,
    /// Puts the rest four chunks at a time.
    Pieces,
    /// Looks up all but the last two keys, which it then generates and puts one by one.
    Generates,
    /// Puts one chunk at a time, and names no parent.
    NoParent,
    /// Gets what there is, and puts the whole chain.
    NoLookup,
    /// Reserves without keys, and then commits.
    ZeroCopy,
}

enum Step {
    Lookup,
    Get(u16),
    Put(u16, std::ops::Range<usize>),
}

struct Running<'a> {
    keys: &'a [Key],
    number: usize,
    hits: usize,
    steps: VecDeque<Step>,
}

pub(crate) struct Engine {
    pub pool: Fixture,
    pub style: Style,
    /// How many requests run at once. They take turns, a call at a time.
    pub at_once: usize,
    /// A part's size in pages.
    pub pages: fn(&Key) -> u64,
    pub optional: bool,
}

impl Engine {
    pub(crate) fn new(pages: u64, eviction: Eviction) -> Self {
        Self::over(Heap::new(PAGE, pages), eviction)
    }

    /// As after a restart.
    pub(crate) fn over(heap: Heap, eviction: Eviction) -> Self {
        Self {
            pool: Fixture::over(heap, eviction),
            style: Style::PutRest,
            at_once: 1,
            pages: |_| 1,
            optional: false,
        }
    }

    /// Returns how many chunks were hit.
    pub(crate) fn play(&mut self, trace: &[Vec<Key>]) -> usize {
        let (mut waiting, mut running, mut hits) = (trace.iter().enumerate(), VecDeque::new(), 0);
        loop {
            if running.len() < self.at_once
                && let Some((number, keys)) = waiting.next()
            {
                let mut request = Running { keys, number, hits: 0, steps: VecDeque::new() };
                request.hits = match self.style {
                    Style::NoLookup => self.get(keys, 0),
                    _ => self.lookup(&request),
                };
                request.steps = self.steps(request.hits, keys.len());
                hits += request.hits;
                running.push_back(request);
            }
            let Some(mut request) = running.pop_front() else { return hits };
            match request.steps.pop_front() {
                Some(Step::Lookup) => _ = self.lookup(&request),
                Some(Step::Get(part)) => _ = self.get(&request.keys[..request.hits], part),
                Some(Step::Put(part, range)) => {
                    let parent = range.start.checked_sub(1).filter(|_| self.style != Style::NoParent);
                    self.put(&request.keys[range], parent.map(|at| request.keys[at]), part);
                }
                None => {
                    self.pool.pins.end(
                        &mut self.pool.store,
                        &Asker::Client(CLIENT),
                        &request.number.to_string(),
                    );
                    continue;
                }
            }
            running.push_back(request);
        }
    }

    pub(crate) fn put(&mut self, keys: &[Key], parent: Option<Key>, part: u16) {
        let keep = self.style == Style::ZeroCopy;
        let (first_hold, holds) = self.reserve(keys, parent, part);
        if holds.iter().any(Option::is_some) {
            let (keys, parts) = (keys[..holds.len()].to_vec(), 1 + u16::from(self.style == Style::Ranks));
            let (anchors, tenant) = Default::default();
            self.pool.commit(&Commit {
                client: CLIENT,
                keys,
                holds,
                parent,
                anchors,
                part,
                parts,
                keep,
                tenant,
            });
        }
        self.release(first_hold);
    }

    /// As a tier would for a lookup that waits.
    pub(crate) fn fetch(&mut self, key: Key, parent: Option<Key>) {
        let (first_hold, _) = self.reserve(&[key], parent, 0);
        let origin =
            Origin { scope: Arc::new(ScopeName::new("model", None, "")), birth: Timestamp(1), stamp: None };
        put::admit(&mut self.pool.store, (CLIENT, &[first_hold]), (key, Place::After(parent)), &origin)
            .unwrap();
        self.release(first_hold);
    }

    fn reserve(&mut self, keys: &[Key], parent: Option<Key>, part: u16) -> (HoldId, Vec<Option<HoldId>>) {
        let first_hold = HoldId(self.pool.next_hold);
        self.pool.next_hold += keys.len() as u64;
        let sizes = keys.iter().map(|key| PAGE * (self.pages)(key)).collect();
        let (keys, parent) =
            if self.style == Style::ZeroCopy { (vec![], None) } else { (keys.to_vec(), parent) };
        let request = Reserve {
            keys,
            parent,
            part,
            optional: self.optional,
            ..Reserve::new(CLIENT, first_hold, sizes)
        };
        let places = self.pool.places(&request);
        (first_hold, (first_hold.0..).zip(places).map(|(id, place)| place.map(|_| HoldId(id))).collect())
    }

    fn release(&mut self, first: HoldId) {
        let holds: Vec<HoldId> = (first.0..self.pool.next_hold).map(HoldId).collect();
        self.pool.store.release(CLIENT, &holds);
    }

    fn steps(&self, hits: usize, length: usize) -> VecDeque<Step> {
        let pieces = |from: usize, to: usize, size: usize| {
            (from..to).step_by(size).map(move |start| Step::Put(0, start..to.min(start + size)))
        };
        let (get, rest) = (std::iter::once(Step::Get(0)), |part| Step::Put(part, hits..length));
        match self.style {
            Style::PutAll | Style::NoLookup => [Step::Put(0, 0..length)].into(),
            Style::PutRest | Style::ZeroCopy => get.chain([rest(0)]).collect(),
            Style::Ranks => [Step::Lookup, Step::Lookup, Step::Get(1), Step::Get(0), rest(0), rest(1)].into(),
            Style::Pieces => get.chain(pieces(hits, length, 4)).collect(),
            Style::NoParent => get.chain(pieces(hits, length, 1)).collect(),
            Style::Generates => {
                let prompt = self.prompt(length);
                get.chain(pieces(hits, prompt, length)).chain(pieces(prompt, length, 1)).collect()
            }
        }
    }

    fn prompt(&self, length: usize) -> usize {
        if self.style == Style::Generates { length.saturating_sub(2).max(1) } else { length }
    }

    fn lookup(&mut self, request: &Running) -> usize {
        let query = Query::of_chain(request.keys[..self.prompt(request.keys.len())].to_vec());
        let id = request.number.to_string();
        self.pool.matched(query, (self.style == Style::Ranks).then_some((CLIENT, &id))).unwrap().count
            as usize
    }

    fn get(&mut self, keys: &[Key], part: u16) -> usize {
        get::acquire(&mut self.pool.store, &Acquire { part, ..acquire(keys, None) }).unwrap().parts.len()
    }
}
