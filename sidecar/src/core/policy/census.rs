//! Counts, for each class and age, how long uses have waited and how many were followed by another.
//!
//! It counts keys whether or not the pool has them, so what it learns does not depend on what was evicted.
//! The keys that one request put in one class come back together, so they count as one: a cohort.

use std::collections::{BTreeMap, VecDeque};

use super::ages::{self, BANDS};
use super::class::{Class, Label};

/// A whole cohort, in the fixed point that keeps sums of shares exact.
const WHOLE: u64 = 1 << 20;

/// Evidence loses half its weight in this many requests, plus this many times the age that it is about:
/// what happens to the old takes longer to see.
const HALF_LIFE: f32 = 2000.0;
const HALF_LIFE_IN_AGES: f32 = 16.0;

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub reuses: f32,
    /// In requests, summed over cohorts.
    pub waited: f32,
    waiting: u64,
    counted_to: u32,
}

impl Tally {
    fn count_to(&mut self, now: u32) {
        self.waited += self.waiting as f32 / WHOLE as f32 * (now - self.counted_to) as f32;
        self.counted_to = now;
    }

    fn change(&mut self, now: u32, less: u64, more: u64) {
        self.count_to(now);
        self.waiting = self.waiting + more - less;
    }
}

pub(super) type Row = [Tally; BANDS];

/// About how many cohorts a row has seen, counted once for each age that they reached.
pub(super) fn evidence(row: &Row) -> f32 {
    row.iter().enumerate().map(|(band, tally)| tally.waited / ages::width(band)).sum()
}

#[derive(Clone, Copy)]
struct Cohort {
    request: u32,
    /// Without its label.
    class: Class,
    label: Label,
    keys: u32,
    waiting: u32,
}

impl Cohort {
    fn row(self) -> Class {
        self.class.labelled(self.label)
    }

    fn share(self) -> u64 {
        WHOLE * u64::from(self.waiting) / u64::from(self.keys.max(1))
    }
}

pub(super) struct Census {
    now: u32,
    rows: BTreeMap<Class, Box<Row>>,
    /// Oldest first.
    cohorts: VecDeque<Cohort>,
    /// For each band, how many cohorts have reached it.
    reached: [usize; BANDS],
    /// How many cohorts LRU would have evicted, and how many keys wait in the rest.
    past_lru: usize,
    within_lru: u64,
}

impl Census {
    pub(super) fn new(now: u32) -> Self {
        Self {
            now,
            rows: BTreeMap::new(),
            cohorts: VecDeque::new(),
            reached: [0; BANDS],
            past_lru: 0,
            within_lru: 0,
        }
    }

