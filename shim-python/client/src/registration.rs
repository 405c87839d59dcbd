//! Registers the pool with the driver, a piece at a time, so that devices can read and write it directly.
//!
//! Registering holds up the process's other calls to the driver, and can fail the capture of a CUDA graph. So it
//! is done at start-up, on the caller's thread. What is left is registered in the background, which is paused until
//! a call moves or lends bytes: an engine makes none before its first real step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::attachment::Attachment;
use crate::cuda::{Context, Step};
use crate::error::Result;
use crate::session::{Notice, Session};

/// How long registration may delay an engine's start. Eight ranks that register 200 GiB in turns take 170 s.
const AT_START_UP: Duration = Duration::from_secs(300);
const GROWTH_POLL: Duration = Duration::from_millis(10);

/// What registration must leave to the engine.
#[derive(Clone, Copy)]
pub struct Restraint {
    /// The device's memory that the engine will come to use, of what is free now.
    pub promised_bytes: u64,
    /// Whether the caller gives spans of the pool to the driver itself. A span must then lie within one
    /// registration, so that even the background's are large.
    pub copies_spans: bool,
}

impl Restraint {
    /// Half of the margin that vLLM leaves on a device.
    const SPARE_BYTES: u64 = 256 << 20;

    fn step(self, is_large: bool) -> Step {
        Step { is_large: is_large || self.copies_spans, floor_bytes: self.promised_bytes + Self::SPARE_BYTES }
    }
}

impl Default for Restraint {
    fn default() -> Self {
        Self { promised_bytes: 0, copies_spans: true }
    }
}

impl Session {
    /// Registers the pool on this thread, and waits for one that is still growing. It first waits for the sidecar.
    /// A notice says what it cost, or why the device cannot be used.
    pub fn register(self: &Arc<Self>, ordinal: u16, restraint: Restraint) -> Result<()> {
        let context = match Context::retain(ordinal) {
            Ok(context) => context,
            Err(fault) => {
                self.state().notify(Notice::NotRegistered(fault.to_string()));
                return Ok(());
            }
        };
        self.follow_pool(&context, restraint)?;
        let attachment = self.attachment(self.deadline())?;
        let (start, free_before) = (Instant::now(), context.free_bytes()?);
        let mut usable_bytes = attachment.usable_bytes();
        let mut patience = self.deadline();
        while !attachment.pinned.has_ended(attachment.data.bytes()) && start.elapsed() < AT_START_UP {
            let has_registered = self.register_piece(&context, &attachment, restraint.step(true));
            if has_registered || attachment.usable_bytes() > usable_bytes {
                usable_bytes = attachment.usable_bytes();
                patience = self.deadline();
            } else if Instant::now() > patience {
                break;
            }
            if !has_registered {
                std::thread::sleep(GROWTH_POLL);
            }
        }
        let device_bytes = free_before.saturating_sub(context.free_bytes()?);
        let (bytes, pool_bytes) = (attachment.pinned.bytes(), attachment.data.bytes());
        if bytes > 0 {
            self.state().notify(Notice::Registered {
                bytes,
                pool_bytes,
                time: start.elapsed(),
                device_bytes,
            });
        }
        Ok(())
    }

    /// Returns once nothing is being registered. Nothing is until the next call that moves or lends bytes.
    pub fn pause_registration(&self) -> Result<()> {
        self.devices.registrar.pause(self.devices.timeout())
    }

    /// How many of the pool's bytes devices can reach directly.
    pub fn registered_bytes(&self) -> u64 {
        self.state().attachment.as_ref().map_or(0, |attachment| attachment.pinned.bytes())
    }

    /// Starts the background thread, unless it has been started.
    pub(crate) fn follow_pool(self: &Arc<Self>, context: &Arc<Context>, restraint: Restraint) -> Result<()> {
        let session = self.clone();
        let context = context.clone();
        self.devices.registrar.start(move || session.register_in_background(&context, restraint.step(false)))
    }

    fn register_in_background(&self, context: &Arc<Context>, step: Step) {
        while self.devices.registrar.begin_turn() {
            let start = Instant::now();
            let attachment = self.state().attachment.clone();
            let has_registered = attachment.is_some_and(|it| self.register_piece(context, &it, step));
            // An earlier mapping is unregistered when it is dropped, which must wait for a turn too.
            self.devices.drop_unused_mappings();
            self.devices.registrar.end_turn(has_registered.then(|| start.elapsed()));
        }
    }

    fn register_piece(&self, context: &Arc<Context>, attachment: &Arc<Attachment>, step: Step) -> bool {
        self.devices.keep_mapped(attachment);
        let extended =
            attachment.pinned.extend(context, step, attachment.data.bytes(), attachment.usable_bytes());
        extended.unwrap_or_else(|fault| {
            self.state().notify(Notice::NotRegistered(fault.to_string()));
            false
        })
    }
}
