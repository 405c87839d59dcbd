//! A shared tier's note of erasures, and the purge of its objects. The core decides when either is due.

use futures_util::StreamExt;
use futures_util::future::try_join;
use kvsidecar_protocol::messages::Selection;
use kvsidecar_protocol::{Key, Timestamp};

use crate::core::{Erasure, Fault, Purge, Purged, Reach, Selector};
use crate::tiers::{Note, Opened, Purging};

const NOTE: Note = Note { format: 2, name: "erasures" };
/// It has pairs of a selection and a time.
const NOTE_OF_FORMAT_1: Note = Note { format: 1, name: "erasures" };
const HEADERS_AT_ONCE: usize = 32;

/// Each erasure once, in the order of their ids.
pub(crate) async fn read(tier: &Opened) -> Result<Vec<Erasure>, Fault> {
    let (copies, cutoffs) = try_join(tier.notebook().read_kept(NOTE), read_cutoffs(tier)).await?;
    let copies: Vec<Vec<Erasure>> = copies.into_iter().map(Option::unwrap_or_default).collect();
    let mut erasures = copies.concat();
    erasures.extend(
        cutoffs.iter().map(|(selection, time)| Erasure::new(Selector::of(selection), *time, Reach::Timed, 0)),
    );
    erasures.retain(|erasure| erasure.reach != Reach::Local);
    erasures.sort_unstable_by_key(|erasure| erasure.id);
    erasures.dedup_by_key(|erasure| erasure.id);
    // This hands the erasures on to a new key, and back to the sidecars that do not have it yet.
    if copies.len() > 1 && copies.iter().any(|copy| copy.len() < erasures.len()) && !tier.traits.is_read_only
    {
        // The next reading tries again.
        let _ = write(tier, &erasures).await;
    }
    Ok(erasures)
}

pub(crate) async fn write(tier: &Opened, erasures: &[Erasure]) -> Result<(), Fault> {
    tier.notebook().keep(NOTE, &erasures).await
}

/// No release that wrote this note could encrypt it.
async fn read_cutoffs(tier: &Opened) -> Result<Vec<(Selection, Timestamp)>, Fault> {
    if !tier.keys.is_empty() {
        return Ok(Vec::new());
    }
    Ok(tier.notebook().read(NOTE_OF_FORMAT_1).await?.unwrap_or_default())
}

/// Reads the header of every object. It goes on through outages, and a listing that fails starts again.
pub(crate) async fn purge(opened: &Opened, purge: &Purge) -> Result<Purged, Fault> {
    let (tier, mut purging) = (&opened.monitored, Purging::new(purge, &opened.keys));
    while let Some(mut listing) = tier.tier.list() {
        loop {
            match tier.run(async { listing.next().await.transpose() }).await {
                Ok(Some(keys)) => delete_covered(opened, &keys, &mut purging).await?,
                Ok(None) => return tier.run(async { purging.finish() }).await,
                Err(fault @ Fault::Refused(_)) => return Err(fault),
                Err(_) => break tier.pause().await,
            }
        }
    }
    purging.finish()
}

async fn delete_covered(opened: &Opened, mut keys: &[Key], purging: &mut Purging<'_>) -> Result<(), Fault> {
    let (tier, mut covered) = (&opened.monitored, Vec::new());
    while !keys.is_empty() {
        let asked = &keys[..keys.len().min(HEADERS_AT_ONCE)];
        let headers = tier.retry(|| tier.tier.find(asked)).await?;
        covered.extend(
            asked.iter().zip(&headers).filter(|(key, bytes)| purging.covers(key, bytes)).map(|(key, _)| key),
        );
        // The key after the last header has gone, or its node is lost, which the removal then reports.
        covered.extend(asked.get(headers.len()));
        keys = &keys[asked.len().min(headers.len() + 1)..];
    }
    if !covered.is_empty() {
        tier.retry(|| tier.tier.remove(&covered)).await?;
    }
    Ok(())
}
