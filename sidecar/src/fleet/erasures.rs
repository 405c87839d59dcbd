//! A shared tier's note of erasures, and the purge of its objects. The core decides when either is due.

use futures_util::StreamExt;
use futures_util::future::try_join;
use kvsidecar_protocol::messages::Selection;
use kvsidecar_protocol::{Key, Timestamp};

use crate::core::{Erasure, Fault, Purge, Purged, Reach, Selector};
use crate::tiers::{Monitored, Note, Notes, decode_header, keep_note, read_note, time};

const NOTE: Note = Note { format: 2, name: "erasures" };
/// It has pairs of a selection and a time.
const NOTE_OF_FORMAT_1: Note = Note { format: 1, name: "erasures" };
const HEADERS_AT_ONCE: usize = 32;

/// Each erasure once, in the order of their ids.
pub(crate) async fn read(notes: &dyn Notes) -> Result<Vec<Erasure>, Fault> {
    let (erasures, cutoffs) = try_join(read_note(notes, NOTE), read_note(notes, NOTE_OF_FORMAT_1)).await?;
    let mut erasures: Vec<Erasure> = erasures.unwrap_or_default();
    let cutoffs: Vec<(Selection, Timestamp)> = cutoffs.unwrap_or_default();
    erasures.extend(
        cutoffs.iter().map(|(selection, time)| Erasure::new(Selector::of(selection), *time, Reach::Timed, 0)),
    );
    erasures.retain(|erasure| erasure.reach != Reach::Local);
    erasures.sort_unstable_by_key(|erasure| erasure.id);
    erasures.dedup_by_key(|erasure| erasure.id);
    Ok(erasures)
}

pub(crate) async fn write(notes: &dyn Notes, erasures: &[Erasure]) -> Result<(), Fault> {
    keep_note(notes, NOTE, &erasures).await
}

/// Reads the header of every object. It goes on through outages, and a listing that fails starts again.
pub(crate) async fn purge(tier: &Monitored, purge: &Purge) -> Result<Purged, Fault> {
    let mut purged = Purged::default();
    while let Some(mut listing) = tier.tier.list() {
        loop {
            match tier.run(async { listing.next().await.transpose() }).await {
                Ok(Some(keys)) => delete_covered(tier, &keys, purge, &mut purged).await?,
                Ok(None) => return Ok(purged),
                Err(fault @ Fault::Refused(_)) => return Err(fault),
                Err(_) => break tier.pause().await,
            }
        }
    }
    Ok(purged)
}

async fn delete_covered(
    tier: &Monitored,
    mut keys: &[Key],
    purge: &Purge,
    purged: &mut Purged,
) -> Result<(), Fault> {
    let mut covered = Vec::new();
    while !keys.is_empty() {
        let asked = &keys[..keys.len().min(HEADERS_AT_ONCE)];
        let headers = tier.retry(|| tier.tier.find(asked)).await?;
        for (key, bytes) in asked.iter().zip(&headers) {
            // A damaged object may be anyone's.
            let origin = decode_header(bytes, key).map(|header| header.origin);
            if origin.as_ref().is_none_or(|origin| purge.covers(origin, time())) {
                purged.add(purge, origin.as_ref());
                covered.push(*key);
            }
        }
        // The key after the last header has gone, or its node is lost, which the removal then reports.
        covered.extend(asked.get(headers.len()));
        keys = &keys[asked.len().min(headers.len() + 1)..];
    }
    if !covered.is_empty() {
        tier.retry(|| tier.tier.remove(&covered)).await?;
    }
    Ok(())
}
