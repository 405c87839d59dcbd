//! The models whose hits are stopped. A stop is in the control segment, so only a clear ends it.

use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::control::Memory;
use kvsidecar_protocol::messages::{Refusal, Selection};

use super::Store;

impl<M: Memory> Store<M> {
    pub fn stop_model_of(&mut self, client: ClientId) -> Result<(), Refusal> {
        let namespace = self.clients.get(client)?.entry.namespace;
        self.change_namespace(namespace, |entry| entry.is_stopped = true);
        Ok(())
    }

    /// Whether this client's model is stopped.
    pub fn is_stopped(&self, client: ClientId) -> bool {
        self.clients.get(client).is_ok_and(|client| self.namespaces[client.entry.namespace].entry.is_stopped)
    }

    pub fn stopped_models(&self) -> Vec<String> {
        let stopped = self.namespaces.iter().filter(|(_, record)| record.entry.is_stopped);
        let mut models: Vec<String> = stopped.map(|(_, record)| record.entry.name.model.clone()).collect();
        models.sort_unstable();
        models
    }

    /// Call it after the chunks have been cleared, so that no crash lifts a stop and leaves them.
    pub fn lift_stops(&mut self, cleared: &Selection) {
        let covered = self.namespaces.iter().filter(|(_, record)| cleared.covers(&record.entry.name));
        for slot in covered.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.change_namespace(slot, |entry| entry.is_stopped = false);
        }
    }
}
