//! Erasures that hold for every sidecar of a shared tier. Their cutoffs are in one note, which each sidecar reads
//! before it reads or writes any object, at its start and after an outage, and then every two seconds.
//!
//! A sidecar writes back any cutoff that the note lacks. That mends a note that the store has lost, or that two
//! sidecars wrote at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use kvsidecar_protocol::codec::check_selection;
use kvsidecar_protocol::messages::{Fate, Selection, TierStatistics};
use kvsidecar_protocol::{Key, Timestamp};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::cutoffs::Cutoff;
use crate::tiers::{Fault, Header, Monitored, keep_note, read_note};

const NOTE: &str = "erasures";
const POLL: Duration = Duration::from_secs(2);
/// By then the other sidecars have read the note, and have stopped writing what it covers.
const SPREAD: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(250);
/// Past this many, the oldest cutoffs become one for everything.
const CUTOFFS: usize = 512;
const HEADERS_AT_ONCE: usize = 32;

/// All that a shared tier says has been erased.
pub struct Announced {
    pub cutoffs: Vec<Cutoff>,
    /// Whether this sidecar had not read the note before.
    pub is_first_reading: bool,
}

pub struct ErasureLog {
    tier: Arc<Monitored>,
    is_read_only: bool,
    /// The oldest first.
    known: Mutex<Vec<Cutoff>>,
    has_been_read: watch::Sender<bool>,
    pending: AtomicU64,
    failed: AtomicU64,
}

impl ErasureLog {
    /// `None` for a tier with no notes. `report` is given all cutoffs whenever they have changed.
    pub fn start(
        tier: Arc<Monitored>,
        is_read_only: bool,
        report: impl Fn(Announced) + Send + Sync + 'static,
    ) -> Option<Arc<Self>> {
        tier.tier.notes()?;
        let log = Arc::new(Self {
            tier,
            is_read_only,
            known: Mutex::default(),
            has_been_read: watch::Sender::new(false),
            pending: AtomicU64::new(0),
            failed: AtomicU64::new(0),
        });
        tokio::spawn(log.clone().follow(report));
        Some(log)
    }

    /// Returns once the cutoffs have been reported, or the tier has refused to give them.
    pub async fn until_read(&self) {
        let _ = self.has_been_read.subscribe().wait_for(|&is_read| is_read).await;
    }

    pub fn covers(&self, header: &Header) -> bool {
        self.known.lock().unwrap().iter().any(|cutoff| cutoff.covers(&header.namespace, header.birth))
    }

    /// What `announce` does to the tier's objects.
    pub fn fate(&self) -> Fate {
        if self.tier.tier.list().is_some() { Fate::Deleted } else { Fate::Hidden }
    }

    /// Tells the other sidecars, and then deletes the objects. It goes on through outages of the tier.
    pub fn announce(self: &Arc<Self>, cutoff: Cutoff) {
        if self.is_read_only {
            return;
        }
        self.learn(vec![cutoff.clone()]);
        self.pending.fetch_add(1, Ordering::SeqCst);
        let this = self.clone();
        tokio::spawn(async move {
            match this.carry_out(&cutoff).await {
                Ok(deleted) => {
                    info!(tier = ?this.tier.name, deleted, "an erasure holds for all who share a tier")
                }
                Err(fault) => {
                    warn!(tier = ?this.tier.name, reason = ?fault.to_string(), "an erasure has failed in a tier");
                    this.failed.fetch_add(1, Ordering::SeqCst);
                }
            }
            this.pending.fetch_sub(1, Ordering::SeqCst);
        });
    }

    pub fn add_counts(&self, counts: &mut TierStatistics) {
        counts.pending_erasures += self.pending.load(Ordering::SeqCst);
        counts.failed_erasures += self.failed.load(Ordering::SeqCst);
    }

    async fn follow(self: Arc<Self>, report: impl Fn(Announced)) {
        let mut reported = Vec::new();
        let mut is_first_reading = true;
        loop {
            let outcome = timeout(PATIENCE, self.tier.run(self.reconcile())).await;
            let known = self.known.lock().unwrap().clone();
            if known != reported {
                report(Announced { cutoffs: known.clone(), is_first_reading });
                reported = known;
            }
            match outcome {
                Ok(Ok(()) | Err(Fault::Refused(_))) => {
                    is_first_reading = false;
                    self.has_been_read.send_replace(true);
                    sleep(POLL).await;
                }
                Ok(Err(Fault::Down | Fault::Unreachable(_))) => {
                    self.has_been_read.send_replace(false);
                    self.tier.until_up().await;
                }
                Ok(Err(Fault::Throttled(_))) | Err(_) => sleep(RETRY).await,
            }
        }
    }

