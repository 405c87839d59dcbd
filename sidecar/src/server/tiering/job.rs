//! The task that brings a chain's missing chunks into the pool. Each comes from the first tier that has it
//! intact. The task goes on after those who asked have stopped waiting, for the sake of the next lookup.

use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, stream};
use kvsidecar_protocol::{HoldId, Key};
use tokio::sync::oneshot;

use super::Shortfall;
use super::events::{Event, Events, JobId, RoomRequest, Wanted};
use crate::tiers::{Arrival, Header, Monitored, Object};

/// The most keys in one call of `find`.
const FIND_KEYS: usize = 512;

pub struct Job {
    pub id: JobId,
    pub wanted: Vec<Wanted>,
    pub tiers: Arc<[Arc<Monitored>]>,
    pub events: Events,
}

/// The leading chunks of a batch that arrived, and why no more did.
type Delivery = (Vec<(Object, Header, Vec<HoldId>)>, Option<Shortfall>);

impl Job {
    pub async fn run(self) {
        // Kept to the end, so that a chain's tail never evicts its head.
        let mut arrived: Vec<Object> = Vec::new();
        let stopped_at = self.fetch(&mut arrived).await;
        self.events.send(Event::Fetched { job: self.id, stopped_at });
    }

    async fn fetch(&self, arrived: &mut Vec<Object>) -> Option<(Key, Shortfall)> {
        // What each tier has said of the next chunk.
        let mut answers: Vec<Option<Shortfall>> = vec![None; self.tiers.len()];
        while let Some(&(key, _)) = self.wanted.get(arrived.len()) {
            let tier = answers.iter().position(Option::is_none);
            let Some(tier) = tier.filter(|_| !answers.contains(&Some(Shortfall::NoRoom))) else {
                return Some((key, answers.into_iter().flatten().max()?));
            };
            let before = arrived.len();
            let answer = self.fetch_from(tier, arrived).await;
            if arrived.len() > before {
                answers.fill(None);
            }
            answers[tier] = answer;
        }
        None
    }

    async fn fetch_from(&self, tier: usize, arrived: &mut Vec<Object>) -> Option<Shortfall> {
        let (source, wanted) = (&self.tiers[tier], &self.wanted[arrived.len()..]);
        let keys: Vec<Key> = wanted.iter().take(FIND_KEYS).map(|&(key, _)| key).collect();
        let Ok(found) = source.run(source.tier.find(&keys)).await else {
            return Some(Shortfall::Unreachable);
        };
        let headers: Vec<Header> =
            found.iter().zip(&keys).map_while(|(bytes, key)| Header::decode(bytes, key)).collect();
        let end = match keys.get(headers.len()) {
            Some(key) if headers.len() < found.len() => Some(discard(source, key).await),
            Some(_) => Some(Shortfall::Absent),
            None => None,
        };

        let batching = source.tier.batching();
        let mut batches: Vec<(Option<Key>, Vec<Header>)> = Vec::new();
        let mut bytes = 0;
        for (header, &(_, place)) in headers.into_iter().zip(wanted) {
            bytes += header.payload_bytes();
            match batches.last_mut() {
                Some((_, batch)) if batch.len() < batching.chunks && bytes <= batching.bytes => {
                    batch.push(header)
                }
                _ => {
                    bytes = header.payload_bytes();
                    batches.push((place.parent(), vec![header]));
                }
            }
        }
        let deliveries = stream::iter(batches).map(|(parent, headers)| self.start(source, parent, headers));
        let mut deliveries = deliveries.buffered(batching.parallel);
        while let Some((delivered, shortfall)) = deliveries.next().await {
            let mut chunks = Vec::new();
            for (object, header, holds) in delivered {
                chunks.push((self.wanted[arrived.len()], header, holds));
                arrived.push(object);
            }
            self.events.send(Event::Arrived { job: self.id, tier, chunks });
            if shortfall.is_some() {
                return shortfall;
            }
        }
        end
    }

    /// Room is asked for here, so that it is given in the chain's order. The rest is a task of its own, so that
    /// batches are read and checked in parallel.
    fn start(
        &self,
        source: &Arc<Monitored>,
        parent: Option<Key>,
        headers: Vec<Header>,
    ) -> impl Future<Output = Delivery> + use<> {
        let (source, (reply, room)) = (source.clone(), oneshot::channel());
        let request = RoomRequest { parent, headers: headers.clone(), since: Instant::now(), reply };
        self.events.send(Event::Reserve(request));
        let task = tokio::spawn(async move {
            let (rooms, shortfall) = room.await.unwrap_or((Vec::new(), Some(Shortfall::NoRoom)));
            let objects = rooms
                .into_iter()
                .zip(&headers)
                .map(|((pages, holds), header)| (Object::empty(header.key, pages), holds));
            let (delivered, failure) = read(&source, objects.unzip(), &headers).await;
            (delivered, failure.or(shortfall))
        });
        async { task.await.unwrap_or((Vec::new(), Some(Shortfall::Unreachable))) }
    }
}

async fn read(
    source: &Monitored,
    (objects, holds): (Vec<Object>, Vec<Vec<HoldId>>),
    found: &[Header],
) -> Delivery {
    let (mut delivered, asked) = (Vec::new(), objects.len());
    if asked == 0 {
        return (delivered, None);
    }
    let objects = source.run(source.tier.read(objects)).await.ok().filter(|objects| objects.len() == asked);
    let Some(objects) = objects else { return (delivered, Some(Shortfall::Unreachable)) };
    for (((object, arrival), holds), found) in objects.into_iter().zip(holds).zip(found) {
        if arrival == Arrival::Absent {
            return (delivered, Some(Shortfall::Absent));
        }
        // Another writer may have replaced the object since it was found, so its own header counts.
        let header = (arrival == Arrival::Filled).then(|| object.verify()).flatten();
        let Some(header) = header.filter(|header| header.lengths == found.lengths) else {
            return (delivered, Some(discard(source, &object.key).await));
        };
        source.count(|counts| {
            counts.read_chunks += 1;
            counts.read_bytes += header.payload_bytes();
        });
        delivered.push((object, header, holds));
    }
    (delivered, None)
}

async fn discard(source: &Monitored, key: &Key) -> Shortfall {
    source.count(|counts| counts.corrupt_chunks += 1);
    tracing::warn!(tier = ?source.name, ?key, "removing a corrupt chunk");
    let _ = source.run(source.tier.remove(&[*key])).await;
    Shortfall::Corrupt
}
