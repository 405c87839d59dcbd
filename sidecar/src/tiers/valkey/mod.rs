//! Valkey or Redis, a single server or a cluster. Each object is one key, which the server evicts as it likes.

mod call;
mod diagnosis;
mod layout;
mod listing;
mod node;
mod resp;
mod router;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use kvsidecar_protocol::Key;
use tokio::task::AbortHandle;

use self::call::{Call, Command};
use self::resp::Reply;
use self::router::Router;
use self::settings::Settings;
use super::notes::Notes;
use super::object::{Object, object_name, time};
use super::tier::{Arrival, Listing, Plan, Tier};
use crate::config::TierUrl;
use crate::core::Fault;
use crate::core::Traits;
use crate::pool::Access;

const FULL: &str = "it is full: set its maxmemory-policy to allkeys-lru, or give ?ttl= if it evicts only keys that \
                    expire, as ElastiCache Serverless does";

pub(crate) fn plan(url: &TierUrl) -> Result<Box<dyn Plan>> {
    Ok(Box::new(Settings::parse(url)?))
}

#[async_trait]
impl Plan for Settings {
    fn open(&self, _: &Arc<Access>) -> Result<Box<dyn Tier>> {
        Ok(Box::new(Valkey::new(self)))
    }

    async fn visit(&self) -> Result<Option<Box<dyn Notes>>> {
        let valkey = Valkey::new(self);
        valkey.probe().await?;
        Ok(Some(Box::new(valkey)))
    }

    async fn diagnose(&self) -> Result<Vec<String>> {
        diagnosis::diagnose(self.clone()).await
    }
}

struct Valkey {
    router: Arc<Router>,
    watcher: AbortHandle,
    ttl: Option<Duration>,
    max_age: Option<Duration>,
}

impl Drop for Valkey {
    fn drop(&mut self) {
        self.watcher.abort();
    }
}

impl Valkey {
    fn new(settings: &Settings) -> Self {
        let router = Arc::new(Router::new(settings.clone()));
        let watcher = tokio::spawn(router.clone().watch()).abort_handle();
        Self { router, watcher, ttl: settings.ttl, max_age: None }
    }

    /// How long a value of this age is to live.
    fn lifetime(&self, age: Duration) -> Option<Duration> {
        let left = self.max_age.map(|max_age| max_age.saturating_sub(age));
        left.into_iter().chain(self.ttl).min()
    }

    /// Each call's reply, or else why its part of a cluster gave none.
    async fn run(&self, mut calls: Vec<Call<'_>>) -> Result<Vec<Result<Reply, String>>, Fault> {
        self.router.run(calls.iter_mut().collect()).await?;
        let is_list = |call: &&mut Call| matches!(call.error(), Some(("WRONGTYPE", _)));
        let mut lists: Vec<&mut Call> = calls.iter_mut().filter(is_list).collect();
        lists.iter_mut().for_each(|call| call.is_split = true);
        self.router.run(lists).await?;
        let is_cluster = self.router.layout().is_cluster();
        let judge = |call: Call| {
            let Some((code, text)) = call.error() else {
                return Ok(call.outcome.map_err(|fault| fault.to_string()));
            };
            let said = format!("{code:.40} {text:.200}");
            match code {
                "WRONGTYPE" => Ok(Ok(Reply::Value(Arrival::Damaged))),
                "OOM" => Err(Fault::Refused(FULL.into())),
                "READONLY" => Err(Fault::Refused("it is a read-only replica: name its primary".into())),
                "CLUSTERDOWN" if !text.contains("slot not served") => Err(Fault::Unreachable(said)),
                "CLUSTERDOWN" | "TRYAGAIN" | "MOVED" | "ASK" => Ok(Err(said)),
                "LOADING" | "BUSY" | "MASTERDOWN" | "NOAUTH" if is_cluster => Ok(Err(said)),
                "LOADING" | "BUSY" | "MASTERDOWN" | "NOAUTH" => Err(Fault::Unreachable(said)),
                _ => Err(Fault::Refused(said)),
            }
        };
        calls.into_iter().map(judge).collect()
    }

    /// For calls that must all succeed.
    async fn change(&self, calls: Vec<Call<'_>>) -> Result<(), Fault> {
        self.run(calls).await?.into_iter().try_for_each(|reply| reply.map(drop).map_err(Fault::Refused))
    }
}

#[async_trait]
impl Tier for Valkey {
    async fn probe(&self) -> Result<(), Fault> {
        self.router.discover().await
    }

