//! Copies between a CUDA device and the pool. The pool is registered with the driver, so the device reads and
//! writes it directly, on a stream of its own that runs beside the engine's kernels.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Mutex;

use kvsidecar_protocol::PIECE_BYTES;

use super::driver::{CopyAttributes, Driver, Handle};
use super::{Direction, Move};
use crate::attachment::Attachment;
use crate::error::Result;
use crate::mapping::Mapping;

const REGISTER_PORTABLE: u32 = 1;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const ACCESS_IN_STREAM_ORDER: c_int = 1;

/// A device's primary context, which is the one that torch uses.
struct Context {
    driver: &'static Driver,
    device: c_int,
    handle: Handle,
}

impl Context {
    fn retain(ordinal: u16) -> Result<Self> {
        let (driver, mut device, mut handle) = (Driver::get()?, 0, 0);
        // SAFETY: these calls only fill in the locals.
        unsafe {
            driver.init(0)?;
            driver.device(&mut device, ordinal.into())?;
            driver.retain_context(&mut handle, device)?;
        }
        Ok(Self { driver, device, handle })
    }

    fn enter<T>(&self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained, and is popped below.
        unsafe { self.driver.push_context(self.handle) }?;
        let outcome = work(self.driver);
        // SAFETY: it was pushed above.
        unsafe { self.driver.pop_context(&mut 0) }?;
        outcome
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it pairs with the retain.
        let _ = unsafe { self.driver.release_context(self.device) };
    }
}

#[derive(Default)]
struct Registered {
    context: Option<Context>,
    /// The addresses at which the registered pieces start and end, in order.
    bounds: Vec<usize>,
}

/// The leading part of the pool that the driver has pinned.
#[derive(Default)]
pub struct Registration(Mutex<Registered>);

impl Registration {
    /// Registers the first `needed` bytes or more, but none past `usable`. Returns the pieces' bounds.
    pub fn extend(&self, device: u16, pool: &Mapping, needed: u64, usable: u64) -> Result<Vec<usize>> {
        let Registered { context, bounds } = &mut *self.0.lock().unwrap();
        let base = pool.address(0, 0).expect("a mapping has a start");
        let context = match context {
            Some(context) => context,
            None => context.insert(Context::retain(device)?),
        };
        if bounds.is_empty() {
            bounds.push(base);
        }
        loop {
            let done = (bounds[bounds.len() - 1] - base) as u64;
            if done >= needed {
                return Ok(bounds.clone());
            }
            let end = (done + 1).next_multiple_of(PIECE_BYTES).min(usable.max(needed));
            // SAFETY: the range is mapped, and is unregistered before it is unmapped.
            context.enter(|driver| unsafe {
                driver.register(base + done as usize, (end - done) as usize, REGISTER_PORTABLE)
            })?;
            bounds.push(base + end as usize);
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        for piece in self.bounds.windows(2) {
            // SAFETY: the piece was registered, and no copy is in flight.
            self.context
                .as_ref()
                .map(|context| context.enter(|driver| unsafe { driver.unregister(piece[0]) }));
        }
    }
}

/// Starts after the work that is now on `after`, and waits for this copy alone.
pub fn copy(
    device: u16,
    after: Handle,
    moves: Vec<Move>,
    direction: Direction,
    attachment: &Attachment,
) -> Result<()> {
    let Some(end) = moves.iter().map(|piece| piece.pool + piece.length).max() else { return Ok(()) };
    let base = attachment.data.address(0, 0).expect("a mapping has a start");
    let needed = ((end - base) as u64).next_multiple_of(4096);
    let bounds =
        attachment.registration.extend(device, &attachment.data, needed, attachment.usable_bytes())?;

    let (mut sources, mut destinations, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
    for mut rest in moves {
        // One copy cannot span two registrations.
        while rest.length > 0 {
            let piece =
                rest.split_off(bounds[bounds.partition_point(|&bound| bound <= rest.pool)] - rest.pool);
            let (from, to) = piece.ends(direction);
            sources.push(from);
            destinations.push(to);
            lengths.push(piece.length);
        }
    }

    // SAFETY: both ends of every copy stay allocated until the stream has been synchronised, which happens
    // even if a call fails; the stream and the event are this function's own.
    Context::retain(device)?.enter(|driver| unsafe {
        let (mut stream, mut event) = (0, 0);
        driver.create_stream(&mut stream, STREAM_NON_BLOCKING)?;
        let ordered = driver.create_event(&mut event, EVENT_DISABLE_TIMING).and_then(|()| {
            let waiting =
                driver.record_event(event, after).and_then(|()| driver.wait_for_event(stream, event, 0));
            waiting.and(driver.destroy_event(event))
        });
        let queued = ordered.and_then(|()| enqueue(driver, stream, &sources, &destinations, &lengths));
        queued.and(driver.synchronize(stream)).and(driver.destroy_stream(stream))
    })
}

/// One call for all the pieces where the driver has one: a chunk of a large model has thousands.
unsafe fn enqueue(
    driver: &Driver,
    stream: Handle,
    from: &[Handle],
    to: &[Handle],
    lengths: &[usize],
) -> Result<()> {
    let attributes =
        CopyAttributes { source_access_order: ACCESS_IN_STREAM_ORDER, location_hints: [0; 4], flags: 0 };
    let (sources, destinations, sizes, count) = (from.as_ptr(), to.as_ptr(), lengths.as_ptr(), lengths.len());
    // SAFETY: the three lists have `count` items, and the caller vouches for the addresses in them.
    unsafe {
        let status = match (driver.batch_in_13, driver.batch_in_12) {
            (Some(batch), _) => batch(destinations, sources, sizes, count, &attributes, &0, 1, stream),
            (None, Some(batch)) => {
                batch(destinations, sources, sizes, count, &attributes, &0, 1, &mut 0, stream)
            }
            (None, None) => {
                return (0..count).try_for_each(|at| driver.copy(to[at], from[at], lengths[at], stream));
            }
        };
        driver.check("cuMemcpyBatchAsync", status)
    }
}
