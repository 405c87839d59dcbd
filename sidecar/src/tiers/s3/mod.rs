//! S3, or a server that speaks it. Each object is one of the bucket's, and nothing here evicts: that is for a
//! lifecycle rule on the bucket.

mod fault;
mod presence;
mod settings;

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use kvsidecar_protocol::Key;
use object_store::aws::AmazonS3;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutPayload};
use tokio::time::{Duration, timeout};
use tracing::warn;

use self::presence::Presence;
use self::settings::Settings;
use super::format::HEADER_BYTES;
use super::notes::{NOTE_BYTES, Notes};
use super::object::{OBJECT_PREFIX, Object, object_name, parse_key};
use super::tier::{Arrival, Listing, Plan, Tier};
use crate::config::TierUrl;
use crate::core::Fault;
use crate::core::Traits;
use crate::pool::Access;

/// It need not exist: its absence is an answer too.
const PROBE: &str = "kvsidecar/probe";
/// As many as one request lists.
const LISTED_KEYS: usize = 1000;
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn plan(url: &TierUrl) -> Result<Box<dyn Plan>> {
    let settings = Settings::parse(url)?;
    // What would stop `open` must fail `doctor` too.
    settings.clients()?;
    Ok(Box::new(settings))
}

#[async_trait]
impl Plan for Settings {
    fn open(&self, _: &Arc<Access>) -> Result<Box<dyn Tier>> {
        Ok(Box::new(Bucket::new(self)?))
    }

    async fn visit(&self) -> Result<Option<Box<dyn Notes>>> {
        Ok(Some(Box::new(Bucket::new(self)?)))
    }

    async fn diagnose(&self) -> Result<Vec<String>> {
        let bucket = Bucket::new(self)?;
        let silence = || format!("no answer within {PATIENCE:?}");
        timeout(PATIENCE, bucket.probe()).await.ok().with_context(silence)??;
        if self.is_read_only {
            return Ok(Vec::new());
        }
        let path = bucket.path(PROBE);
        let write = async {
            bucket.probes.put(&path, "probe".into()).await?;
            bucket.probes.delete(&path).await
        };
        let refusal = timeout(PATIENCE, write).await.ok().with_context(silence)?.err();
        Ok(Vec::from_iter(
            refusal.map(|error| format!("it can be read but not changed: {}", fault::of(&error))),
        ))
    }
}

struct Bucket {
    prefix: Path,
    transfers: AmazonS3,
    probes: AmazonS3,
    presence: Presence,
}

impl Bucket {
    fn new(settings: &Settings) -> Result<Self> {
        let (transfers, probes) = settings.clients()?;
        Ok(Self { prefix: settings.prefix.clone(), transfers, probes, presence: Presence::default() })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    async fn header(&self, key: Key) -> Result<Option<Vec<u8>>, Fault> {
        start(&self.transfers, &self.path(&object_name(&key)), HEADER_BYTES).await
    }

    async fn fill(&self, object: &mut Object) -> Result<Arrival, Fault> {
        let path = self.path(&object_name(&object.key));
        let response = match retried(|| self.transfers.get(&path)).await {
            Err(error) if is_absent(&error) => return Ok(Arrival::Absent),
            response => response.map_err(|error| fault::of(&error))?,
        };
        let length = response.meta.size;
        let Some(mut filling) = object.filling(length) else { return Ok(Arrival::Damaged) };
        let (mut body, mut piece) = (response.into_stream(), Bytes::new());
        while let Some(room) = filling.room() {
            if piece.is_empty() {
                let next = body.try_next().await.map_err(|error| fault::of(&error))?;
                piece = next.ok_or_else(|| Fault::Unreachable("its answer was cut short".into()))?;
            }
            let count = room.len().min(piece.len());
            piece.copy_to_slice(&mut room[..count]);
            filling.advance(count);
        }
        Ok(Arrival::Filled(length))
    }

    /// Those of the keys that have no object.
    async fn lacking(&self, keys: Vec<Key>) -> Result<Vec<Key>, Fault> {
        let has = self.contains(&keys).await?;
        keys.iter().zip(&has).for_each(|(&key, &has)| self.presence.note(key, has));
        Ok(keys.into_iter().zip(has).filter(|&(_, has)| !has).map(|(key, _)| key).collect())
    }

    async fn put(&self, object: Object) -> Result<(), Fault> {
        let (path, object) = (self.path(&object_name(&object.key)), Arc::new(object));
        let slices =
            (0..object.slices().count()).map(|index| Bytes::from_owner(Slice(object.clone(), index)));
        let payload: PutPayload = slices.collect();
        let outcome = retried(|| self.transfers.put(&path, payload.clone())).await;
        outcome.map(|_| self.presence.note(object.key, true)).map_err(|error| fault::of(&error))
    }
}

/// Lends one of an object's slices to the HTTP client, which may hold it after the call has been dropped.
struct Slice(Arc<Object>, usize);

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        self.0.slices().nth(self.1).expect("it was counted")
    }
}

