//! An open pool: its files, the lock on them, and its growth.

use std::sync::Arc;

use anyhow::Result;
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::{ClientId, Extent};
use tracing::warn;

use super::access::Access;
use super::checks::CHECKS;
use super::control_file::{ControlFile, recorded_claim};
use super::data::Data;
use super::files::Files;
use super::growth::Growth;
use super::placement::Node;
use super::takeover::Takeover;
use super::verdict::Verdict;
use super::{claim, kept_file, ranges};
use crate::config::Config;
use crate::core::{Host, KeptRecord, Store};

pub(crate) struct Pool {
    pub files: Files,
    control: ControlFile,
    growth: Arc<Growth>,
}

impl Pool {
    /// Makes the pool, or takes it over. `should_stop` is asked while waiting for clients.
    pub(crate) fn open(config: &Config, should_stop: &dyn Fn() -> bool) -> Result<(Self, Store)> {
        let (files, wanted) = (Files::of(config)?, config.geometry);
        for (_, check) in CHECKS {
            if let Verdict::Warning(warning) = check(config, &files)? {
                warn!("{warning}");
            }
        }
        let node = Node::of(config, files.medium)?;
        let mut control = ControlFile::lock(&files.control)?;
        let old_claim = recorded_claim(&files.control);
        if !files.owns_data() {
            claim::end_rivals(&files, wanted.data_bytes(), old_claim)?;
        }
        let (mut store, file) = Takeover {
            files: &files,
            control: &mut control,
            wanted,
            eviction: config.eviction,
            keep_bytes: config.keep_bytes,
            node,
            should_stop,
        }
        .run()?;
        if !files.owns_data() {
            // Of two that start at once, at least one now sees the other.
            ranges::check_neighbours(&files, wanted.data_bytes())?;
        }

        let mut data = Data::map(&files, file, wanted.data_bytes(), node)?;
        if config.lock {
            data.lock()?;
        }
        if !config.tiers.is_empty() {
            data.keep_mapped();
        }
        let growth = Growth::start(data, control.records(wanted)?, wanted.bytes(store.pages.usable()))?;
        store.grow_to(growth.ready_bytes());
        if !files.owns_data() {
            claim_range(&files, &mut store, old_claim)?;
        }
        Ok((Self { files, control, growth }, store))
    }

    pub(crate) fn read_kept(&self) -> KeptRecord {
        kept_file::read(&self.files)
    }

    /// Lets the tiers read and write the pool, as a client of their own.
    pub(crate) fn access(&self, size_bytes: u64) -> Result<Access> {
        let client = ClientId::from_random(getrandom::u64()?);
        Ok(Access {
            client,
            lock: self.control.lock_as(client)?,
            path: self.files.data.clone(),
            offset: self.files.offset,
            size_bytes,
            growth: self.growth.clone(),
            mapping: self.growth.mapping(),
        })
    }
}

impl Host for Pool {
    fn is_alive(&self, client: ClientId) -> bool {
        self.control.is_alive(client)
    }

    fn ready_bytes(&self) -> u64 {
        self.growth.ready_bytes()
    }

    fn grows_past(&self, bytes: u64) -> bool {
        self.growth.is_going_past(bytes)
    }

    fn hurry_to(&self, bytes: u64) {
        self.growth.hurry_to(bytes);
    }

    fn zero(&self, extent: Extent) {
        self.growth.zero(extent);
    }

    fn record_kept(&self, record: &[u8]) -> std::io::Result<()> {
        kept_file::write(&self.files, record)
    }
}

fn claim_range(files: &Files, store: &mut Store, old_claim: u64) -> Result<()> {
    if !claim::is_possible(files) || !store.pages.set_first_aside() {
        warn!(
            "sidecars in other containers cannot see that this range of the device is in use: for that, start with \
             an empty pool at a multiple of 2MiB"
        );
        return Ok(());
    }
    let control = &store.control;
    let id = Some(control.get(Header::Claim)).filter(|&id| id != 0).unwrap_or(getrandom::u64()? | 1);
    let bytes = control.geometry().data_bytes();
    let old_bytes = claim::extent(files, old_claim)?;
    claim::hold(files, control.geometry(), bytes.max(old_bytes), id)?;
    control.set(Header::Claim, id);
    if old_bytes > bytes {
        claim::give_up(files, bytes..old_bytes)?;
    }
    Ok(())
}
