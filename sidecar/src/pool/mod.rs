//! The pool's two files: `data`, which clients map to read and write chunks, and `control`, which describes
//! it. Both outlive the sidecar.

mod access;
mod control_file;
mod files;
mod growth;
mod mapping;
mod room;
mod takeover;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::messages::{Refusal, Reserve, Reserved};

pub use self::access::{Access, Pages};
use self::control_file::ControlFile;
pub use self::control_file::Segment;
pub use self::files::{Files, MODE, resolve};
use self::growth::Growth;
pub use self::takeover::Interrupted;
use self::takeover::Takeover;
use crate::config::Config;
use crate::store::Store;

/// How long a write may wait for a pool that is still growing before it evicts instead.
const GROWTH_PATIENCE: Duration = Duration::from_secs(1);

pub struct Pool {
    pub files: Files,
    pub control: ControlFile,
    pub growth: Arc<Growth>,
}

impl Pool {
    /// Makes the pool, or takes it over. `should_stop` is asked while waiting for clients.
    pub fn open(config: &Config, should_stop: &dyn Fn() -> bool) -> Result<(Self, Store<Segment>)> {
        let (files, wanted) = (Files::of(&config.pool)?, config.geometry);
        files.check_is_ours()?;
        room::check(&files, wanted)?;
        let mut control = ControlFile::lock(&files.control)?;
        let (mut store, data) =
            Takeover { files: &files, control: &mut control, wanted, should_stop }.run()?;
        let allocated = room::allocated_bytes(&files.data);
        let growth = Growth::start(
            data,
            wanted.data_bytes(),
            store.usable_bytes(),
            allocated,
            !config.tiers.is_empty(),
        )?;
        store.grow_to(growth.ready_bytes());
        Ok((Self { files, control, growth }, store))
    }

    /// Where the pool starts in its data file.
    pub fn data_offset(&self) -> u64 {
        0
    }

    /// Grows before it evicts.
    pub fn reserve(&self, store: &mut Store<Segment>, request: &Reserve) -> Result<Reserved, Refusal> {
        let usable = store.usable_bytes();
        if usable < store.control().geometry().data_bytes() {
            store.grow_to(self.growth.wait_for(usable + store.shortfall(request), GROWTH_PATIENCE));
        }
        store.reserve(request)
    }

    /// Lets the tiers read and write the pool, as a client of their own.
    pub fn access(&self, size_bytes: u64) -> Result<Access> {
        let client = ClientId::from_random(getrandom::u64()?);
        Ok(Access {
            client,
            lock: self.control.lock_as(client)?,
            path: self.files.data.clone(),
            offset: self.data_offset(),
            size_bytes,
            growth: self.growth.clone(),
            mapping: self.growth.mapping(),
        })
    }
}
