//! Keeps score against LRU, which decides how far the forecast is trusted.
//!
//! Where LRU is already right, acting on the noise in a forecast only loses hits. So another chunk goes in
//! place of LRU's choice only if it is worth less by a margin, which shrinks as a lead becomes beyond doubt.

/// The margin with no lead, what each standard deviation of lead takes off it, and its limit.
const MARGIN: f32 = 0.4;
const PER_DEVIATION: f32 = 0.2;
const WIDEST: f32 = 0.9;
/// The score's half-life, in the times that LRU takes to turn the pool over.
const HALF_LIFE: f32 = 32.0;

#[derive(Clone, Copy, Default)]
pub(crate) struct Lead {
    hits: f32,
    variance: f32,
}

impl Lead {
    /// One request hit `ahead` chunks more than under LRU, which keeps a chunk for `turnover` requests.
    pub(crate) fn score(&mut self, ahead: f32, turnover: u32) {
        let kept = (-1.0 / (HALF_LIFE * turnover.max(32) as f32)).exp2();
        self.hits = self.hits * kept + ahead;
        self.variance = self.variance * kept * kept + ahead * ahead;
    }

    /// As a share of the worth of LRU's choice.
    pub(crate) fn margin(self) -> f32 {
        (MARGIN - PER_DEVIATION * self.hits / (self.variance + 1.0).sqrt()).clamp(0.0, WIDEST)
    }

    pub(crate) fn to_word(self) -> u64 {
        pack([self.hits, self.variance])
    }

    pub(crate) fn from_word(word: u64) -> Self {
        let [hits, variance] = unpack(word);
        if hits.abs() < 1e9 && (0.0..1e15).contains(&variance) {
            Self { hits, variance }
        } else {
            Self::default()
        }
    }
}

/// Two numbers in one word of the control segment.
pub(crate) fn pack(pair: [f32; 2]) -> u64 {
    u64::from(pair[0].to_bits()) | u64::from(pair[1].to_bits()) << 32
}

pub(crate) fn unpack(word: u64) -> [f32; 2] {
    [word as u32, (word >> 32) as u32].map(f32::from_bits)
}
