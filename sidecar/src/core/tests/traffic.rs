//! Seeded traffic of several kinds. A request is its chain of keys.

use fastrand::Rng;
use kvsidecar_protocol::Key;

pub(crate) type Trace = Vec<Vec<Key>>;

/// Conversations, whose requests each repeat the one before and add to it.
#[derive(Clone, Copy)]
pub(crate) struct Talk {
    /// The median number of other requests between two turns.
    pub gap: f64,
    /// The chance of another turn, in each of two equally common kinds of conversation.
    pub goes_on: [f64; 2],
    /// Whether a request ends with a chunk that is cut short, and so never comes again.
    pub ragged: bool,
}

pub(crate) const CHAT: Talk = Talk { gap: 150.0, goes_on: [0.2, 0.8], ragged: true };
pub(crate) const AGENTS: Talk = Talk { gap: 15.0, goes_on: [0.9, 0.9], ragged: false };

pub(crate) struct Traffic {
    rng: Rng,
    keys: u64,
}

impl Traffic {
    pub(crate) fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), keys: 0 }
    }

    pub(crate) fn talk(&mut self, requests: usize, talk: Talk) -> Trace {
        let prompts: Vec<_> = (1..=4).map(|length| self.fresh(length)).collect();
        let turns = talk.goes_on.iter().map(|chance| 0.5 / (1.0 - chance)).sum::<f64>();
        let (mut timed, mut start) = (Vec::new(), 0.0);
        while start < requests as f64 {
            start += self.exponential(turns);
            let (mut chain, mut time) = (prompts[self.rng.usize(..4)].clone(), start);
            let (goes_on, mut added) = (talk.goes_on[self.rng.usize(..2)], self.log_normal(6.0));
            loop {
                chain.extend(self.fresh(1 + added as usize));
                timed.push((time, [chain.clone(), self.fresh(talk.ragged.into())].concat()));
                if self.rng.f64() > goes_on {
                    break;
                }
                (time, added) = (time + self.log_normal(talk.gap), self.log_normal(1.0));
            }
        }
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().take(requests).map(|(_, chain)| chain).collect()
    }

    /// A question about one of many documents, whose popularity follows Zipf's law.
    pub(crate) fn retrieval(&mut self, requests: usize, documents: usize) -> Trace {
        let prompt = self.fresh(2);
        let documents: Vec<_> = (0..documents).map(|number| self.fresh(4 + number * 7 % 16)).collect();
        let ask = |_| {
            let rank = (documents.len() as f64).powf(self.rng.f64()) as usize - 1;
            [&prompt[..], &documents[rank], &self.fresh(2)].concat()
        };
        (0..requests).map(ask).collect()
    }

    /// The same documents in the same order, over and over.
    pub(crate) fn scan(&mut self, requests: usize, documents: usize) -> Trace {
        let documents: Vec<_> = (0..documents).map(|_| self.fresh(10)).collect();
        documents.into_iter().cycle().take(requests).collect()
    }

    /// The more recent a request, the likelier it is repeated, and nothing else matters: LRU cannot be beaten.
    pub(crate) fn recency(&mut self, requests: usize) -> Trace {
        let mut stack: Trace = Vec::new();
        let ask = |_| {
            let depth = self.exponential(60.0) as usize;
            let chain = match stack.len().checked_sub(1 + depth).filter(|_| self.rng.f64() < 0.7) {
                Some(at) => stack.remove(at),
                None => self.fresh(2 + depth % 13),
            };
            stack.push(chain.clone());
            chain
        };
        (0..requests).map(ask).collect()
    }

    fn fresh(&mut self, count: usize) -> Vec<Key> {
        self.keys += count as u64;
        (self.keys - count as u64..self.keys).map(|number| super::key(number, 0)).collect()
    }

    fn exponential(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.rng.f64()).ln()
    }

    fn log_normal(&mut self, median: f64) -> f64 {
        let normal = self.exponential(2.0).sqrt() * (std::f64::consts::TAU * self.rng.f64()).cos();
        median * (0.8 * normal).exp()
    }
}
