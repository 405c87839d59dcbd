//! The hits of a pool that knows the future, and evicts the chunk whose next use is furthest away.
//!
//! No policy gets more if all chunks have one size. With several sizes it is an estimate.

use std::collections::BTreeMap;

use super::trace::Trace;

/// A request and a place in it. A chain's tail sorts after its head, so it is evicted first.
type Use = (u32, u32);

/// `pages_each` has the size of each request's chunks.
pub(crate) fn hits(trace: &Trace, pages_each: &[u64], pages: u64) -> usize {
    let mut kept: BTreeMap<Use, u64> = BTreeMap::new();
    let mut used = 0;
    let mut hits = 0;
    for ((request, next_uses), &size) in (0..).zip(next_uses(trace)).zip(pages_each) {
        let mut is_leading = true;
        for (place, next_use) in (0..).zip(next_uses) {
            let old_size = kept.remove(&(request, place));
            is_leading &= old_size.is_some();
            hits += usize::from(is_leading);
            used -= old_size.unwrap_or(0);
            if let Some(next_use) = next_use {
                kept.insert(next_use, old_size.unwrap_or(size));
                used += old_size.unwrap_or(size);
            }
        }
        while used > pages
            && let Some((_, size)) = kept.pop_last()
        {
            used -= size;
        }
    }
    hits
}

/// For each chunk of each request.
fn next_uses(trace: &Trace) -> Vec<Vec<Option<Use>>> {
    let mut later = vec![None; trace.distinct_chunks() as usize];
    let mut uses = Vec::with_capacity(trace.requests.len());
    for (number, request) in trace.requests.iter().enumerate().rev() {
        let next_use = |(place, &chunk): (u32, &u32)| later[chunk as usize].replace((number as u32, place));
        uses.push((0..).zip(&request.chunks).map(next_use).collect());
    }
    uses.reverse();
    uses
}
