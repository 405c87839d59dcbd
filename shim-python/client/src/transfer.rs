//! Transfers that run beside their caller. Loads and saves have threads of their own, so neither waits for the
//! other, and saves run in the order in which they were submitted.

use std::sync::Arc;

use kvsidecar_protocol::Key;

use crate::buffer::Batch;
use crate::chain::Chain;
use crate::error::Result;
use crate::lane::Transfer;
use crate::session::Session;

impl Session {
    /// Starts a `put`, and does not wait.
    pub fn submit_put(self: &Arc<Self>, chain: Chain, batch: Batch) -> Result<Transfer> {
        batch.check_storable()?;
        let begun = self.begin_transfer(&batch);
        let session = self.clone();
        self.saves.submit(Box::new(move || begun.and_then(|()| session.save(&chain, &batch))))
    }

    /// Starts a `get_into`, and does not wait.
    pub fn submit_get(
        self: &Arc<Self>,
        keys: Vec<Key>,
        part: u16,
        tenant: String,
        batch: Batch,
    ) -> Result<Transfer> {
        let begun = self.begin_transfer(&batch);
        let session = self.clone();
        self.loads.submit(Box::new(move || begun.and_then(|()| session.load(&keys, part, &tenant, &batch))))
    }
}