    async fn reconcile(&self) -> Result<(), Fault> {
        let notes = self.tier.tier.notes().expect("only a tier with notes has a log");
        let stored: Vec<Cutoff> = read_note(notes, NOTE).await?.unwrap_or_default();
        let known = self.learn(stored.clone());
        if self.is_read_only || known == stored { Ok(()) } else { keep_note(notes, NOTE, &known).await }
    }

    fn learn(&self, cutoffs: Vec<Cutoff>) -> Vec<Cutoff> {
        let mut known = self.known.lock().unwrap();
        if cutoffs != *known {
            *known = merge(known.iter().cloned().chain(cutoffs).collect());
        }
        known.clone()
    }

    /// Returns how many objects it has deleted.
    async fn carry_out(&self, cutoff: &Cutoff) -> Result<usize, Fault> {
        self.tier.retry(|| self.reconcile()).await?;
        sleep(SPREAD).await;
        // Another sidecar may have written the note at the same moment.
        self.tier.retry(|| self.reconcile()).await?;
        let mut deleted = 0;
        while let Some(mut listing) = self.tier.tier.list() {
            loop {
                match self.tier.run(async { listing.next().await.transpose() }).await {
                    Ok(Some(keys)) => deleted += self.delete_covered(&keys, cutoff).await?,
                    Ok(None) => return Ok(deleted),
                    Err(fault @ Fault::Refused(_)) => return Err(fault),
                    Err(_) => break sleep(RETRY).await,
                }
            }
        }
        Ok(deleted)
    }

    /// A damaged object may be anyone's.
    async fn delete_covered(&self, mut keys: &[Key], cutoff: &Cutoff) -> Result<usize, Fault> {
        let tier = &self.tier.tier;
        let mut covered = Vec::new();
        while !keys.is_empty() {
            let asked = &keys[..keys.len().min(HEADERS_AT_ONCE)];
            let headers = self.tier.retry(|| tier.find(asked)).await?;
            for (key, bytes) in asked.iter().zip(&headers) {
                if Header::decode(bytes, key)
                    .is_none_or(|header| cutoff.covers(&header.namespace, header.birth))
                {
                    covered.push(*key);
                }
            }
            // The key after the last header has gone, or its node is lost, which the removal then reports.
            covered.extend(asked.get(headers.len()));
            keys = &keys[asked.len().min(headers.len() + 1)..];
        }
        if !covered.is_empty() {
            self.tier.retry(|| tier.remove(&covered)).await?;
        }
        Ok(covered.len())
    }
}

/// The fewest cutoffs that cover as much, the oldest first. Each sidecar gets the same list from the same ones.
fn merge(mut cutoffs: Vec<Cutoff>) -> Vec<Cutoff> {
    cutoffs.retain(|cutoff| check_selection(&cutoff.selection).is_ok() && cutoff.time > Timestamp(0));
    cutoffs.sort_by(|one, other| other.time.cmp(&one.time).then(one.selection.cmp(&other.selection)));
    let mut merged: Vec<Cutoff> = Vec::new();
    for cutoff in cutoffs {
        if !merged.iter().any(|newer| newer.includes(&cutoff)) {
            let is_last = merged.len() + 1 == CUTOFFS;
            merged.push(if is_last { Cutoff { selection: Selection::All, ..cutoff } } else { cutoff });
        }
    }
    merged.reverse();
    merged
}

#[cfg(test)]
mod tests {
    use kvsidecar_protocol::Namespace;

    use super::*;

    #[test]
    fn merging_is_bounded_and_forgets_no_erasure() {
        let of_tenant = |number: u64| Cutoff {
            selection: Selection::Tenant((number % 700).to_string()),
            time: Timestamp(number),
        };
        let merged = merge((1..2000).map(of_tenant).collect());
        assert_eq!(merged.len(), CUTOFFS);
        assert!((1..2000).all(|number| merged.iter().any(|cutoff| cutoff.includes(&of_tenant(number)))));
        assert!(!merged.iter().any(|cutoff| cutoff.covers(&Namespace::new("", "other"), Timestamp(1500))));
        assert_eq!(merge([merged.clone(), vec![of_tenant(5)], merged.clone()].concat()), merged);
    }
}
