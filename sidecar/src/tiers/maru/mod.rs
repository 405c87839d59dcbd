//! Maru, a pool of CXL memory that several hosts map. Its server only says where each key's bytes are. A sidecar
//! reads from anyone's region, and writes to a share of its own, whose oldest chunks it deletes.

mod client;
mod devices;
mod region;
mod ring;
mod settings;
mod share;
mod wire;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use kvsidecar_protocol::Key;
use tokio::sync::Mutex;

use self::client::Client;
use self::settings::Settings;
use self::share::Share;
use self::wire::{Listed, Place, Request};
use super::format::{self, HEADER_BYTES};
use super::object::{Object, object_names};
use super::tier::{Arrival, Plan, Tier};
use crate::config::TierUrl;
use crate::core::Fault;
use crate::pool::Access;

pub(crate) fn plan(url: &TierUrl) -> Result<Box<dyn Plan>> {
    Ok(Box::new(Settings::of(url)?))
}

#[async_trait]
impl Plan for Settings {
    fn open(&self, pool: &Arc<Access>) -> Result<Box<dyn Tier>> {
        let client = Arc::new(Client::new(self.clone()));
        Ok(Box::new(Maru { client, owner: identity(pool)?, size: self.size, share: Arc::default() }))
    }

    async fn diagnose(&self) -> Result<Vec<String>> {
        let check = |client: &Client| {
            client.manager()?;
            let mut handles = client.call::<Listed>(Request::List { exclude_instance_id: None })?.allocations;
            handles
                .extend(client.look_up(&share::anchors())?.into_iter().flatten().map(|place| place.handle));
            let Some(handle) = handles.first() else {
                return Ok(vec!["Maru has no region yet, so access to its pool was not checked".to_owned()]);
            };
            client.region(handle).map(|_| Vec::new())
        };
        Ok(blocking(&Arc::new(Client::new(self.clone())), check).await?)
    }
}

/// A pool has one sidecar at a time, so an earlier owner with the same identity has certainly gone.
fn identity(pool: &Access) -> Result<u64> {
    let (file, mut hasher) = (pool.path.metadata()?, DefaultHasher::new());
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id")
        .or_else(|_| getrandom::u64().map(|id| id.to_le_bytes().into()))?;
    (boot, file.dev(), file.ino(), pool.offset).hash(&mut hasher);
    Ok(hasher.finish().max(1))
}

struct Maru {
    client: Arc<Client>,
    owner: u64,
    size: u64,
    /// Taken at the first write.
    share: Arc<Mutex<Option<Share>>>,
}

#[async_trait]
impl Tier for Maru {
    async fn probe(&self) -> Result<(), Fault> {
        blocking(&self.client, |client| client.manager().map(drop)).await
    }

    async fn find(&self, keys: &[Key]) -> Result<Vec<Vec<u8>>, Fault> {
        let keys = keys.to_vec();
        blocking(&self.client, move |client| {
            let (names, mut headers) = (object_names(&keys), Vec::new());
            for (index, place) in client.look_up(&names)?.into_iter().map_while(|place| place).enumerate() {
                let mut header = vec![0; HEADER_BYTES.min(place.length as usize)];
                if copy(client, &place, vec![&mut header[..]])? == Arrival::Absent {
                    break;
                }
                let is_bad = !format::is_header_of(&header, &keys[index]);
                if !is_bad || client.look_up(&names[index..=index])? == [Some(place)] {
                    headers.push(header);
                }
                if is_bad {
                    break;
                }
            }
            Ok(headers)
        })
        .await
    }

    async fn read(&self, objects: Vec<Object>) -> Result<Vec<(Object, Arrival)>, Fault> {
        blocking(&self.client, move |client| {
            let names = object_names(objects.iter().map(|object| &object.key));
            let (places, mut arrivals) = (client.look_up(&names)?, Vec::new());
            for (mut object, place) in objects.into_iter().zip(&places) {
                let arrival = match place {
                    None => Arrival::Absent,
                    Some(place) => match object.room_for(place.length) {
                        Some(room) => copy(client, place, room)?,
                        None => Arrival::Damaged,
                    },
                };
                arrivals.push((object, arrival));
            }
            // An owner deletes a key before it reuses the bytes. What we copied then was evicted, not corrupt.
            for ((_, arrival), (before, after)) in
                arrivals.iter_mut().zip(places.iter().zip(client.look_up(&names)?))
            {
                if *before != after {
                    *arrival = Arrival::Absent;
                }
            }
            Ok(arrivals)
        })
        .await
    }

    async fn write(&self, objects: Vec<Object>) -> Result<(), Fault> {
        let (mut held, owner, size) = (self.share.clone().lock_owned().await, self.owner, self.size);
        blocking(&self.client, move |client| {
            if let Some(share) = &*held
                && !share.is_ours(client)?
            {
                *held = None;
                client.forget_regions();
            }
            let share = held.take().map_or_else(|| Share::acquire(client, owner, size), Ok)?;
            held.insert(share).write(client, &objects)
        })
        .await
    }

    async fn remove(&self, keys: &[Key]) -> Result<(), Fault> {
        let names = object_names(keys);
        blocking(&self.client, move |client| names.iter().try_for_each(|name| client.delete(name).map(drop)))
            .await
    }

    /// A share evicts by age alone, so a prefix that is in use is kept by being written again.
    async fn touch(&self, keys: &[Key]) -> Result<Vec<Key>, Fault> {
        let names = object_names(keys);
        let places = blocking(&self.client, move |client| client.look_up(&names)).await?;
        Ok(keys.iter().zip(places).filter(|(_, place)| place.is_none()).map(|(key, _)| *key).collect())
    }

    async fn close(&self) {
        let Some(share) = self.share.lock().await.take() else { return };
        let release = |client: &Client| Ok(share.is_ours(client)?.then(|| share.release()));
        let _ = blocking(&self.client, release).await;
    }
}

fn copy(client: &Client, place: &Place, slices: Vec<&mut [u8]>) -> Result<Arrival, Fault> {
    let Some(region) = client.region(&place.handle)? else { return Ok(Arrival::Absent) };
    let mut offset = place.offset;
    for slice in slices {
        if region.read(offset, slice).is_err() {
            return Ok(Arrival::Damaged);
        }
        offset += slice.len() as u64;
    }
    Ok(Arrival::Filled(offset - place.offset))
}

async fn blocking<T: Send + 'static>(
    client: &Arc<Client>,
    work: impl FnOnce(&Client) -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    let client = client.clone();
    let outcome = tokio::task::spawn_blocking(move || work(&client)).await;
    outcome.unwrap_or_else(|error| Err(Fault::Refused(error.to_string())))
}