    pub(super) fn now(&self) -> u32 {
        self.now
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = (Class, &Row)> {
        self.rows.iter().map(|(&class, row)| (class, &**row))
    }

    pub(super) fn row(&mut self, class: Class) -> &mut Row {
        self.rows.entry(class).or_insert_with(|| Box::new([Tally::default(); BANDS]))
    }

    /// Begins the next request, and keeps at most `most` cohorts from before it.
    pub(super) fn advance(&mut self, most: usize) {
        self.now += 1;
        let now = self.now;
        for band in 1..BANDS {
            while let Some(&cohort) = self.cohorts.get(self.reached[band])
                && now - cohort.request >= ages::start(band)
            {
                self.reached[band] += 1;
                if cohort.waiting > 0 {
                    let (share, row) = (cohort.share(), self.row(cohort.row()));
                    row[band - 1].change(now, share, 0);
                    row[band].change(now, 0, share);
                }
            }
        }
        // The limit falls with the number of chunks, which a clear can take to nothing at once.
        for _ in 0..self.cohorts.len().saturating_sub(most).min(256) {
            self.change(0, |cohort| cohort.waiting = 0);
            self.cohorts.pop_front();
            self.reached.iter_mut().for_each(|count| *count = count.saturating_sub(1));
            self.past_lru = self.past_lru.saturating_sub(1);
        }
    }

    /// Makes sure that the present request has a cohort of this class.
    pub(super) fn open(&mut self, class: Class) {
        if self.find(self.now, class).is_none() {
            if self.cohorts.len() == self.cohorts.capacity() {
                self.cohorts.reserve_exact(16 + self.cohorts.len() / 4);
            }
            self.cohorts.push_back(Cohort {
                request: self.now,
                class,
                label: Label::NONE,
                keys: 0,
                waiting: 0,
            });
        }
    }

    pub(super) fn join(&mut self, request: u32, class: Class, keys: u32) {
        let Some(at) = self.find(request, class) else { return };
        self.change(at, |cohort| {
            cohort.keys = cohort.keys.saturating_add(keys);
            cohort.waiting = cohort.waiting.saturating_add(keys);
        });
    }

    pub(super) fn reuse(&mut self, request: u32, class: Class, keys: u32) {
        let Some(at) = self.find(request, class) else { return };
        let before = self.cohorts[at].share();
        self.change(at, |cohort| cohort.waiting = cohort.waiting.saturating_sub(keys));
        let cohort = self.cohorts[at];
        let band = ages::band(self.now - request);
        self.row(cohort.row())[band].reuses += (before - cohort.share()) as f32 / WHOLE as f32;
    }

    /// Moves what still waits of a request to the classes with this label. Returns whether anything does.
    pub(super) fn label(&mut self, request: u32, label: Label) -> bool {
        let mut waits = false;
        for at in self.of_request(request) {
            waits |= self.cohorts[at].waiting > 0;
            self.change(at, |cohort| (cohort.label, cohort.keys) = (label, cohort.waiting));
        }
        waits
    }

    /// The oldest request whose keys LRU would still have in a pool of `chunks`, once it would have evicted any.
    pub(super) fn lru_horizon(&mut self, chunks: u64) -> Option<u32> {
        for _ in 0..4096 {
            let oldest = u64::from(self.cohorts.get(self.past_lru)?.waiting);
            if self.within_lru <= chunks + oldest / 2 {
                break;
            }
            self.within_lru -= oldest;
            self.past_lru += 1;
        }
        Some(self.cohorts.get(self.past_lru).filter(|_| self.past_lru > 0)?.request)
    }

    /// Brings the tallies up to date, and lets them fade for `requests`.
    pub(super) fn fade(&mut self, requests: u32) {
        let half_life = |band| HALF_LIFE + HALF_LIFE_IN_AGES * ages::start(band) as f32;
        let kept: [f32; BANDS] = std::array::from_fn(|band| (-(requests as f32) / half_life(band)).exp2());
        // Arithmetic on subnormal numbers is slow.
        let fade = |value: f32, kept: f32| if value < 1e-6 { 0.0 } else { value * kept };
        for row in self.rows.values_mut() {
            for (tally, kept) in row.iter_mut().zip(kept) {
                tally.count_to(self.now);
                (tally.reuses, tally.waited) = (fade(tally.reuses, kept), fade(tally.waited, kept));
            }
        }
    }

    fn of_request(&self, request: u32) -> std::ops::Range<usize> {
        let first = if request == self.now {
            self.reached[1]
        } else {
            self.cohorts.partition_point(|cohort| cohort.request < request)
        };
        first..first + self.cohorts.range(first..).take_while(|cohort| cohort.request == request).count()
    }

    fn find(&self, request: u32, class: Class) -> Option<usize> {
        self.of_request(request).find(|&at| self.cohorts[at].class == class)
    }

    fn change(&mut self, at: usize, change: impl FnOnce(&mut Cohort)) {
        let before = self.cohorts[at];
        change(&mut self.cohorts[at]);
        let after = self.cohorts[at];
        let now = self.now;
        let band = ages::band(now - before.request);
        if before.waiting > 0 {
            self.row(before.row())[band].change(now, before.share(), 0);
        }
        if after.waiting > 0 {
            self.row(after.row())[band].change(now, 0, after.share());
        }
        if at >= self.past_lru {
            self.within_lru = self.within_lru + u64::from(after.waiting) - u64::from(before.waiting);
        }
    }
}
