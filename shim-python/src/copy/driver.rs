//! The few calls of the CUDA driver that copies need. It is loaded on first use, so the package builds and
//! imports without it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

use crate::error::{Fault, Result};

/// A context, stream or event; also an address on the host or a device.
pub type Handle = usize;
type Status = c_int;

/// `CUmemcpyAttributes`.
#[repr(C)]
pub struct CopyAttributes {
    pub source_access_order: c_int,
    pub location_hints: [c_int; 4],
    pub flags: c_uint,
}

type BatchIn12 = unsafe extern "C" fn(
    *const Handle,
    *const Handle,
    *const usize,
    usize,
    *const CopyAttributes,
    *const usize,
    usize,
    *mut usize,
    Handle,
) -> Status;
type BatchIn13 = unsafe extern "C" fn(
    *const Handle,
    *const Handle,
    *const usize,
    usize,
    *const CopyAttributes,
    *const usize,
    usize,
    Handle,
) -> Status;

macro_rules! driver {
    ($($name:ident = $symbol:literal ($($argument:ident: $kind:ty),*);)*) => {
        pub struct Driver {
            $($name: unsafe extern "C" fn($($kind),*) -> Status,)*
            /// From CUDA 12.8 on.
            pub batch_in_12: Option<BatchIn12>,
            pub batch_in_13: Option<BatchIn13>,
            error_name: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
            _library: Library,
        }

        impl Driver {
            fn load() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of `cuda.h`, and the library is never unloaded.
                unsafe {
                    let library = Library::new("libcuda.so.1")?;
                    Ok(Self {
                        $($name: *library.get($symbol.as_bytes())?,)*
                        batch_in_12: library.get(b"cuMemcpyBatchAsync").ok().map(|symbol| *symbol),
                        batch_in_13: library.get(b"cuMemcpyBatchAsync_v2").ok().map(|symbol| *symbol),
                        error_name: *library.get(b"cuGetErrorName")?,
                        _library: library,
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $kind),*) -> Result<()> {
                // SAFETY: the caller keeps to the driver's contract for this call.
                self.check($symbol, unsafe { (self.$name)($($argument),*) })
            })*
        }
    };
}

driver! {
    init = "cuInit" (flags: c_uint);
    device = "cuDeviceGet" (device: &mut c_int, ordinal: c_int);
    retain_context = "cuDevicePrimaryCtxRetain" (context: &mut Handle, device: c_int);
    release_context = "cuDevicePrimaryCtxRelease_v2" (device: c_int);
    push_context = "cuCtxPushCurrent_v2" (context: Handle);
    pop_context = "cuCtxPopCurrent_v2" (context: &mut Handle);
    register = "cuMemHostRegister_v2" (address: Handle, length: usize, flags: c_uint);
    unregister = "cuMemHostUnregister" (address: Handle);
    create_stream = "cuStreamCreate" (stream: &mut Handle, flags: c_uint);
    destroy_stream = "cuStreamDestroy_v2" (stream: Handle);
    wait_for_event = "cuStreamWaitEvent" (stream: Handle, event: Handle, flags: c_uint);
    synchronize = "cuStreamSynchronize" (stream: Handle);
    create_event = "cuEventCreate" (event: &mut Handle, flags: c_uint);
    destroy_event = "cuEventDestroy_v2" (event: Handle);
    record_event = "cuEventRecord" (event: Handle, stream: Handle);
    copy = "cuMemcpyAsync" (to: Handle, from: Handle, length: usize, stream: Handle);
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<std::result::Result<Driver, String>> = OnceLock::new();
        let driver = DRIVER
            .get_or_init(|| Self::load().map_err(|error| format!("cannot load the CUDA driver: {error}")));
        driver.as_ref().map_err(|error| Fault::Device(error.clone()))
    }

    pub fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: on success the driver points `name` at a static string.
        let name = unsafe { ((self.error_name)(status, &mut name) == 0).then(|| CStr::from_ptr(name)) };
        Err(Fault::Device(format!("{call} failed with CUDA error {status} {:?}", name.unwrap_or_default())))
    }
}
