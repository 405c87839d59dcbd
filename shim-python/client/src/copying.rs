//! The one copy between a caller's memory and the pool, which goes to the host's loops or to a device.

use std::sync::Arc;

use crate::attachment::Attachment;
use crate::buffer::Batch;
use crate::copy::{Plan, host};
use crate::cuda::{self, Method, Trial};
use crate::error::Result;
use crate::registration::Restraint;
use crate::session::Session;

impl Session {
    /// Chooses among `methods` for each device of the batch, whose buffers nothing else may use meanwhile. A device on
    /// which none is right copies nothing from then on.
    pub fn calibrate(&self, batch: &Batch, methods: &[Method]) -> Result<Vec<Trial>> {
        self.devices.wait_for_events(batch)?;
        cuda::calibrate(batch, methods, |ordinal| self.devices.get(ordinal))
    }

    /// What each transfer does first, on its caller's thread.
    pub(crate) fn begin_transfer(self: &Arc<Self>, batch: &Batch) -> Result<()> {
        for ordinal in batch.devices() {
            let device = self.devices.get(ordinal)?;
            device.check()?;
            self.follow_pool(&device.context, Restraint::default())?;
        }
        for event in &batch.after {
            self.devices.get(event.device)?;
        }
        self.devices.registrar.resume();
        Ok(())
    }

    /// Returns when every byte has arrived. After a fault none is in flight, unless that is `Fault::Stuck`.
    pub(crate) fn copy(&self, plan: &Plan, batch: &Batch, attachment: &Attachment) -> Result<()> {
        if plan.rows.is_empty() {
            return Ok(());
        }
        self.devices.wait_for_events(batch)?;
        for (route, rows) in &plan.rows {
            match route.device {
                None => host::copy(plan.moves(rows), plan.direction, self.options.copy_threads),
                Some(ordinal) => self.devices.get(ordinal)?.copy(plan, rows, &attachment.pinned)?,
            }
        }
        Ok(())
    }
}
