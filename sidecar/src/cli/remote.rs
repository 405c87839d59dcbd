//! One request to a running sidecar.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kvsidecar_protocol::codec;
use kvsidecar_protocol::messages::Call;

use super::settings::variable;
use crate::config::{Given, values};

#[derive(Clone, clap::Args)]
pub(crate) struct Remote {
    /// The sidecar's socket [default: /dev/shm/kvsidecar.sock] [env: KVSIDECAR_SOCKET]
    #[arg(long, value_name = "PATH")]
    socket: Option<String>,
}

impl Remote {
    pub(crate) fn at(socket: &Path) -> Self {
        Self { socket: Some(socket.to_string_lossy().into_owned()) }
    }

    pub(crate) fn call<C: Call>(&self, request: &C, timeout: Duration) -> Result<C::Reply> {
        let path = self.path()?;
        // ZeroMQ would wait for a sidecar to appear, and never say why none has.
        UnixStream::connect(&path).with_context(|| format!("no sidecar is listening on {path:?}"))?;
        let socket = zmq::Context::new().socket(zmq::DEALER)?;
        socket.set_linger(0)?;
        socket.connect(&format!("ipc://{}", path.display()))?;
        socket.send(codec::encode(request, Some(1)), 0)?;
        if socket.poll(zmq::POLLIN, timeout.as_millis() as i64)? == 0 {
            bail!("the sidecar on {path:?} did not answer within {timeout:?}");
        }
        Ok(codec::decode_reply(&socket.recv_bytes(0)?, 1)?)
    }

    /// In the sidecar's own container, this finds the socket that `serve` was given.
    pub(crate) fn path(&self) -> Result<PathBuf> {
        if let Some(socket) = self.socket.clone().or_else(|| variable("KVSIDECAR_SOCKET")) {
            return values::socket(socket.trim());
        }
        let usual = Given::default().socket()?;
        let Some(file) = variable("KVSIDECAR_CONFIG") else { return Ok(usual) };
        // A sidecar goes on serving when its file turns bad, so its health check must go on passing.
        match Given::from_file(Path::new(&file)) {
            Err(_) if usual.exists() => Ok(usual),
            given => given?.socket(),
        }
    }
}
