//! Turns the census into what a chunk of each class and age is worth.
//!
//! A class's rate of reuse at an age is its family's rate there, times a factor for each of its traits. So a
//! class that has seldom been seen borrows from all that resemble it, and a factor with little evidence is 1.

use std::ops::Range;

use hashbrown::HashMap;

use super::ages::{self, BANDS};
use super::census::Census;
use super::class::{Class, FAMILIES, TRAIT_VALUES, TRAITS};

/// Until it has seen this many reuses, it has no opinion.
const LEAST_REUSES: f32 = 16.0;
/// The weight, in reuses, of the belief that a trait changes nothing, and that it does the same at every age.
const NO_EFFECT: f32 = 4.0;
const SAME_AT_EVERY_AGE: f32 = 8.0;
/// The weight of the evidence in one band for the next.
const NEIGHBOUR: f32 = 0.5;

type Curve = [f32; BANDS];
type Factors = [[Curve; TRAIT_VALUES]; TRAITS];

pub(crate) struct Forecast {
    rates: [Curve; FAMILIES],
    /// For each family. Empty while there is no opinion.
    factors: Vec<Factors>,
    /// For each class that has been asked about since the last fit.
    worths: HashMap<u64, Curve>,
}

impl Forecast {
    pub(crate) fn new() -> Self {
        Self { rates: [[0.0; BANDS]; FAMILIES], factors: Vec::new(), worths: HashMap::new() }
    }

    pub(crate) fn has_opinion(&self) -> bool {
        !self.factors.is_empty()
    }

    /// Refines each factor once, given the others. The census changes slowly, so they keep up.
    pub(crate) fn fit(&mut self, census: &Census) {
        let mut totals = [[[0.0; BANDS]; 2]; FAMILIES];
        for (class, row) in census.rows() {
            let [reuses, waited] = &mut totals[class.family as usize];
            for (band, tally) in row.iter().enumerate() {
                reuses[band] += tally.reuses;
                waited[band] += tally.waited;
            }
        }
        if totals.iter().flat_map(|[reuses, _]| reuses).sum::<f32>() < LEAST_REUSES {
            *self = Self::new();
            return;
        }
        self.rates = totals.map(|[reuses, waited]| family_rates(&reuses, &waited));
        self.factors.resize(FAMILIES, [[[1.0; BANDS]; TRAIT_VALUES]; TRAITS]);
        (0..TRAITS).for_each(|which| self.fit_trait(census, which));
        self.worths.clear();
    }

    /// Expected hits for each request that the chunk is held. There must be an opinion.
    pub(crate) fn worth(&mut self, class: Class, age: u32) -> f32 {
        if !self.worths.contains_key(&class.to_word()) {
            self.worths.insert(class.to_word(), worths(&self.rates_of(class, None)));
        }
        let worths = &self.worths[&class.to_word()];
        let band = ages::band(age);
        let along = ((age - ages::start(band)) as f32 / ages::width(band)).min(1.0);
        worths[band] * (1.0 - along) + worths.get(band + 1).unwrap_or(&0.0) * along
    }

    /// That a chunk is used again between two ages. There must be an opinion.
    pub(crate) fn chance(&self, class: Class, ages: Range<u32>) -> f32 {
        let rates = self.rates_of(class, None);
        let bands = ages::band(ages.start)..=ages::band(ages.end);
        let expected: f32 = bands.map(|band| rates[band] * ages::width(band)).sum();
        -(-expected).exp_m1()
    }

    fn rates_of(&self, class: Class, without: Option<usize>) -> Curve {
        let family = class.family as usize;
        let mut rates = self.rates[family];
        for (which, value) in class.traits.map(usize::from).into_iter().enumerate() {
            if Some(which) != without {
                rates.iter_mut().zip(&self.factors[family][which][value]).for_each(|(rate, by)| *rate *= by);
            }
        }
        rates
    }

    fn fit_trait(&mut self, census: &Census, which: usize) {
        let mut totals = [[None::<[Curve; 2]>; TRAIT_VALUES]; FAMILIES];
        for (class, row) in census.rows() {
            let total = &mut totals[class.family as usize][usize::from(class.traits[which])];
            let [seen, expected] = total.get_or_insert([[0.0; BANDS]; 2]);
            for (band, rate) in self.rates_of(class, Some(which)).into_iter().enumerate() {
                seen[band] += row[band].reuses;
                expected[band] += row[band].waited * rate;
            }
        }
        for (factors, totals) in self.factors.iter_mut().zip(&totals) {
            for (factor, total) in factors[which].iter_mut().zip(totals) {
                let Some([seen, expected]) = total else { continue };
                let overall =
                    (seen.iter().sum::<f32>() + NO_EFFECT) / (expected.iter().sum::<f32>() + NO_EFFECT);
                let (seen, expected) = (spread(seen), spread(expected));
                *factor = std::array::from_fn(|band| {
                    (seen[band] + SAME_AT_EVERY_AGE) / (expected[band] + SAME_AT_EVERY_AGE / overall)
                });
            }
        }
    }
}

/// Where evidence is thin, the rate is taken to fall in proportion to age, which is what LRU assumes.
fn family_rates(reuses: &Curve, waited: &Curve) -> Curve {
    let mut younger = 0.1;
    let rates: Curve = std::array::from_fn(|band| {
        let assumed = younger * ages::start(band).max(1) as f32 / ages::start(band + 1) as f32;
        // The assumption counts as one reuse, but never as more than a few dozen cohorts' wait.
        let weight = (1.0 / assumed).min(32.0 * ages::width(band));
        younger = ((reuses[band] + weight * assumed) / (waited[band] + weight)).clamp(1e-15, 1e3);
        younger
    });
    std::array::from_fn(|band| match rates.get(band.wrapping_sub(1)..band + 2) {
        Some([before, own, after]) if band > 1 => (before + 3.0 * own + after) / 5.0,
        _ => rates[band],
    })
}

/// Adds to each band its neighbours, with less weight the further they are.
fn spread(curve: &Curve) -> Curve {
    let (mut spread, mut from_younger, mut from_older) = (*curve, 0.0, 0.0);
    for (young, old) in (0..BANDS).zip((0..BANDS).rev()) {
        spread[young] += from_younger;
        spread[old] += from_older;
        from_younger = (from_younger + curve[young]) * NEIGHBOUR;
        from_older = (from_older + curve[old]) * NEIGHBOUR;
    }
    spread
}

/// For each age, the best ratio of hits to time held over all ages at which the chunk could be given up.
fn worths(rates: &Curve) -> Curve {
    // Stretches of ages, each worth holding to its end once it is begun: chance of a hit, and time held.
    let mut later: Vec<(f32, f32)> = Vec::with_capacity(BANDS);
    let mut worths = [0.0; BANDS];
    for band in (0..BANDS).rev() {
        let rate = rates[band].max(1e-20);
        let mut hit = -(-rate * ages::width(band)).exp_m1();
        let mut held = hit / rate;
        while let Some((next_hit, next_held)) = later.pop_if(|next| next.0 * held > hit * next.1) {
            (hit, held) = (hit + (1.0 - hit) * next_hit, held + (1.0 - hit) * next_held);
        }
        later.push((hit, held));
        worths[band] = hit / held;
    }
    worths
}
