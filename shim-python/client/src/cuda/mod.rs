//! Copies between CUDA devices and the pool, through the driver alone.
//!
//! Whatever could disturb the capture of a CUDA graph happens on the caller's thread: opening a device, loading
//! the kernel, and registering the pool at start-up. Only the registrar does such work in the background.

mod calibration;
mod channel;
mod context;
mod device;
mod driver;
mod kernel;
mod pinned;
mod registrar;

pub use self::calibration::Trial;
pub(crate) use self::calibration::calibrate;
pub use self::channel::Method;
pub(crate) use self::context::Context;
pub(crate) use self::device::Device;
pub(crate) use self::pinned::{Pinned, Step};
pub(crate) use self::registrar::Registrar;
