//! A device's primary context, which is the one that torch uses, and the memory that is allocated in it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::driver::{
    CAPTURE_MODE_RELAXED, Driver, HOST_DEVICE_MAP, HOST_PORTABLE, Handle, MULTIPROCESSOR_COUNT,
};
use crate::error::Result;

/// A copy that is shorter than this is waited for without sleeping.
const SPIN: Duration = Duration::from_millis(1);
const SLEEP: Duration = Duration::from_micros(50);

pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    pub(super) ordinal: u16,
    device: c_int,
    handle: Handle,
}

impl Context {
    pub(crate) fn retain(ordinal: u16) -> Result<Arc<Self>> {
        let driver = Driver::get()?;
        let mut device = 0;
        let mut handle = 0;
        // SAFETY: these calls only fill in the locals.
        unsafe {
            driver.init(0)?;
            driver.device(&mut device, ordinal.into())?;
            driver.retain_context(&mut handle, device)?;
        }
        Ok(Arc::new(Self { driver, ordinal, device, handle }))
    }

    /// The device's memory that nobody has taken.
    pub(crate) fn free_bytes(&self) -> Result<u64> {
        let mut free = 0;
        // SAFETY: the call only fills in the locals.
        self.enter(|driver| unsafe { driver.memory(&mut free, &mut 0) })?;
        Ok(free as u64)
    }

    pub(super) fn multiprocessors(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the call only fills in the local.
        unsafe { self.driver.attribute(&mut count, MULTIPROCESSOR_COUNT, self.device) }?;
        Ok(count.max(1) as u32)
    }

    /// Runs `work` in this context. By default, a call as harmless as asking whether an event has happened would
    /// end a capture on another thread with an error, so this thread's capture mode is relaxed meanwhile.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained, and both changes to the thread are undone below.
        unsafe {
            self.driver.push_context(self.handle)?;
            let relaxed = self.driver.exchange_capture_mode(&mut mode);
            let outcome = relaxed.and_then(|()| {
                let outcome = work(self.driver);
                let _ = self.driver.exchange_capture_mode(&mut mode);
                outcome
            });
            let _ = self.driver.pop_context(&mut 0);
            outcome
        }
    }

    /// Asks until the answer is true, and returns false if the time runs out. The driver's own waits have no timeout.
    pub(super) fn poll(&self, timeout: Duration, is_done: impl Fn(&Driver) -> Result<bool>) -> Result<bool> {
        let start = Instant::now();
        self.enter(|driver| {
            loop {
                // Read before asking, in case it is this process that is paused.
                let waited = start.elapsed();
                if is_done(driver)? {
                    return Ok(true);
                }
                if waited > timeout {
                    return Ok(false);
                }
                if waited < SPIN { std::thread::yield_now() } else { std::thread::sleep(SLEEP) }
            }
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it pairs with the retain.
        let _ = unsafe { self.driver.release_context(self.device) };
    }
}

/// Something that the driver has made, and that is destroyed with this.
pub(super) struct Owned {
    pub(super) handle: Handle,
    context: Arc<Context>,
    destroy: unsafe fn(&Driver, Handle) -> Result<()>,
}

impl Owned {
    /// # Safety
    /// `destroy` must be the call that undoes `create`, and the device must be done with the thing when it is dropped.
    pub(super) unsafe fn new(
        context: &Arc<Context>,
        create: impl FnOnce(&Driver, &mut Handle) -> Result<()>,
        destroy: unsafe fn(&Driver, Handle) -> Result<()>,
    ) -> Result<Self> {
        let mut handle = 0;
        context.enter(|driver| create(driver, &mut handle))?;
        Ok(Self { handle, context: context.clone(), destroy })
    }

    /// Pinned host memory, which has the same address on the device.
    pub(super) fn host_memory(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let flags = HOST_PORTABLE | HOST_DEVICE_MAP;
        // SAFETY: the calls are a pair, and a channel that is stuck is never dropped.
        unsafe {
            Self::new(context, |driver, out| driver.allocate_host(out, bytes, flags), Driver::free_host)
        }
    }

    pub(super) fn device_memory(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: as above.
        unsafe { Self::new(context, |driver, out| driver.allocate(out, bytes), Driver::free) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: its maker has vouched for this.
        let _ = self.context.enter(|driver| unsafe { (self.destroy)(driver, self.handle) });
    }
}
