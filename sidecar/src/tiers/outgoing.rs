//! Turns chunks into objects, and writes them to a tier.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use kvsidecar_protocol::Key;
use tracing::info;

use super::compression::Compression;
use super::format::{self, HEADER_BYTES, Keyring};
use super::monitor::Monitored;
use super::object::{Body, Object, Progress};
use super::staging::Staging;
use super::tier::Arrival;
use crate::core::{Fault, Header};
use crate::pool::Pages;

/// A trial takes the best of this many reads, or of as many as begin within its time.
const TRIAL_READS: usize = 4;
const TRIAL_TIME: Duration = Duration::from_millis(200);

pub(super) struct Outgoing {
    keys: Keyring,
    compression: Compression,
    /// `None` if every object is written as it is.
    staging: Option<Arc<Staging>>,
}

impl Outgoing {
    pub(super) fn new(keys: Keyring, compresses: Option<bool>, staging: Option<Arc<Staging>>) -> Self {
        Self { keys, compression: Compression::new(compresses), staging }
    }

    pub(super) fn compresses(&self) -> bool {
        self.compression.is_on()
    }

    pub(super) fn close(&self) {
        self.staging.iter().for_each(|staging| staging.close_on_exec());
    }

    /// Returns the bytes that it has stored.
    pub(super) async fn write(&self, tier: &Monitored, chunks: Vec<(Header, Pages)>) -> Result<u64, Fault> {
        let Some((_, first)) = chunks.first() else { return Ok(0) };
        let sample = first.slices().next().unwrap_or_default();
        let total = chunks.iter().map(|(header, _)| header.payload_bytes()).sum();
        let trial = self.compression.trial(sample, total).await;

        // The chunks stay in the pool until the write has ended, in case it must be made again.
        let (objects, _held) = self.encode(chunks).await?;
        let written: Vec<(Key, u64)> = objects.iter().map(|object| (object.key, object.bytes())).collect();
        tier.run(tier.tier.write(objects)).await?;
        if let Some(trial) = trial {
            let speed = self.read_speed(tier, &written).await;
            let (before, compresses) = (self.compresses(), trial.end(speed));
            if compresses != before {
                let bytes_per_second = speed.unwrap_or_default() as u64;
                info!(tier = ?tier.name, compresses, bytes_per_second, "the tier's speed has decided on compression");
            }
        }
        Ok(written.iter().map(|(_, bytes)| bytes).sum())
    }

    /// Also returns the pages that no object has.
    async fn encode(&self, chunks: Vec<(Header, Pages)>) -> Result<(Vec<Object>, Vec<Pages>), Fault> {
        let (compresses, encrypts) = (self.compresses(), !self.keys.is_empty());
        let lengths: Vec<usize> = chunks.iter().map(|(header, _)| header.payload_bytes() as usize).collect();
        let is_too_large = lengths.iter().any(|&length| length as u64 > format::MOST_BYTES);
        if is_too_large && encrypts {
            let most = ByteSize(format::MOST_BYTES);
            return Err(Fault::Refused(format!("a chunk of more than {most} cannot be encrypted")));
        }
        if !encrypts && (!compresses || is_too_large) {
            return Ok((
                chunks.into_iter().map(|(header, pages)| plain(&header, pages)).collect(),
                Vec::new(),
            ));
        }
        let bodies = self.staging().take(&lengths).await;
        let (mut objects, mut held) = (Vec::new(), Vec::new());
        for ((header, pages), mut body) in chunks.into_iter().zip(bodies) {
            let slices: Vec<&[u8]> = pages.slices().collect();
            let (bytes, length) =
                format::encode(&header, &slices, body.bytes_mut(), &self.keys, compresses).await;
            if !encrypts && length == body.bytes().len() {
                objects.push(plain(&header, pages));
                continue;
            }
            body.truncate(length);
            objects.push(Object::new(header.key, bytes, Body::Staged(body)));
            held.push(pages);
        }
        Ok((objects, held))
    }

    /// In bytes a second, without the round trip, which compression does not shorten.
    async fn read_speed(&self, tier: &Monitored, written: &[(Key, u64)]) -> Option<f64> {
        let lengths: Vec<usize> = written.iter().map(|&(_, bytes)| bytes as usize - HEADER_BYTES).collect();
        let progress = Arc::new(Progress::new(drop));
        let bodies = written.iter().zip(self.staging().take(&lengths).await);
        let mut objects: Vec<Object> = bodies
            .map(|(&(key, _), body)| Object::empty(key, Body::Staged(body), progress.clone()))
            .collect();
        let (began, mut round_trip, mut read) = (Instant::now(), Duration::MAX, Duration::MAX);
        for _ in 0..TRIAL_READS {
            let start = Instant::now();
            tier.run(tier.tier.contains(&[written[0].0])).await.ok()?;
            round_trip = round_trip.min(start.elapsed());

            let start = Instant::now();
            let arrivals = tier.run(tier.tier.read(objects)).await.ok()?;
            read = read.min(start.elapsed());
            if !arrivals.iter().all(|(_, arrival)| matches!(arrival, Arrival::Filled(_))) {
                return None;
            }
            if began.elapsed() > TRIAL_TIME {
                break;
            }
            objects = arrivals.into_iter().map(|(object, _)| object).collect();
        }
        Some(lengths.iter().sum::<usize>() as f64 / read.saturating_sub(round_trip).as_secs_f64())
    }

    fn staging(&self) -> &Arc<Staging> {
        self.staging.as_ref().expect("a tier that may compress or encrypt has it")
    }
}

fn plain(header: &Header, pages: Pages) -> Object {
    let body = Body::Pages(pages);
    Object::new(header.key, format::encode_plain(header, &body.slices()), body)
}
