//! The transport to a sidecar on this machine: ZeroMQ, and the pool's files.
//!
//! Each request that is out has a socket to itself, so threads never wait for one another, and a socket whose
//! reply did not come is thrown away with whatever it has queued.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::{Location, Welcome};
use kvsidecar_protocol::{ClientId, LayoutId};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::error::{Fault, Result};
use crate::fork;
use crate::mapping::Mapping;
use crate::spin::Spin;
use crate::transport::{ControlWords, Exchange, MappedPool, Transport};

/// How often a waiting call looks whether there is still any point.
const WAIT_MS: i32 = 20;
const IDLE_SOCKETS: usize = 16;

pub(crate) struct Local {
    /// `None` once closed.
    idle: Mutex<Option<Vec<Connection>>>,
    context: zmq::Context,
    socket: PathBuf,
}

struct Connection {
    socket: zmq::Socket,
    spin: Spin,
}

struct Request<'a> {
    transport: &'a Local,
    /// `None` once it has been given back.
    connection: Option<Connection>,
    has_waited: bool,
}

impl Local {
    pub(crate) fn new(socket: &str) -> Self {
        Self { idle: Mutex::new(Some(Vec::new())), context: zmq::Context::new(), socket: socket.into() }
    }

    fn connect(&self) -> Result<Connection> {
        let socket = self.context.socket(zmq::DEALER)?;
        socket.set_linger(0)?;
        socket.set_rcvtimeo(WAIT_MS)?;
        socket.set_reconnect_ivl(10)?;
        socket.set_reconnect_ivl_max(100)?;
        socket.connect(&format!("ipc://{}", self.socket.display()))?;
        Ok(Connection { socket, spin: Spin::default() })
    }
}

impl Transport for Local {
    fn send(&self, request: &[u8]) -> Result<Box<dyn Exchange + '_>> {
        let idle = self.idle.lock().unwrap().as_mut().and_then(Vec::pop);
        let connection = match idle {
            Some(connection) => connection,
            None => self.connect()?,
        };
        while let Err(error) = connection.socket.send(request, zmq::DONTWAIT) {
            if error != zmq::Error::EINTR {
                return Err(error.into());
            }
        }
        Ok(Box::new(Request { transport: self, connection: Some(connection), has_waited: false }))
    }

    fn map(&self, welcome: &Welcome) -> Result<MappedPool> {
        let client = ClientId::from_random(getrandom::u64().map_err(io::Error::from)?);
        let socket = self.socket.canonicalize().unwrap_or_default();
        let directory = socket.parent().unwrap_or(Path::new("/"));
        let mut failures = Vec::new();
        for location in &welcome.locations {
            match fork::held_off(|| map_at(directory, location, welcome, client)) {
                Ok(pool) => return Ok(pool),
                Err(failure) => failures.push(failure),
            }
        }
        failures.dedup();
        Err(Fault::System(format!(
            "cannot map its pool ({}): mount the pool's volume here, and share a group with the sidecar",
            failures.join("; ")
        )))
    }

    fn close(&self) {
        self.idle.lock().unwrap().take();
    }
}

impl Exchange for Request<'_> {
    fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        let Some(Connection { socket, spin }) = &mut self.connection else { return Ok(None) };
        let early = if self.has_waited { None } else { spin.until(|| socket.recv_bytes(zmq::DONTWAIT).ok()) };
        self.has_waited = true;
        let reply = match early.map_or_else(|| socket.recv_bytes(0), Ok) {
            Ok(reply) => reply,
            Err(zmq::Error::EAGAIN | zmq::Error::EINTR) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        if let Some(idle) = &mut *self.transport.idle.lock().unwrap()
            && idle.len() < IDLE_SOCKETS
        {
            idle.extend(self.connection.take());
        }
        Ok(Some(reply))
    }
}

/// The control file's mapping alone holds the client's lock.
impl ControlWords for Mapping {
    fn word(&self, offset: u64) -> Option<u64> {
        self.load(offset)
    }
}

fn map_at(
    directory: &Path,
    location: &Location,
    welcome: &Welcome,
    client: ClientId,
) -> std::result::Result<MappedPool, String> {
    let path = directory.join(&location.control);
    let control = map_control(&path, client, welcome.layout).map_err(|error| format!("{path:?}: {error}"))?;
    let path = directory.join(&location.data);
    let data = map_data(&path, welcome.data_offset, welcome.size_bytes)
        .map_err(|error| format!("{path:?}: {error}"))?;
    Ok(MappedPool { client, path, data, control: Box::new(control) })
}

fn map_control(path: &Path, client: ClientId, layout: LayoutId) -> io::Result<Mapping> {
    let file = File::open(path)?;
    let lock = libc::flock {
        l_type: libc::F_RDLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: client.0 as _,
        l_len: 1,
        l_pid: 0,
    };
    fcntl(&file, FcntlArg::F_OFD_SETLK(&lock))?;
    let mut word = [0; 8];
    file.read_exact_at(&mut word, 8 * Header::Layout as u64)?;
    if u64::from_le_bytes(word) != layout.0 {
        return Err(io::Error::other("it belongs to another pool"));
    }
    Mapping::new(&file, 0, file.metadata()?.len(), false)
}

fn map_data(path: &Path, offset: u64, bytes: u64) -> io::Result<Mapping> {
    let file = OpenOptions::new().read(true).write(true).open(path)?;
    let metadata = file.metadata()?;
    // Touching a mapping past its file's end raises SIGBUS. A device has no length.
    if metadata.is_file() && metadata.len() < offset.saturating_add(bytes) {
        return Err(io::Error::other("it is shorter than the pool"));
    }
    Mapping::new(&file, offset, bytes, true)
}
