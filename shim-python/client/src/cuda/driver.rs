//! The few calls of the CUDA driver that copies need. It is loaded on first use, so the package builds and
//! imports without it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::error::{Fault, Result};

/// A context, stream or event; also an address on the host or a device.
pub(super) type Handle = usize;
type Status = c_int;

pub(super) const HOST_PORTABLE: c_uint = 1;
pub(super) const HOST_DEVICE_MAP: c_uint = 2;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CAPTURE_MODE_RELAXED: c_int = 2;
pub(super) const ACCESS_IN_STREAM_ORDER: c_int = 1;
pub(super) const ACCESS_ANY: c_int = 3;
pub(super) const MULTIPROCESSOR_COUNT: c_int = 16;
const NOT_READY: Status = 600;

/// `CUmemcpyAttributes`.
#[repr(C)]
struct CopyAttributes {
    source_access_order: c_int,
    location_hints: [c_int; 4],
    flags: c_uint,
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
        pub(super) struct Driver {
            $($name: unsafe extern "C" fn($($kind),*) -> Status,)*
            /// From CUDA 12.8 on.
            batch_in_12: Option<BatchIn12>,
            batch_in_13: Option<BatchIn13>,
            query_stream: unsafe extern "C" fn(Handle) -> Status,
            query_event: unsafe extern "C" fn(Handle) -> Status,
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
                        query_stream: *library.get(b"cuStreamQuery")?,
                        query_event: *library.get(b"cuEventQuery")?,
                        error_name: *library.get(b"cuGetErrorName")?,
                        _library: library,
                    })
                }
            }

            $(#[allow(clippy::too_many_arguments)]
            pub(super) unsafe fn $name(&self, $($argument: $kind),*) -> Result<()> {
                // SAFETY: the caller keeps to the driver's contract for this call.
                self.check($symbol, unsafe { (self.$name)($($argument),*) })
            })*
        }
    };
}

driver! {
    init = "cuInit" (flags: c_uint);
    device = "cuDeviceGet" (device: &mut c_int, ordinal: c_int);
    attribute = "cuDeviceGetAttribute" (value: &mut c_int, attribute: c_int, device: c_int);
    memory = "cuMemGetInfo_v2" (free: &mut usize, total: &mut usize);
    retain_context = "cuDevicePrimaryCtxRetain" (context: &mut Handle, device: c_int);
    release_context = "cuDevicePrimaryCtxRelease_v2" (device: c_int);
    push_context = "cuCtxPushCurrent_v2" (context: Handle);
    pop_context = "cuCtxPopCurrent_v2" (context: &mut Handle);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode" (mode: &mut c_int);
    register = "cuMemHostRegister_v2" (address: Handle, length: usize, flags: c_uint);
    unregister = "cuMemHostUnregister" (address: Handle);
    device_address = "cuMemHostGetDevicePointer_v2" (on_device: &mut Handle, address: Handle, flags: c_uint);
    allocate_host = "cuMemHostAlloc" (address: &mut Handle, length: usize, flags: c_uint);
    free_host = "cuMemFreeHost" (address: Handle);
    allocate = "cuMemAlloc_v2" (address: &mut Handle, length: usize);
    free = "cuMemFree_v2" (address: Handle);
    create_stream = "cuStreamCreate" (stream: &mut Handle, flags: c_uint);
    destroy_stream = "cuStreamDestroy_v2" (stream: Handle);
    copy = "cuMemcpyAsync" (to: Handle, from: Handle, length: usize, stream: Handle);
    load_module = "cuModuleLoadData" (module: &mut Handle, image: *const u8);
    unload_module = "cuModuleUnload" (module: Handle);
    function = "cuModuleGetFunction" (function: &mut Handle, module: Handle, name: *const c_char);
    launch = "cuLaunchKernel" (
        function: Handle,
        blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint,
        shared_bytes: c_uint, stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
}

impl Driver {
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<std::result::Result<Driver, String>> = OnceLock::new();
        let driver = DRIVER
            .get_or_init(|| Self::load().map_err(|error| format!("cannot load the CUDA driver: {error}")));
        driver.as_ref().map_err(|error| Fault::Device(error.clone()))
    }

    pub(super) fn has_batches(&self) -> bool {
        self.batch_in_12.is_some() || self.batch_in_13.is_some()
    }

    /// Queues a copy for each item of the three lists.
    pub(super) unsafe fn copy_batch(
        &self,
        to: &[Handle],
        from: &[Handle],
        lengths: &[usize],
        source_access_order: c_int,
        stream: Handle,
    ) -> Result<()> {
        let count = lengths.len();
        assert!(to.len() == count && from.len() == count);
        let attributes = CopyAttributes { source_access_order, location_hints: [0; 4], flags: 0 };
        // SAFETY: the lists have `count` items, and the caller vouches for the addresses in them.
        let status = unsafe {
            if let Some(batch) = self.batch_in_13 {
                batch(to.as_ptr(), from.as_ptr(), lengths.as_ptr(), count, &attributes, &0, 1, stream)
            } else if let Some(batch) = self.batch_in_12 {
                batch(to.as_ptr(), from.as_ptr(), lengths.as_ptr(), count, &attributes, &0, 1, &mut 0, stream)
            } else {
                return Err(Fault::Device("the driver is older than CUDA 12.8".into()));
            }
        };
        self.check("cuMemcpyBatchAsync", status)
    }

    pub(super) unsafe fn is_idle(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        self.is_ready("cuStreamQuery", unsafe { (self.query_stream)(stream) })
    }

    pub(super) unsafe fn has_happened(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        self.is_ready("cuEventQuery", unsafe { (self.query_event)(event) })
    }

    fn is_ready(&self, call: &str, status: Status) -> Result<bool> {
        if status == NOT_READY { Ok(false) } else { self.check(call, status).map(|()| true) }
    }

    fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: on success the driver points `name` at a static string.
        let name = unsafe { ((self.error_name)(status, &mut name) == 0).then(|| CStr::from_ptr(name)) };
        Err(Fault::Device(format!("{call} failed with CUDA error {status} {:?}", name.unwrap_or_default())))
    }
}