/// SeaweedFS fails sound requests for a moment when others are cancelled, as stalled ones are.
async fn retried<T, F>(request: impl Fn() -> F) -> object_store::Result<T>
where
    F: Future<Output = object_store::Result<T>>,
{
    let outcome = request().await;
    let answer = outcome.as_ref().err().and_then(fault::answer);
    if answer.is_some_and(|answer| matches!(answer.code.as_str(), "InvalidRequest" | "InternalError")) {
        return request().await;
    }
    outcome
}

/// Up to this many leading bytes of an object.
async fn start(store: &AmazonS3, path: &Path, bytes: usize) -> Result<Option<Vec<u8>>, Fault> {
    let options = GetOptions::new().with_range(Some(0..bytes as u64));
    match retried(|| async { store.get_opts(path, options.clone()).await?.bytes().await }).await {
        Ok(bytes) => Ok(Some(bytes.into())),
        Err(error) if is_absent(&error) => Ok(None),
        // An empty object has no range at all.
        Err(error) if fault::answer(&error).is_some_and(|answer| answer.status == 416) => {
            Ok(Some(Vec::new()))
        }
        Err(error) => Err(fault::of(&error)),
    }
}

fn is_absent(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. })
        && fault::answer(error).is_none_or(|answer| answer.code != "NoSuchBucket")
}

#[async_trait]
impl Tier for Bucket {
    async fn probe(&self) -> Result<(), Fault> {
        start(&self.probes, &self.path(PROBE), HEADER_BYTES).await.map(drop)
    }

    async fn find(&self, keys: &[Key]) -> Result<Vec<Vec<u8>>, Fault> {
        let headers = try_join_all(keys.iter().map(|&key| self.header(key))).await?;
        Ok(headers.into_iter().map_while(|header| header).collect())
    }

    async fn read(&self, mut objects: Vec<Object>) -> Result<Vec<(Object, Arrival)>, Fault> {
        let arrivals = try_join_all(objects.iter_mut().map(|object| self.fill(object))).await?;
        for (object, &arrival) in objects.iter().zip(&arrivals) {
            self.presence.note(object.key, arrival != Arrival::Absent);
        }
        Ok(objects.into_iter().zip(arrivals).collect())
    }

    async fn write(&self, objects: Vec<Object>) -> Result<(), Fault> {
        try_join_all(objects.into_iter().map(|object| self.put(object))).await.map(drop)
    }

    async fn remove(&self, keys: &[Key]) -> Result<(), Fault> {
        keys.iter().for_each(|&key| self.presence.note(key, false));
        let paths: Vec<_> = keys.iter().map(|key| Ok(self.path(&object_name(key)))).collect();
        let mut removals = self.transfers.delete_stream(stream::iter(paths).boxed());
        while let Some(removal) = removals.next().await {
            if let Some(error) = removal.err().filter(|error| !is_absent(error)) {
                return Err(fault::of(&error));
            }
        }
        Ok(())
    }

    /// Nothing renews an object's age, so this only finds those that have expired.
    async fn touch(&self, keys: &[Key]) -> Result<Vec<Key>, Fault> {
        let Some((&head, others)) = keys.split_last() else { return Ok(Vec::new()) };
        let lacking_head = self.lacking(vec![head]).await?;
        let is_doubtful = |key: &Key| !lacking_head.is_empty() || !self.presence.is_known(key);
        let lacking = self.lacking(others.iter().copied().filter(is_doubtful).collect()).await?;
        Ok([lacking, lacking_head].concat())
    }

    fn list(&self) -> Option<Listing<'_>> {
        let objects = self.transfers.list(Some(&self.path(OBJECT_PREFIX)));
        let keys = objects.try_filter_map(async |object| {
            Ok(object.location.filename().and_then(|name| parse_key(name.as_bytes())))
        });
        Some(keys.try_chunks(LISTED_KEYS).map_err(|error| fault::of(&error.1)).boxed())
    }

    fn set_max_age(&mut self, _: Duration) {
        warn!(
            "objects past --max-age are not served from S3, but only a lifecycle rule on the bucket deletes them"
        );
    }

    fn notes(&self) -> Option<&dyn Notes> {
        Some(self)
    }

    fn traits(&self) -> Traits {
        Traits { most_parallel: 256, asked_keys: 1, is_streamed: true, ..Traits::local(1, 0, 32) }
    }
}

#[async_trait]
impl Notes for Bucket {
    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Fault> {
        start(&self.transfers, &self.path(name), NOTE_BYTES).await
    }

    async fn set(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        self.transfers.put(&self.path(name), bytes.into()).await.map(drop).map_err(|error| fault::of(&error))
    }
}
