//! Blocking calls on Maru's server and resource manager, from any number of threads.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::devices;
use super::region::Region;
use super::settings::Settings;
use super::wire::{self, Done, Entry, Greeted, Handle, LookedUp, Place, Registered, Request};
use crate::core::Fault;

/// Less than a probe may take, so that the reason is ours.
const PATIENCE: Duration = Duration::from_millis(1800);
const LARGEST_REPLY: i64 = 16 << 20;
/// A mapping keeps a freed region's file alive, so those that are not in use are dropped.
const IDLE_MAPPING: Duration = Duration::from_secs(600);

pub(crate) struct Client {
    settings: Settings,
    context: zmq::Context,
    /// A socket whose request failed never comes back here, so no late reply is taken for another's.
    idle: Mutex<Vec<zmq::Socket>>,
    sequence: AtomicU32,
    regions: Mutex<HashMap<Handle, (Arc<Region>, Instant)>>,
}

impl Client {
    pub(crate) fn new(settings: Settings) -> Self {
        let (idle, sequence, regions) = Default::default();
        Self { settings, context: zmq::Context::new(), idle, sequence, regions }
    }

    pub(crate) fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Fault> {
        let reply = self.exchange(&request.encode(self.sequence.fetch_add(1, Ordering::Relaxed)));
        let reply = reply.map_err(|error| {
            self.idle.lock().unwrap().clear();
            Fault::Unreachable(match error {
                zmq::Error::EAGAIN => format!("Maru's server has not answered within {PATIENCE:?}"),
                error => format!("cannot reach Maru's server: {error}"),
            })
        })?;
        request.decode_reply(&reply).map_err(|error| Fault::Refused(error.to_string()))
    }

    pub(crate) fn look_up(&self, keys: &[String]) -> Result<Vec<Option<Place>>, Fault> {
        let mut places = self.call::<LookedUp>(Request::LookUp { keys })?.places();
        places.resize(keys.len(), None);
        Ok(places)
    }

    pub(crate) fn register(&self, entries: &[Entry]) -> Result<Vec<bool>, Fault> {
        Ok(self.call::<Registered>(Request::Register { entries })?.results)
    }

    /// Whether the key was there.
    pub(crate) fn delete(&self, key: &str) -> Result<bool, Fault> {
        Ok(self.call::<Done>(Request::Delete { key })?.success)
    }

    /// Asks the server where its resource manager is, and connects to that.
    pub(crate) fn manager(&self) -> Result<TcpStream, Fault> {
        let named = self.call::<Greeted>(Request::Handshake {})?.rm_address;
        let address =
            self.settings.resource_manager.clone().unwrap_or_else(|| from_here(&named, &self.settings.host));
        connect(&address).map_err(|error| {
            Fault::Unreachable(format!(
                "cannot connect to Maru's resource manager at {address:?} ({error}): \
                 start it, or name it with ?resource_manager="
            ))
        })
    }

    /// `None` if the region has been freed.
    pub(crate) fn region(&self, handle: &Handle) -> Result<Option<Arc<Region>>, Fault> {
        let (mut regions, now) = (self.regions.lock().unwrap(), Instant::now());
        regions.retain(|other, (_, used)| other == handle || now - *used < IDLE_MAPPING);
        if let Some((region, used)) = regions.get_mut(handle) {
            *used = now;
            return Ok(Some(region.clone()));
        }
        drop(regions);
        let device = ask_access(self.manager()?, handle);
        let device =
            device.map_err(|error| Fault::Unreachable(format!("Maru's resource manager: {error}")))?;
        let Some(device) = device else { return Ok(None) };
        let path = match device.uuid.as_str() {
            "" => device.path.into(),
            // The same path on this host may be another device, which holds someone else's data.
            uuid => devices::with_uuid(Path::new("/"), uuid).ok_or_else(|| {
                Fault::Refused(format!(
                    "no /dev/dax device here has Maru's UUID {uuid:?}: give the sidecar that device"
                ))
            })?,
        };
        let region =
            Region::map(&path, handle.offset, handle.length, true).map(Arc::new).map_err(|error| {
                Fault::Refused(format!(
                    "cannot map {path:?} ({error}): the sidecar needs Maru's pool there, writable"
                ))
            })?;
        self.regions.lock().unwrap().insert(*handle, (region.clone(), now));
        Ok(Some(region))
    }

    pub(crate) fn forget_regions(&self) {
        self.regions.lock().unwrap().clear();
    }

    fn exchange(&self, request: &[u8]) -> zmq::Result<Vec<u8>> {
        let idle = self.idle.lock().unwrap().pop();
        let socket = idle.map_or_else(|| self.open(), Ok)?;
        socket.send(request, 0)?;
        let reply = socket.recv_multipart(0)?.concat();
        self.idle.lock().unwrap().push(socket);
        Ok(reply)
    }

    fn open(&self) -> zmq::Result<zmq::Socket> {
        let (socket, Settings { host, port, .. }) = (self.context.socket(zmq::REQ)?, &self.settings);
        socket.set_linger(0)?;
        socket.set_maxmsgsize(LARGEST_REPLY)?;
        socket.set_rcvtimeo(PATIENCE.as_millis() as i32)?;
        socket.set_sndtimeo(PATIENCE.as_millis() as i32)?;
        socket.set_ipv6(host.starts_with('['))?;
        socket.connect(&format!("tcp://{host}:{port}"))?;
        Ok(socket)
    }
}

/// The server names its resource manager as it reaches it, which by default is on its own loopback.
fn from_here(address: &str, server: &str) -> String {
    let is_local = |host: &str| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        matches!(host, "" | "localhost") || address.is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
    };
    match address.rsplit_once(':') {
        Some((host, port)) if host.is_empty() || is_local(host) && !is_local(server) => {
            format!("{server}:{port}")
        }
        _ => address.to_owned(),
    }
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
    }
    outcome
}

fn ask_access(mut manager: TcpStream, handle: &Handle) -> anyhow::Result<Option<wire::Device>> {
    manager.set_read_timeout(Some(PATIENCE))?;
    manager.write_all(&wire::encode_access(handle))?;
    let mut header = [0; wire::MANAGER_HEADER_BYTES];
    manager.read_exact(&mut header)?;
    let mut payload = vec![0; wire::manager_reply_bytes(&header)?];
    manager.read_exact(&mut payload)?;
    wire::decode_access(&header, &payload)
}

#[cfg(test)]
mod tests {
    use super::from_here;

    #[test]
    fn a_remote_servers_loopback_is_not_ours() {
        assert_eq!(from_here("127.0.0.1:9850", "maru"), "maru:9850");
        assert_eq!(from_here("manager:9850", "maru"), "manager:9850");
        assert_eq!(from_here("127.0.0.2:9850", "localhost"), "127.0.0.2:9850");
    }
}
