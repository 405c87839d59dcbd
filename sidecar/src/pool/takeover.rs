//! Turns whatever the last sidecar left, at whatever instant it stopped, into a store of the wanted size.
//! This one may be stopped at any instant too.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kvsidecar_protocol::Extent;
use kvsidecar_protocol::control::{FORMAT_VERSION, Geometry, Header};
use tracing::{info, warn};

use super::control_file::{ControlFile, Found, new_layout};
use super::data::Data;
use super::files::Files;
use super::medium::Medium;
use super::placement::Node;
use super::{claim, kept_file, scopes_file};
use crate::config::Eviction;
use crate::core::{Control, Store, carry_over, restore};

/// The sidecar was told to stop while it waited for clients.
#[derive(Debug)]
pub(crate) struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("stopped while waiting for clients")
    }
}

pub(super) struct Takeover<'a> {
    pub files: &'a Files,
    pub control: &'a mut ControlFile,
    pub wanted: Geometry,
    pub eviction: Eviction,
    pub keep_bytes: u64,
    pub node: Option<Node>,
    pub should_stop: &'a dyn Fn() -> bool,
}

impl Takeover<'_> {
    /// Returns the store and the data file.
    pub(super) fn run(mut self) -> Result<(Store, File)> {
        self.control.remove_draft();
        if self.control.bytes()? == 0 {
            self.create()?;
        }
        let mut store = self.recover()?;
        let found = store.geometry();
        let span = found.data_bytes().max(self.wanted.data_bytes());
        let data = self.files.open_data(span)?;
        store.control.set(Header::Boot, self.files.stamp());
        if found != self.wanted {
            if Found::Pool(found).needing_relayout(self.wanted).is_some() {
                self.dismiss_clients(
                    &store.control,
                    "making it smaller or changing its pages would crash them",
                )?;
                drop(store);
                let span = span.next_multiple_of(self.files.medium.alignment()).min(self.files.data_bytes());
                self.lay_out_anew(&Data::map(self.files, data.try_clone()?, span, self.node)?)?;
            } else {
                self.enlarge()?;
            }
            store = self.recover()?;
        }
        if self.files.owns_data() {
            data.set_len(self.wanted.data_bytes())?;
        }
        Ok((store, data))
    }

    fn create(&mut self) -> Result<()> {
        if self.files.owns_data() && self.files.data_bytes() > 0 {
            warn!(path = ?self.files.control, "the control file is missing or empty: dropped the pool's contents");
        }
        self.files.remove_data()?;
        kept_file::remove(self.files).context("cannot remove an earlier pool's record of what is kept")?;
        scopes_file::empty(&self.files.scopes)?;
        self.control.replace(self.wanted, |control, _| {
            self.files.open_data(self.wanted.data_bytes())?;
            control.set(Header::Boot, self.files.stamp());
            // So that a client of an earlier pool does not take its chunks for flushed.
            control.set(Header::Losses, control.layout().0);
            Ok(())
        })
    }

    /// The store as it was left, less what is damaged.
    fn recover(&self) -> Result<Store> {
        let (geometry, header_is_damaged) = match Found::at(&self.files.control)? {
            Found::Pool(geometry) => (geometry, self.control.bytes()? < geometry.control_bytes()),
            Found::Damaged | Found::Nothing => (self.wanted, true),
        };
        let (segment, records) = self.control.map(geometry)?;
        let control = Control::new(segment.clone(), geometry);
        if !header_is_damaged && control.get(Header::Version) as u32 != FORMAT_VERSION {
            scopes_file::empty(&self.files.scopes)?;
        }
        let scopes = scopes_file::load(&self.files.scopes, &control)?;
        let data_bytes = self.trusted_bytes(&control)?;
        let mut survey =
            records.survey(&segment, &scopes, data_bytes, |client| self.control.is_alive(client))?;
        let data_is_short = data_bytes < geometry.data_bytes();
        if header_is_damaged || data_is_short || survey.found_damage() {
            self.dismiss_clients(&control, "it is damaged, so nothing says which pages they still use")?;
            survey = records.survey(&segment, &scopes, data_bytes, |_| false)?;
            warn!(
                dropped_parts = survey.dropped_parts(),
                damaged_entries = survey.damaged_entries(),
                header_is_damaged,
                data_is_short,
                "the pool is damaged: kept what passes its checks"
            );
            self.control.truncate(geometry)?;
        }
        records.cover(records.covered_bytes()?, geometry.bytes(survey.end()))?;
        if header_is_damaged {
            // Nothing says any more that the pool has been used, or that an erasure was under way.
            control.set(Header::Epoch, control.get(Header::Epoch).max(1));
            control.set(Header::Scrubbing, 1);
        }
        let store = restore(control, scopes, survey, self.eviction);
        store.control.write_format();
        if data_bytes == 0 {
            store.control.set(Header::Claim, 0);
        }
        Ok(store)
    }

    /// How much of the data is what the records describe.
    fn trusted_bytes(&self, control: &Control) -> Result<u64> {
        let id = control.get(Header::Claim);
        if id != 0 && !self.files.owns_data() && claim::extent(self.files, id)? == 0 {
            warn!("another sidecar has used this range of the device since this pool was last served");
            return Ok(0);
        }
        match self.files.medium {
            Medium::Tmpfs => return Ok(self.files.data_bytes()),
            _ if control.get(Header::Boot) == self.files.stamp() => return Ok(self.files.data_bytes()),
            Medium::Disk => warn!("the machine has restarted, and a pool on a disk may have lost writes"),
            Medium::Hugetlbfs { .. } | Medium::Device(_) => {
                warn!(
                    "the machine has restarted, or the pool's memory is not what the control file describes"
                );
                self.files.remove_data()?;
            }
        }
        Ok(0)
    }

    /// Clients keep what they hold, and map the rest when they see the new layout.
    fn enlarge(&self) -> Result<()> {
        let control = Control::new(self.control.map(self.wanted)?.0, self.wanted);
        control.set(Header::Layout, new_layout()?.0);
        control.write_format();
        info!(size_bytes = self.wanted.data_bytes(), "enlarged the pool");
        Ok(())
    }

    fn lay_out_anew(&mut self, data: &Data) -> Result<()> {
        let mut old = self.recover()?;
        kept_file::read(self.files).hold_in(&mut old, self.keep_bytes);
        let (wanted, found) = (self.wanted, old.geometry());
        let old_records = self.control.records(found)?;
        let mut reserved = data.reserved_bytes()?;
        let dropped_parts = self.control.replace(wanted, |new, records| {
            // Carrying over may touch any record of either.
            (old_records.cover(0, found.data_bytes()).and_then(|()| records.cover(0, wanted.data_bytes())))
                .context("cannot reserve memory for the records of both layouts")?;
            carry_over(old, new, |from, to| copy_within(data, &mut reserved, from, to))
                .context("cannot move a chunk")
        })?;
        warn!(
            old_size_bytes = found.data_bytes(),
            size_bytes = wanted.data_bytes(),
            old_page_bytes = found.page_bytes(),
            page_bytes = wanted.page_bytes(),
            dropped_parts,
            "resized the pool: kept what fits"
        );
        Ok(())
    }

    /// Asks clients to unmap the pool, which the shim does at once unless it is paused or has views.
    fn dismiss_clients(&self, control: &Control, reason: &str) -> Result<()> {
        control.set(Header::Layout, new_layout()?.0);
        let mut next_report = Instant::now();
        while self.control.has_clients() {
            if (self.should_stop)() {
                bail!(Interrupted);
            }
            if Instant::now() >= next_report {
                warn!("waiting for attached clients to unmap the pool or exit: {reason}");
                next_report += Duration::from_secs(10);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}

/// `reserved` is how much of the front has memory, which is extended to all that is touched.
fn copy_within(data: &Data, reserved: &mut u64, from: &[Extent], to: &[Extent]) -> io::Result<()> {
    let end = from.iter().chain(to).map(|extent| extent.offset + extent.length).fold(*reserved, u64::max);
    data.reserve(*reserved..end)?;
    *reserved = end;
    data.mapping.copy_within(from, to);
    Ok(())
}
