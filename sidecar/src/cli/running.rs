//! What `doctor` learns from a sidecar that is already serving.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kvsidecar_protocol::PROTOCOL_VERSION;
use kvsidecar_protocol::control::Geometry;
use kvsidecar_protocol::messages::{Hello, Statistics, Stats};

use super::remote::Remote;
use crate::config::{Config, Given, PoolName};
use crate::pool::{Files, resolve};

const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Running {
    pub stats: Statistics,
    data: PathBuf,
    control: PathBuf,
    offset: u64,
}

impl Running {
    /// `None` if nothing listens on the socket.
    pub(super) fn find(config: &Config) -> Result<Option<Self>> {
        if UnixStream::connect(&config.socket).is_err() {
            return Ok(None);
        }
        let remote = Remote::at(&config.socket);
        let welcome = remote.call(&Hello { version: PROTOCOL_VERSION }, PATIENCE)?;
        let stats = remote.call(&Stats {}, PATIENCE)?.stats;
        let socket = resolve(&config.socket)?;
        let file = |path: &str| resolve(&socket.with_file_name(path)).ok().filter(|path| path.exists());
        let (data, control) = (welcome.locations.iter())
            .find_map(|location| file(&location.data).zip(file(&location.control)))
            .context("a sidecar answers, but its pool is not mounted here: run this in its container")?;
        Ok(Some(Self { stats, data, control, offset: welcome.data_offset }))
    }

    /// Its own flags reach no other command in its container, so its pool takes the place of the default.
    pub(super) fn fill_in(&self, config: &mut Config) -> Result<()> {
        let default = Given::default().resolve()?;
        if (&config.pool, config.pool_offset) == (&default.pool, default.pool_offset) {
            (config.pool, config.pool_offset) = (PoolName::Path(self.data.clone()), self.offset);
        }
        let choose = |of: fn(Geometry) -> u64, running| {
            if of(config.geometry) == of(default.geometry) { running } else { of(config.geometry) }
        };
        let size = choose(Geometry::data_bytes, self.stats.size_bytes);
        let page = choose(Geometry::page_bytes, self.stats.page_bytes);
        config.geometry = Geometry::new(page, size / page).with_context(|| {
            format!("no pool has {size} bytes in pages of {page}: give --size and --page-size")
        })?;
        Ok(())
    }

    pub(super) fn serves(&self, files: &Files) -> bool {
        files.control == self.control
    }
}

/// Whether what has this address is a sidecar in good health.
pub(super) fn answers_http(mut address: SocketAddr) -> bool {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let ask = || {
        let (mut stream, mut reply) = (TcpStream::connect_timeout(&address, PATIENCE)?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
        stream.take(1024).read_to_string(&mut reply).map(|_| reply)
    };
    ask().is_ok_and(|reply| reply.ends_with("\r\n\r\nok\n"))
}
