//! A directory of files, one for each chunk, under a size cap. One sidecar uses a directory at a time; another
//! waits for it, with the tier down.
//!
//! Nothing is synced. A file appears under its name only when it is complete, and what a power cut tears fails
//! its checksum.

mod catalogue;
mod directory;
mod notes;
mod transfer;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use kvsidecar_protocol::Key;
use tokio::sync::Mutex;

use self::directory::Directory;
use super::format::Keyring;
use super::notes::Notes;
use super::object::Object;
use super::tier::{Arrival, Plan, Tier};
use crate::config::{TierUrl, values};
use crate::core::Fault;
use crate::core::Traits;
use crate::core::{Purge, Purged};
use crate::pool::Access;

/// Reading a header is one wait for the disk, so several threads share a long chain's.
const FIND_THREADS: usize = 8;

struct Settings {
    path: PathBuf,
    /// `None` if it is only read.
    size: Option<u64>,
}

pub(crate) fn plan(url: &TierUrl) -> Result<Box<dyn Plan>> {
    ensure!(url.host().is_none(), "write a directory with three slashes, as in file:///var/cache/kvsidecar");
    let mut options = url.options();
    let size = options.take("size", values::size)?;
    options.finish()?;
    let size = size.filter(|&size| size > 0 && !url.is_read_only());
    ensure!(size.is_some() || url.is_read_only(), "it needs a size cap, as in ?size=100GiB");
    Ok(Box::new(Settings { path: url.path().into(), size }))
}

#[async_trait]
impl Plan for Settings {
    fn open(&self, _: &Arc<Access>) -> Result<Box<dyn Tier>> {
        Ok(Box::new(Disk {
            directory: Arc::new(Directory::new(&self.path, self.size)),
            path: self.path.clone(),
            purging: Arc::default(),
        }))
    }

    async fn diagnose(&self) -> Result<Vec<String>> {
        directory::diagnose(&self.path, self.size)
    }
}

struct Disk {
    directory: Arc<Directory>,
    path: PathBuf,
    /// Purges take turns, so that they cannot use up the threads, and none counts on a deletion that may yet fail.
    purging: Arc<Mutex<()>>,
}

impl Disk {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Directory) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Fault> {
        let directory = self.directory.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&directory)).await;
        outcome.map_err(io::Error::other).flatten().map_err(|error| Fault::Refused(error.to_string()))
    }
}

#[async_trait]
impl Tier for Disk {
    async fn probe(&self) -> Result<(), Fault> {
        self.blocking(Directory::probe).await
    }

    async fn find(&self, keys: &[Key]) -> Result<Vec<Vec<u8>>, Fault> {
        let keys = &keys[..self.directory.leading_run(keys)];
        let shares = keys.chunks(keys.len().div_ceil(FIND_THREADS).max(2)).map(<[Key]>::to_vec).map(|keys| {
            self.blocking(move |directory| {
                keys.iter().map(|key| directory.header(key)).collect::<io::Result<Vec<_>>>()
            })
        });
        Ok(try_join_all(shares).await?.into_iter().flatten().map_while(|header| header).collect())
    }

    async fn contains(&self, keys: &[Key]) -> Result<Vec<bool>, Fault> {
        Ok(self.directory.contains(keys))
    }

    async fn read(&self, objects: Vec<Object>) -> Result<Vec<(Object, Arrival)>, Fault> {
        let keys: Vec<Key> = objects.iter().map(|object| object.key).collect();
        // It also marks them as used. A miss then waits for no thread and no disk.
        if self.directory.leading_run(&keys) == 0 && !self.directory.contains(&keys).contains(&true) {
            return Ok(objects.into_iter().map(|object| (object, Arrival::Absent)).collect());
        }
        self.blocking(move |directory| {
            let read = |mut object| directory.read(&mut object).map(|arrival| (object, arrival));
            objects.into_iter().map(read).collect()
        })
        .await
    }

    async fn write(&self, objects: Vec<Object>) -> Result<(), Fault> {
        self.blocking(move |directory| objects.into_iter().try_for_each(|object| directory.write(&object)))
            .await
    }

    async fn remove(&self, keys: &[Key]) -> Result<(), Fault> {
        let keys = keys.to_vec();
        self.blocking(move |directory| keys.iter().try_for_each(|key| directory.remove(key))).await
    }

    async fn touch(&self, keys: &[Key]) -> Result<Vec<Key>, Fault> {
        let keys = keys.to_vec();
        self.blocking(move |directory| Ok(keys.into_iter().filter(|key| !directory.touch(key)).collect()))
            .await
    }

    async fn purge(&self, purge: Arc<Purge>, keys: Keyring, started: Instant) -> Result<Purged, Fault> {
        let turn = self.purging.clone().lock_owned().await;
        self.blocking(move |directory| {
            let _turn = turn;
            directory.purge(&purge, &keys, started)
        })
        .await
    }

    fn notes(&self) -> Option<&dyn Notes> {
        Some(self)
    }

    fn traits(&self) -> Traits {
        Traits { asked_keys: 4096, is_shared: false, ..Traits::local(8, 4 << 20, 8) }
    }
}

#[async_trait]
impl Notes for Disk {
    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Fault> {
        let (path, name) = (self.path.clone(), name.to_owned());
        self.blocking(move |_| notes::read(&path, &name)).await
    }

    async fn set(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        let (path, name) = (self.path.clone(), name.to_owned());
        self.blocking(move |_| notes::write(&path, &name, &bytes)).await
    }
}
