//! The CUDA devices that a session has opened, and the mappings that it has registered with them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::attachment::Attachment;
use crate::buffer::Batch;
use crate::cuda::{Device, Registrar};
use crate::error::Result;

/// A device is waited for this many times as long as the sidecar, since a step of the engine may come first.
const DEVICE_TIMEOUTS: u32 = 30;

pub(crate) struct Devices {
    open: Mutex<BTreeMap<u16, Arc<Device>>>,
    pub(crate) registrar: Registrar,
    /// The mappings that may have registered pieces.
    registered: Mutex<Vec<Arc<Attachment>>>,
    sidecar_timeout: Duration,
    copy_threads: usize,
}

impl Devices {
    pub(crate) fn new(sidecar_timeout: Duration, copy_threads: usize) -> Self {
        Self {
            open: Mutex::default(),
            registrar: Registrar::default(),
            registered: Mutex::default(),
            sidecar_timeout,
            copy_threads,
        }
    }

    /// The longest that a device is waited for.
    pub(crate) fn timeout(&self) -> Duration {
        DEVICE_TIMEOUTS * self.sidecar_timeout
    }

    /// Opens the device on its first use.
    pub(crate) fn get(&self, ordinal: u16) -> Result<Arc<Device>> {
        let mut open = self.open.lock().unwrap();
        if let Some(device) = open.get(&ordinal) {
            return Ok(device.clone());
        }
        let device = Arc::new(Device::open(ordinal, self.timeout(), self.copy_threads)?);
        open.insert(ordinal, device.clone());
        Ok(device)
    }

    pub(crate) fn wait_for_events(&self, batch: &Batch) -> Result<()> {
        for event in &batch.after {
            self.get(event.device)?.wait_for(event)?;
        }
        Ok(())
    }

    /// Keeps a mapping from being dropped, and so unregistered, on whichever thread uses it last.
    pub(crate) fn keep_mapped(&self, attachment: &Arc<Attachment>) {
        let mut registered = self.registered.lock().unwrap();
        if !registered.iter().any(|known| Arc::ptr_eq(known, attachment)) {
            registered.push(attachment.clone());
        }
    }

    pub(crate) fn drop_unused_mappings(&self) {
        self.registered.lock().unwrap().retain(|attachment| Arc::strong_count(attachment) > 1);
    }

    pub(crate) fn close(&self) {
        self.registrar.stop();
        self.registered.lock().unwrap().clear();
        self.open.lock().unwrap().clear();
    }
}
