//! Turns whatever the last sidecar left, at whatever instant it stopped, into a store of the wanted size.
//! This one may be stopped at any instant too.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kvsidecar_protocol::Extent;
use kvsidecar_protocol::control::{Control, FORMAT_VERSION, Format, Geometry, Header};
use tracing::{info, warn};

use super::control_file::{ControlFile, Segment, new_layout};
use super::files::Files;
use crate::store::{Store, Survey};

/// The sidecar was told to stop while it waited for clients.
#[derive(Debug)]
pub struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("stopped while waiting for clients")
    }
}

pub struct Takeover<'a> {
    pub files: &'a Files,
    pub control: &'a mut ControlFile,
    pub wanted: Geometry,
    pub should_stop: &'a dyn Fn() -> bool,
}

impl Takeover<'_> {
    /// Returns the store and the data file.
    pub fn run(mut self) -> Result<(Store<Segment>, File)> {
        self.control.remove_draft();
        if self.control.bytes()? == 0 {
            self.create()?;
        }
        let mut store = self.recover()?;
        let found = store.control().geometry();
        let data = self.files.open_data(found.data_bytes().max(self.wanted.data_bytes()))?;
        if found != self.wanted {
            if found.page_bytes() == self.wanted.page_bytes() && found.pages() < self.wanted.pages() {
                self.enlarge()?;
            } else {
                self.dismiss_clients(
                    store.control(),
                    "making it smaller or changing its pages would crash them",
                )?;
                drop(store);
                self.lay_out_anew(&data)?;
            }
            store = self.recover()?;
        }
        data.set_len(self.wanted.data_bytes())?;
        Ok((store, data))
    }

    fn create(&mut self) -> Result<()> {
        if self.files.data_bytes() > 0 {
            warn!(path = ?self.files.control, "the control file is missing or empty: dropped the pool's contents");
        }
        self.files.remove_data()?;
        self.control.replace(self.wanted, |control| {
            control.set(Header::Boot, boot_id());
            // So that a client of an earlier pool does not take its chunks for flushed.
            control.set(Header::Losses, control.layout().0);
            self.files.open_data(self.wanted.data_bytes()).map(drop)
        })
    }

    /// The store as it was left, less what is damaged.
    fn recover(&self) -> Result<Store<Segment>> {
        let (geometry, header_is_damaged) = match self.control.format()? {
            Format::Current(geometry) => (geometry, self.control.bytes()? < geometry.control_bytes()),
            Format::Damaged => (self.wanted, true),
            Format::Other(version) => bail!(
                "{:?} has format {version}, and this release reads format {FORMAT_VERSION}: run the release that \
                 wrote it, or remove the pool's files",
                self.files.control
            ),
        };
        let control = self.control.map(geometry)?;
        let mut data_bytes = self.files.data_bytes();
        if !self.files.in_memory && control.get(Header::Boot) != boot_id() {
            warn!("the machine has restarted, and a pool on a disk may have lost writes");
            data_bytes = 0;
        }
        let mut survey = Survey::take(&control, data_bytes, |client| self.control.is_alive(client));
        let data_is_short = data_bytes < geometry.data_bytes();
        if header_is_damaged || data_is_short || survey.found_damage() {
            self.dismiss_clients(&control, "it is damaged, so nothing says which pages they still use")?;
            survey = Survey::take(&control, data_bytes, |_| false);
            warn!(
                dropped_parts = survey.dropped_parts(),
                damaged_entries = survey.damaged_entries(),
                header_is_damaged,
                data_is_short,
                "the pool is damaged: kept what passes its checks"
            );
            self.control.truncate(geometry)?;
        }
        let store = Store::restore(control, survey);
        store.control().set(Header::Boot, boot_id());
        store.control().write_format();
        Ok(store)
    }

    /// Clients keep what they hold, and map the rest when they see the new layout.
    fn enlarge(&self) -> Result<()> {
        let control = self.control.map(self.wanted)?;
        control.set(Header::Layout, new_layout()?.0);
        control.write_format();
        info!(size_bytes = self.wanted.data_bytes(), "enlarged the pool");
        Ok(())
    }

    fn lay_out_anew(&mut self, data: &File) -> Result<()> {
        let old = self.recover()?;
        let (wanted, found) = (self.wanted, old.control().geometry());
        let dropped_parts = self.control.replace(wanted, |new| {
            old.carry_over(new, |from, to| copy_within(data, from, to)).context("cannot move a chunk")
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
    fn dismiss_clients(&self, control: &Control<Segment>, reason: &str) -> Result<()> {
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

fn copy_within(data: &File, from: &[Extent], to: &[Extent]) -> io::Result<()> {
    let mut bytes = Vec::new();
    for extent in from {
        let start = bytes.len();
        bytes.resize(start + extent.length as usize, 0);
        data.read_exact_at(&mut bytes[start..], extent.offset)?;
    }
    let mut rest = &bytes[..];
    to.iter().try_for_each(|extent| {
        data.write_all_at(rest.split_off(..extent.length as usize).expect("the lengths agree"), extent.offset)
    })
}

/// The first half of the kernel's id for this boot, or 0 if it is hidden.
fn boot_id() -> u64 {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
    id.get(..16).and_then(|half| u64::from_str_radix(half, 16).ok()).unwrap_or(0)
}
