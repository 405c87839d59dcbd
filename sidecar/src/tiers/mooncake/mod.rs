//! Mooncake Store, through a Python helper that maps the pool and is handed offsets. A helper that is stuck is
//! killed, since nothing else stops Mooncake from writing to the pages that it was lent. So the memory that this
//! sidecar gives to the store is in a second helper.

mod helper;
mod notes;
mod settings;
mod supervisor;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use kvsidecar_protocol::Key;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::helper::Reply;
use self::settings::Settings;
use self::supervisor::{Role, Supervisor};
use super::format::HEADER_BYTES;
use super::notes::Notes;
use super::object::{Body, Object, object_names};
use super::tier::{Arrival, Plan, Tier};
use crate::config::TierUrl;
use crate::core::Fault;
use crate::core::Traits;
use crate::pool::Access;

const PROBE_PATIENCE: Duration = Duration::from_millis(1900);
/// Calls that the helper has at once, apart from probes.
const CALLS: usize = 8;
/// The helper has room for this many headers in a call.
const FIND_KEYS: usize = 512;

pub(crate) fn plan(url: &TierUrl) -> Result<Box<dyn Plan>> {
    Ok(Box::new(Arc::new(Settings::gather(url, &|name| std::env::var(name).ok())?)))
}

#[async_trait]
impl Plan for Arc<Settings> {
    fn open(&self, pool: &Arc<Access>) -> Result<Box<dyn Tier>> {
        Ok(Box::new(Mooncake {
            settings: self.clone(),
            pool: pool.clone(),
            courier: Supervisor::start(self.clone(), Role::Courier(pool.clone())),
            holder: (self.global_segment_size > 0).then(|| Supervisor::start(self.clone(), Role::Holder)),
            turns: Arc::new(Semaphore::new(CALLS)),
        }))
    }

    async fn visit(&self) -> Result<Option<Box<dyn Notes>>> {
        let visitor = Supervisor::start(self.clone(), Role::Visitor);
        let _ = tokio::time::timeout(self.transfer_timeout, visitor.has_started()).await;
        Ok(Some(Box::new(visitor)))
    }

    async fn diagnose(&self) -> Result<Vec<String>> {
        let visitor = Supervisor::start(self.clone(), Role::Visitor);
        let _ = tokio::time::timeout(self.transfer_timeout, visitor.has_started()).await;
        // A store to which the sidecar will give memory need have none yet.
        let call =
            json!({"call": if self.global_segment_size > 0 || self.is_read_only { "ping" } else { "probe" }});
        visitor.ready().await?.0.call(call, &[], self.transfer_timeout).await?;
        let advice = [
            (
                self.prefer_local_alloc && self.global_segment_size == 0,
                "mooncake_prefer_local_alloc does nothing without a global_segment_size",
            ),
            (
                self.global_segment_size > 0,
                "global_segment_size is memory beside the pool: raise the sidecar's memory limit by as much",
            ),
            (
                self.storage_root_dir.is_some(),
                "Mooncake 0.3.13 does not read storage_root_dir: give its master --root_fs_dir",
            ),
        ];
        Ok(advice.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()).collect())
    }
}

struct Mooncake {
    settings: Arc<Settings>,
    pool: Arc<Access>,
    courier: Supervisor,
    holder: Option<Supervisor>,
    turns: Arc<Semaphore>,
}

impl Mooncake {
    /// Runs in a task of its own, which keeps the objects until the helper has replied or ended.
    async fn call(
        &self,
        call: Value,
        headers: Vec<u8>,
        objects: Vec<Object>,
    ) -> Result<(Reply, Vec<Object>), Fault> {
        let turn = self.turns.clone().acquire_owned().await;
        let (helper, patience) = (self.courier.ready().await?.0, self.settings.transfer_timeout);
        detached(async move {
            let reply = helper.call(call, &headers, patience).await;
            drop(turn);
            Ok((reply?, objects))
        })
        .await
    }

