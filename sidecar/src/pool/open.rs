//! An open pool: its files, the lock on them, and its growth.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::Reserve;
use tracing::warn;

use super::access::Access;
use super::checks::CHECKS;
use super::control_file::{ControlFile, recorded_claim};
use super::data::Data;
use super::files::Files;
use super::growth::Growth;
use super::mapping::Segment;
use super::placement::Node;
use super::takeover::Takeover;
use super::verdict::Verdict;
use super::{claim, ranges};
use crate::config::Config;
use crate::store::Store;

/// How often a write that waits for the pool to grow is looked at.
pub const GROWTH_POLL: Duration = Duration::from_millis(2);
/// How long such a write waits before growth is hurried for it.
const HURRY_AFTER: Duration = Duration::from_millis(125);

pub struct Pool {
    pub files: Files,
    pub control: ControlFile,
    pub growth: Arc<Growth>,
}

impl Pool {
    /// Makes the pool, or takes it over. `should_stop` is asked while waiting for clients.
    pub fn open(config: &Config, should_stop: &dyn Fn() -> bool) -> Result<(Self, Store<Segment>)> {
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
        let (mut store, file) =
            Takeover { files: &files, control: &mut control, wanted, node, should_stop }.run()?;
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
        let growth = Growth::start(data, control.records(wanted)?, store.usable_bytes())?;
        store.grow_to(growth.ready_bytes());
        if !files.owns_data() {
            claim_range(&files, &mut store, old_claim)?;
        }
        Ok((Self { files, control, growth }, store))
    }

    /// Where the pool starts in its data file.
    pub fn data_offset(&self) -> u64 {
        self.files.offset
    }

    /// The pool grows before it evicts. Returns whether a request that has waited this long should go on waiting.
    pub fn is_growing_for(&self, store: &mut Store<Segment>, request: &Reserve, waited: Duration) -> bool {
        if store.usable_bytes() == store.control().geometry().data_bytes() {
            return false;
        }
        let ready = self.growth.ready_bytes();
        store.grow_to(ready);
        let shortfall = store.shortfall(request);
        if waited >= HURRY_AFTER {
            self.growth.hurry_to(ready + shortfall);
        }
        shortfall > 0 && self.growth.is_going_past(ready)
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

fn claim_range(files: &Files, store: &mut Store<Segment>, old_claim: u64) -> Result<()> {
    if !claim::is_possible(files) || !store.set_first_page_aside() {
        warn!(
            "sidecars in other containers cannot see that this range of the device is in use: for that, start with \
             an empty pool at a multiple of 2MiB"
        );
        return Ok(());
    }
    let control = store.control();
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
