//! Registers the pool with the driver, a piece at a time, so that devices can read and write it directly.
//!
//! Registering while another thread captures a CUDA graph can fail the capture or hang. So what the pool has at
//! start-up is registered on the caller's thread. The rest is registered in the background, which is paused until
//! a call moves or lends bytes: an engine makes none before its first real step.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::attachment::Attachment;
use crate::cuda::Context;
use crate::error::Result;
use crate::session::{Notice, Session};

/// How long registration may delay an engine's start. 200 GiB take 5 to 21 s.
const AT_START_UP: Duration = Duration::from_secs(30);

impl Session {
    /// Registers what the pool has now, on this thread, and leaves the rest to the background. It first waits for
    /// the sidecar. If the device cannot be used, a notice says so.
    pub fn register(self: &Arc<Self>, ordinal: u16) -> Result<()> {
        let context = match Context::retain(ordinal) {
            Ok(context) => context,
            Err(fault) => {
                self.state().notify(Notice::NotRegistered(fault.to_string()));
                return Ok(());
            }
        };
        self.follow_pool(&context)?;
        let attachment = self.attachment(self.deadline())?;
        let end = Instant::now() + AT_START_UP;
        while Instant::now() < end && self.register_piece(&context, &attachment) {}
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
    pub(crate) fn follow_pool(self: &Arc<Self>, context: &Arc<Context>) -> Result<()> {
        let session = self.clone();
        let context = context.clone();
        self.devices.registrar.start(move || session.register_in_background(&context))
    }

    fn register_in_background(&self, context: &Arc<Context>) {
        while self.devices.registrar.begin_turn() {
            let attachment = self.state().attachment.clone();
            if let Some(attachment) = attachment {
                self.register_piece(context, &attachment);
            }
            // An earlier mapping is unregistered when it is dropped, which must wait for a turn too.
            self.devices.drop_unused_mappings();
            self.devices.registrar.end_turn();
        }
    }

    fn register_piece(&self, context: &Arc<Context>, attachment: &Arc<Attachment>) -> bool {
        self.devices.keep_mapped(attachment);
        let extended = attachment.pinned.extend(context, attachment.data.bytes(), attachment.usable_bytes());
        extended.unwrap_or_else(|fault| {
            self.state().notify(Notice::NotRegistered(fault.to_string()));
            false
        })
    }
}
