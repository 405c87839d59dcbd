//! What clients have said that their keys are made from, and how engines with one model name differ in it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvsidecar_protocol::messages::{Describe, Mismatch};
use kvsidecar_protocol::{ClientId, Key};
use tracing::warn;

const IDENTITIES: usize = 64;
/// Of one pair of identities.
const FIELDS_SHOWN: usize = 8;
/// How long statistics show that an engine differs from one that has gone.
const NEWS: Duration = Duration::from_secs(3600);

/// How a client's keys count as tokens.
#[derive(Clone, Copy)]
pub struct Scale {
    pub chunk_tokens: u64,
    pub keys_per_chunk: usize,
    /// Whether a token counts as hit only once the client says that it has loaded it.
    pub tallies_loads: bool,
}

impl Scale {
    /// For a client that has not described itself.
    pub const UNKNOWN: Self = Self { chunk_tokens: 0, keys_per_chunk: 1, tallies_loads: false };
}

/// It outlives its clients: an engine that restarts with another setting misses for the same reason.
struct Identity {
    model: String,
    root: Key,
    fields: BTreeMap<String, String>,
    clients: usize,
    /// When it first came. `None` once it has come back: it then finds its chunks, whoever else has been.
    new_at: Option<Instant>,
}

impl Identity {
    fn mismatches(&self, earlier: &Self) -> Vec<Mismatch> {
        let mismatch = |field: &str, values: [Option<String>; 2]| {
            let [earlier_value, later] = values;
            let (model, field, both_attached) = (self.model.clone(), field.to_owned(), earlier.clients > 0);
            Mismatch { model, field, earlier: earlier_value, later, both_attached }
        };
        // What both have comes first: two kinds of engine have few fields in common, and those tell the most.
        let (ours, theirs) = (&self.fields, &earlier.fields);
        let differing: BTreeSet<_> = (ours.keys().chain(theirs.keys()))
            .filter(|&name| ours.get(name) != theirs.get(name))
            .map(|name| (ours.contains_key(name) != theirs.contains_key(name), name))
            .collect();
        if differing.is_empty() {
            return vec![mismatch("identity", [earlier, self].map(|one| Some(format!("{:?}", one.root))))];
        }
        let shown = differing.into_iter().take(FIELDS_SHOWN);
        shown
            .map(|(_, name)| mismatch(name, [theirs, ours].map(|fields| fields.get(name).cloned())))
            .collect()
    }
}

struct Client {
    scale: Scale,
    /// `None` if there was no room for its identity.
    root: Option<Key>,
    model: String,
}

#[derive(Default)]
pub struct Identities {
    /// In the order in which they last got their first client.
    known: Vec<Identity>,
    clients: HashMap<ClientId, Client>,
}

impl Identities {
    pub(super) fn scale(&self, client: ClientId) -> Option<Scale> {
        self.clients.get(&client).map(|client| client.scale)
    }

    pub fn describe(&mut self, model: &str, request: Describe) {
        let Describe { client, identity: root, fields, chunk_tokens, keys_per_chunk, tallies_loads } =
            request;
        let scale =
            Scale { chunk_tokens: chunk_tokens.into(), keys_per_chunk: keys_per_chunk.into(), tallies_loads };
        if let Some(same) = self.clients.get_mut(&client).filter(|same| same.root == Some(root)) {
            same.scale = scale;
            return;
        }
        // An engine that changes its own identity, by switching an adapter for one, is not two engines.
        if let Some(own) = self.leave(client).filter(|&own| self.known[own].clients == 0) {
            self.known.remove(own);
        }
        let root = self.join(model, root, fields).then_some(root);
        self.clients.insert(client, Client { scale, root, model: model.to_owned() });
    }

    pub fn forget(&mut self, client: ClientId) {
        self.leave(client);
    }

    /// Each identity in use against the one before it. Every pair would be too many.
    pub(super) fn mismatches(&self) -> Vec<Mismatch> {
        (0..self.known.len()).flat_map(|index| self.mismatches_of(index)).collect()
    }

    /// False if there is no room.
    fn join(&mut self, model: &str, root: Key, fields: BTreeMap<String, String>) -> bool {
        let known = self.position(model, root);
        if let Some(shared) = known.filter(|&index| self.known[index].clients > 0) {
            self.known[shared].clients += 1;
            return true;
        }
        if known.is_some() || self.known.len() == IDENTITIES {
            let unused = known.or_else(|| self.known.iter().position(|identity| identity.clients == 0));
            let Some(unused) = unused else { return false };
            self.known.remove(unused);
        }
        let index = self.known.len();
        let new_at = known.is_none().then(Instant::now);
        self.known.push(Identity { model: model.to_owned(), root, fields, clients: 1, new_at });
        for Mismatch { field, earlier, later, both_attached, .. } in self.mismatches_of(index) {
            let [earlier, later] = [earlier, later].map(|value| value.unwrap_or_else(|| "(none)".into()));
            warn!(
                ?model,
                ?field,
                ?earlier,
                ?later,
                both_attached,
                "two engines differ, so they share no chunks"
            );
        }
        true
    }

    /// Returns where the client's identity is.
    fn leave(&mut self, client: ClientId) -> Option<usize> {
        let Client { root, model, .. } = self.clients.remove(&client)?;
        let index = self.position(&model, root?)?;
        self.known[index].clients -= 1;
        Some(index)
    }

    /// Against the latest before it with the same model, and one that is in use if there is any.
    fn mismatches_of(&self, index: usize) -> Vec<Mismatch> {
        let later = &self.known[index];
        let is_news = later.new_at.is_some_and(|at| at.elapsed() < NEWS);
        let rivals = self.known[..index].iter().filter(|earlier| earlier.model == later.model);
        let rival = rivals.max_by_key(|earlier| earlier.clients > 0);
        let rival = rival.filter(|earlier| later.clients > 0 && (earlier.clients > 0 || is_news));
        rival.map(|earlier| later.mismatches(earlier)).unwrap_or_default()
    }

    fn position(&self, model: &str, root: Key) -> Option<usize> {
        self.known.iter().position(|identity| identity.root == root && identity.model == model)
    }
}
