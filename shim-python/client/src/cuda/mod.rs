//! Copies between CUDA devices and the pool, through the driver alone.
//!
//! Whatever could disturb the capture of a CUDA graph happens on the caller's thread: opening a device, loading
//! the kernel, and registering the pool at start-up. Only `registration` does such work in the background.

mod calibration;
mod channel;
mod context;
mod device;
mod driver;
mod kernel;
mod registration;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use self::calibration::Trial;
pub use self::channel::Method;
use self::device::Device;
pub(crate) use self::registration::Pinned;
use self::registration::Registrar;
use crate::attachment::Attachment;
use crate::buffer::Batch;
use crate::error::Result;
use crate::session::Session;

/// A device is waited for this many times as long as the sidecar, since a step of the engine may come first.
const DEVICE_TIMEOUTS: u32 = 30;

#[derive(Default)]
pub(crate) struct Cuda {
    devices: Mutex<BTreeMap<u16, Arc<Device>>>,
    pub(crate) registrar: Registrar,
    /// The mappings that may have registered pieces.
    registered: Mutex<Vec<Arc<Attachment>>>,
}

impl Cuda {
    pub(crate) fn close(&self) {
        self.registrar.stop();
        self.registered.lock().unwrap().clear();
        self.devices.lock().unwrap().clear();
    }
}

impl Session {
    /// What each transfer does first, on its caller's thread.
    pub(crate) fn begin_transfer(self: &Arc<Self>, batch: &Batch) -> Result<()> {
        for ordinal in batch.devices() {
            let device = self.device(ordinal)?;
            device.check()?;
            self.follow_pool(&device.context)?;
        }
        for event in &batch.after {
            self.device(event.device)?;
        }
        self.cuda.registrar.resume();
        Ok(())
    }

    pub(crate) fn wait_for_events(&self, batch: &Batch) -> Result<()> {
        for event in &batch.after {
            self.device(event.device)?.wait_for(event)?;
        }
        Ok(())
    }

    fn device_timeout(&self) -> Duration {
        DEVICE_TIMEOUTS * self.options.timeout
    }

    /// It is opened on first use.
    pub(crate) fn device(&self, ordinal: u16) -> Result<Arc<Device>> {
        let mut devices = self.cuda.devices.lock().unwrap();
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device.clone());
        }
        let device = Arc::new(Device::open(ordinal, self.device_timeout(), self.options.copy_threads)?);
        devices.insert(ordinal, device.clone());
        Ok(device)
    }
}