    fn transfer(&self, call: &str, objects: &[Object]) -> Value {
        let mut call = json!({
            "call": call,
            "names": object_names(objects.iter().map(|object| &object.key)),
            "ready": self.pool.ready_bytes(),
        });
        let mut bodies = Vec::new();
        for object in objects {
            bodies.push(match &object.body {
                Body::Pages(pages) => {
                    let extents = pages.extents().iter().map(|extent| [extent.offset, extent.length]);
                    json!([false, extents.collect::<Vec<_>>()])
                }
                Body::Staged(staged) => {
                    call["staging"] = json!([staged.staging().descriptor(), staged.staging().size()]);
                    json!([true, [[staged.offset(), staged.bytes().len()]]])
                }
            });
        }
        call["bodies"] = bodies.into();
        call
    }
}

#[async_trait]
impl Tier for Mooncake {
    async fn probe(&self) -> Result<(), Fault> {
        if let Some(holder) = &self.holder {
            holder.ready().await?;
        }
        let (helper, _) = self.courier.ready().await?;
        let call = json!({"call": if self.settings.is_read_only { "ping" } else { "probe" }});
        detached(async move { helper.call(call, &[], PROBE_PATIENCE).await.map(drop) }).await
    }

    async fn find(&self, keys: &[Key]) -> Result<Vec<Vec<u8>>, Fault> {
        let mut headers = Vec::new();
        for keys in keys.chunks(FIND_KEYS) {
            let (reply, _) =
                self.call(json!({"call": "find", "names": object_names(keys)}), vec![], vec![]).await?;
            let mut data = &reply.data[..];
            let found = reply.values.iter().map_while(|&length| data.split_off(..length as usize));
            headers.extend(found.map(<[u8]>::to_vec));
            if reply.values.len() < keys.len() {
                break;
            }
        }
        Ok(headers)
    }

    async fn contains(&self, keys: &[Key]) -> Result<Vec<bool>, Fault> {
        let (reply, _) =
            self.call(json!({"call": "contains", "names": object_names(keys)}), vec![], vec![]).await?;
        Ok(reply.values.iter().map(|&code| code == 1).collect())
    }

    async fn read(&self, objects: Vec<Object>) -> Result<Vec<(Object, Arrival)>, Fault> {
        let (reply, objects) = self.call(self.transfer("read", &objects), vec![], objects).await?;
        let answers = reply.values.iter().zip(reply.data.chunks_exact(HEADER_BYTES));
        let arrivals = objects.into_iter().zip(answers).map(|(mut object, (code, header))| {
            object.header.copy_from_slice(header);
            let arrival = match u64::try_from(*code) {
                Ok(0) => Arrival::Absent,
                Ok(length) if object.room_for(length).is_some() => Arrival::Filled(length),
                _ => Arrival::Damaged,
            };
            (object, arrival)
        });
        Ok(arrivals.collect())
    }

    async fn write(&self, objects: Vec<Object>) -> Result<(), Fault> {
        let mut call = self.transfer("write", &objects);
        call["segment"] = match self.holder.as_ref().filter(|_| self.settings.prefer_local_alloc) {
            Some(holder) => holder.ready().await?.1.into(),
            None => "".into(),
        };
        let headers = objects.iter().map(|object| &object.header[..]).collect::<Vec<_>>().concat();
        self.call(call, headers, objects).await.map(drop)
    }

    async fn remove(&self, keys: &[Key]) -> Result<(), Fault> {
        self.call(json!({"call": "remove", "names": object_names(keys)}), vec![], vec![]).await.map(drop)
    }

    async fn close(&self) {
        self.courier.stop().await;
        if let Some(holder) = &self.holder {
            holder.stop().await;
        }
    }

    fn notes(&self) -> Option<&dyn Notes> {
        Some(&self.courier)
    }

    fn traits(&self) -> Traits {
        // Each call spins a thread, so two large ones beat many small ones.
        Traits { asked_keys: FIND_KEYS, ..Traits::local(64, 32 << 20, 2) }
    }
}

/// Goes on to its end even if the caller is dropped.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, Fault>> + Send + 'static,
) -> Result<T, Fault> {
    tokio::spawn(work).await.unwrap_or_else(|error| Err(Fault::Unreachable(error.to_string())))
}
