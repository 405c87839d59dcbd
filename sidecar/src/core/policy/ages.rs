//! Ages, in requests, sorted into bands: two for each doubling.

/// A recorded row has a word for each, after that of its class.
pub(crate) const BANDS: usize = kvsidecar_protocol::control::POLICY_ROW_WORDS - 1;

pub(crate) fn band(age: u32) -> usize {
    let Some(doublings @ 1..) = age.checked_ilog2() else { return age as usize };
    (BANDS - 1).min((2 * doublings + (age >> (doublings - 1) & 1)) as usize)
}

/// The least age in a band.
pub(crate) fn start(band: usize) -> u32 {
    if band < 2 { band as u32 } else { (2 + (band as u32 & 1)) << (band / 2 - 1) }
}

pub(crate) fn width(band: usize) -> f32 {
    (start(band + 1) - start(band)) as f32
}
