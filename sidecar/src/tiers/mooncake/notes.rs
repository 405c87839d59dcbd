//! Notes in Mooncake, which cannot replace an object in one step, and loses it with the segments that hold it.
//! So a kept note has a spare under a second name. Both are pinned on every segment, and are replaced in turn.

use std::time::Duration;

use async_trait::async_trait;
use serde_json::json;

use super::supervisor::Supervisor;
use crate::core::Fault;
use crate::tiers::notes::{NOTE_BYTES, Notes, is_intact};

const PATIENCE: Duration = Duration::from_secs(60);
/// A reader can meet each copy just as it is being replaced, so it looks again before it reports none.
const LOOKS: usize = 2;

#[async_trait]
impl Notes for Supervisor {
    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Fault> {
        let (helper, _) = self.ready().await?;
        let mut is_out_of_reach = false;
        for _ in 0..LOOKS {
            let mut unread_replicas = 0;
            for is_spare in [false, true] {
                let call =
                    json!({"call": "get_note", "name": name, "is_spare": is_spare, "most_bytes": NOTE_BYTES});
                let reply = helper.call(call, &[], PATIENCE).await?;
                if is_intact(&reply.data) {
                    return Ok(Some(reply.data));
                }
                unread_replicas += reply.values.iter().sum::<i64>();
            }
            // Mooncake tries only one replica, and lists those of a dead holder for some seconds. A note that
            // has no other is lost, but one that has will be back.
            is_out_of_reach |= unread_replicas > 1;
        }
        if is_out_of_reach {
            return Err(Fault::Throttled("Mooncake lists a note that cannot be read yet".into()));
        }
        Ok(None)
    }

    async fn set(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        let call = json!({"call": "set_note", "name": name});
        self.ready().await?.0.call(call, &bytes, PATIENCE).await.map(drop)
    }

    async fn keep(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        let call = json!({"call": "keep_note", "name": name});
        self.ready().await?.0.call(call, &bytes, PATIENCE).await.map(drop)
    }
}
