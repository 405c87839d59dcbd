//! The pool's two files: `data`, which clients map to read and write chunks, and `control`, which describes
//! it. Both outlive the sidecar.

mod control_file;
mod files;
mod growth;
mod mapping;
mod room;
mod takeover;

use std::sync::Arc;

use anyhow::Result;

use self::control_file::ControlFile;
pub use self::control_file::Segment;
pub use self::files::{Files, MODE, resolve};
use self::growth::Growth;
pub use self::takeover::Interrupted;
use self::takeover::Takeover;
use crate::config::Config;
use crate::store::Store;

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
        let growth = Growth::start(data, wanted.data_bytes(), store.usable_bytes(), allocated)?;
        store.grow_to(growth.ready_bytes());
        Ok((Self { files, control, growth }, store))
    }
}