    async fn find(&self, keys: &[Key]) -> Result<Vec<Vec<u8>>, Fault> {
        let replies = self.run(keys.iter().map(|&key| Call::new(key, Command::Header)).collect()).await?;
        let header = |reply| match reply {
            // GETRANGE gives an empty string for a key that is not there.
            Ok(Reply::Bytes(bytes)) if !bytes.is_empty() => Some(bytes),
            Ok(Reply::Value(Arrival::Damaged)) => Some(Vec::new()),
            _ => None,
        };
        Ok(replies.into_iter().map_while(header).collect())
    }

    async fn contains(&self, keys: &[Key]) -> Result<Vec<bool>, Fault> {
        let replies = self.run(keys.iter().map(|&key| Call::new(key, Command::Contains)).collect()).await?;
        Ok(replies.into_iter().map(|reply| reply == Ok(Reply::Number(1))).collect())
    }

    async fn read(&self, mut objects: Vec<Object>) -> Result<Vec<(Object, Arrival)>, Fault> {
        let calls = objects.iter_mut().map(|object| Call::new(object.key, Command::Get(object))).collect();
        let arrivals = self.run(calls).await?.into_iter().map(|reply| match reply {
            Ok(Reply::Value(arrival)) => arrival,
            _ => Arrival::Absent,
        });
        Ok(objects.into_iter().zip(arrivals).collect())
    }

    async fn write(&self, objects: Vec<Object>) -> Result<(), Fault> {
        let mut calls = Vec::new();
        for object in &objects {
            let age = Duration::from_nanos(time().0.saturating_sub(object.birth().0));
            calls.push(Call::new(object.key, Command::Set(object.slices().collect(), self.lifetime(age))));
        }
        self.change(calls).await
    }

    async fn remove(&self, keys: &[Key]) -> Result<(), Fault> {
        self.change(keys.iter().map(|&key| Call::new(key, Command::Remove)).collect()).await
    }

    async fn touch(&self, keys: &[Key]) -> Result<Vec<Key>, Fault> {
        // A new lease could take an object past the age limit.
        let lease = self.ttl.filter(|_| self.max_age.is_none());
        // One command does it if they are all there, and all on one server.
        if lease.is_none() && !self.router.layout().is_cluster() {
            let names: Vec<String> = keys.iter().map(object_name).collect();
            let replies = self.run(vec![Call::new(keys[0], Command::TouchAll(&names))]).await;
            if replies.is_ok_and(|replies| replies == [Ok(Reply::Number(keys.len() as i64))]) {
                return Ok(Vec::new());
            }
        }
        let touch = |&key| Call::new(key, Command::Touch(lease));
        let replies = self.run(keys.iter().map(touch).collect()).await?;
        let lacking = keys.iter().zip(replies).filter(|(_, reply)| *reply == Ok(Reply::Number(0)));
        Ok(lacking.map(|(&key, _)| key).collect())
    }

    fn list(&self) -> Option<Listing<'_>> {
        // No call need have met a shard that the cluster has gained.
        let nodes = stream::once(self.router.discover()).map_ok(|()| self.router.layout().nodes());
        Some(nodes.map_ok(listing::of).try_flatten().boxed())
    }

    fn set_max_age(&mut self, max_age: Duration) {
        self.max_age = Some(max_age);
    }

    fn drop_idle_connections(&self) {
        self.router.layout().nodes().iter().for_each(|node| drop(node.take_old()));
    }

    fn notes(&self) -> Option<&dyn Notes> {
        Some(self)
    }

    fn traits(&self) -> Traits {
        let local = Traits::local(32, 2 << 20, 4);
        Traits { most_parallel: node::CONNECTIONS, asked_keys: 1024, is_streamed: true, ..local }
    }
}

#[async_trait]
impl Notes for Valkey {
    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Fault> {
        let reply = self.run(vec![Call::named(name.into(), Command::GetNote)]).await?.remove(0);
        match reply.map_err(Fault::Refused)? {
            Reply::Bytes(bytes) if !bytes.is_empty() => Ok(Some(bytes)),
            _ => Ok(None),
        }
    }

    async fn set(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        let set = Command::Set(vec![&bytes], self.lifetime(Duration::ZERO));
        self.change(vec![Call::named(name.into(), set)]).await
    }

    async fn keep(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        self.change(vec![Call::named(name.into(), Command::Set(vec![&bytes], None))]).await
    }
}
