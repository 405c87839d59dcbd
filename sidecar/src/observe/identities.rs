//! What clients have said that their keys are made from, and how engines of one model differ in it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvsidecar_protocol::messages::{Describe, Mismatch, Unshared};
use kvsidecar_protocol::{ClientId, Key, limits};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

const IDENTITIES: usize = 64;
/// These fields are no part of an identity. An engine adds them once it has hashed its files.
const LATER_FIELDS: [&str; 2] = ["files", "family"];
/// Of one pair of identities.
const FIELDS_SHOWN: usize = 8;
/// How long statistics show that an engine differs from one that has gone.
const NEWS: Duration = Duration::from_secs(3600);

/// How a client's keys count as tokens.
#[derive(Clone, Copy)]
pub(crate) struct Scale {
    pub chunk_tokens: u64,
    pub keys_per_chunk: usize,
    /// Whether a token counts as hit only once the client says that it has loaded it.
    pub tallies_loads: bool,
}

impl Scale {
    /// For a client that has not described itself.
    pub(crate) const UNKNOWN: Self = Self { chunk_tokens: 0, keys_per_chunk: 1, tallies_loads: false };
}

/// What an engine's keys are made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub model: String,
    pub root: Key,
    pub fields: BTreeMap<String, String>,
    /// Whose chunks the engine does not read, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unshared: Vec<String>,
}

impl Description {
    /// Whether the two were probably meant to share, as they have the same name or the same weights, and do not.
    /// Engines of one family try each other's chunks, and say themselves if they cannot share.
    pub(crate) fn is_rival_of(&self, other: &Self) -> bool {
        let has_same = |name| self.fields.get(name).is_some_and(|own| other.fields.get(name) == Some(own));
        self.root != other.root && (self.model == other.model || has_same("weights")) && !has_same("family")
    }

    /// Whether it may be able to read what the other has stored.
    pub(crate) fn may_read(&self, other: &Self) -> bool {
        let is_same =
            |own, theirs| self.fields.get(own).is_some_and(|own| other.fields.get(theirs) == Some(own));
        // Release 0.1 called the hash of the files `weights`, and its keys are still read.
        let has_same_files = is_same("family", "family") || is_same("files", "weights");
        let is_hashing = self.may_prove() && !self.fields.contains_key("files");
        self.root == other.root || has_same_files || is_hashing && self.model == other.model
    }

    /// Whether it reads other kinds of engine that have the same files, after a proof.
    fn may_prove(&self) -> bool {
        self.fields.get("share").is_some_and(|share| share == r#""proved""#)
    }

    pub(crate) fn mismatches(&self, earlier: &Self) -> Vec<Mismatch> {
        let mismatch = |field: &str, [earlier, later]: [Option<String>; 2]| Mismatch {
            model: self.model.clone(),
            field: field.to_owned(),
            earlier,
            later,
            ..Mismatch::default()
        };
        // What both have comes first: two kinds of engine have few fields in common, and those tell the most.
        let ours = &self.fields;
        let theirs = &earlier.fields;
        let differing: BTreeSet<_> = (ours.keys().chain(theirs.keys()))
            .filter(|&name| ours.get(name) != theirs.get(name) && !LATER_FIELDS.contains(&name.as_str()))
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

/// It outlives its clients: an engine that restarts with another setting misses for the same reason.
struct Identity {
    description: Description,
    clients: usize,
    /// When it first came. `None` once it has come back: it then finds its chunks, whoever else has been.
    new_at: Option<Instant>,
}

struct Client {
    scale: Scale,
    /// `None` if there was no room for its identity.
    root: Option<Key>,
    model: String,
    /// As it last gave them. Each rank of an engine may know only a part of the engine's reasons.
    unshared: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Identities {
    /// In the order in which they last got their first client.
    known: Vec<Identity>,
    clients: HashMap<ClientId, Client>,
    /// How those in use differ from other sidecars' engines, by the tier.
    elsewhere: BTreeMap<String, Vec<Mismatch>>,
    has_changed: bool,
}

impl Identities {
    pub(super) fn scale(&self, client: ClientId) -> Option<Scale> {
        self.clients.get(&client).map(|client| client.scale)
    }

    pub(crate) fn describe(&mut self, model: &str, request: Describe) {
        self.has_changed = true;
        let Describe { client, identity: root, chunk_tokens, keys_per_chunk, tallies_loads, .. } = request;
        let scale =
            Scale { chunk_tokens: chunk_tokens.into(), keys_per_chunk: keys_per_chunk.into(), tallies_loads };
        if let Some(same) = self.clients.get_mut(&client).filter(|same| same.root == Some(root)) {
            same.scale = scale;
            return self.update(model, request);
        }
        // An engine that changes its own identity, by switching an adapter for one, is not two engines.
        if let Some(own) = self.leave(client).filter(|&own| self.known[own].clients == 0) {
            self.known.remove(own);
        }
        let root = self.join(model, root, request.fields.clone()).then_some(root);
        self.clients.insert(client, Client { scale, root, model: model.to_owned(), unshared: Vec::new() });
        self.update(model, request);
    }

    pub(super) fn unshared(&self) -> Vec<Unshared> {
        let reasons = self.in_use().flat_map(|one| one.unshared.iter().map(|reason| (&one.model, reason)));
        let distinct: BTreeSet<_> = reasons.collect();
        distinct
            .into_iter()
            .map(|(model, reason)| Unshared { model: model.clone(), reason: reason.clone() })
            .collect()
    }

    pub(crate) fn forget(&mut self, client: ClientId) {
        self.has_changed |= self.leave(client).is_some();
    }

    /// Whether those in use may have changed since the last call.
    pub(crate) fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Each identity in use against the one before it. Every pair would be too many.
    pub(super) fn mismatches(&self) -> Vec<Mismatch> {
        let here = (0..self.known.len()).flat_map(|index| self.mismatches_of(index));
        here.chain(self.elsewhere.values().flatten().cloned()).collect()
    }

    pub(crate) fn in_use(&self) -> impl Iterator<Item = &Description> {
        self.known.iter().filter(|identity| identity.clients > 0).map(|identity| &identity.description)
    }

    /// Takes what the other sidecars of a tier have said of their engines, and logs the differences that are new.
    pub(crate) fn compare(&mut self, tier: &str, others: &[Description]) {
        let mut found: Vec<Mismatch> = Vec::new();
        for own in self.in_use() {
            let rivals = others.iter().filter(|other| own.is_rival_of(other));
            for mismatch in rivals.flat_map(|other| own.mismatches(other)) {
                let mismatch = Mismatch { tier: Some(tier.to_owned()), ..mismatch };
                if found.len() < IDENTITIES && !found.contains(&mismatch) {
                    found.push(mismatch);
                }
            }
        }
        let unless = self.in_use().map(proviso).max().unwrap_or_default();
        let known = self.elsewhere.remove(tier).unwrap_or_default();
        for mismatch in found.iter().filter(|mismatch| !known.contains(mismatch)) {
            let Mismatch { model, field, .. } = mismatch;
            let [there, here] = mismatch_values(mismatch);
            warn!(
                ?model,
                ?field,
                ?here,
                ?there,
                ?tier,
                "another pod's engine differs, so they share no chunks{unless}"
            );
        }
        self.elsewhere.insert(tier.to_owned(), found);
    }

    /// Takes what an engine has learned since it started.
    fn update(&mut self, model: &str, Describe { client, identity, mut fields, unshared, .. }: Describe) {
        let Some(index) = self.position(model, identity) else { return };
        let known = &mut self.known[index].description;
        known.fields.extend(LATER_FIELDS.into_iter().filter_map(|name| fields.remove_entry(name)));
        for reason in unshared.iter().filter(|reason| !known.unshared.contains(reason)) {
            info!(?model, ?reason, "an engine does not share");
        }
        self.clients.entry(client).and_modify(|client| client.unshared = unshared);
        self.gather_reasons(index);
    }

    /// An identity's reasons are those that its attached clients give now.
    fn gather_reasons(&mut self, index: usize) {
        let known = &mut self.known[index].description;
        let is_its = |client: &&Client| client.root == Some(known.root) && client.model == known.model;
        let clients = self.clients.values().filter(is_its);
        let reasons: BTreeSet<_> = clients.flat_map(|client| &client.unshared).collect();
        known.unshared = reasons.into_iter().take(limits::REASONS).cloned().collect();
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
        let description = Description { model: model.to_owned(), root, fields, unshared: Vec::new() };
        let unless = proviso(&description);
        self.known.push(Identity { description, clients: 1, new_at });
        for mismatch in self.mismatches_of(index) {
            let Mismatch { field, both_attached, .. } = &mismatch;
            let [earlier, later] = mismatch_values(&mismatch);
            warn!(
                ?model,
                ?field,
                ?earlier,
                ?later,
                both_attached,
                "two engines differ, so they share no chunks{unless}"
            );
        }
        true
    }

    /// Returns where the client's identity is.
    fn leave(&mut self, client: ClientId) -> Option<usize> {
        let Client { root, model, .. } = self.clients.remove(&client)?;
        let index = self.position(&model, root?)?;
        self.known[index].clients -= 1;
        self.gather_reasons(index);
        Some(index)
    }

    /// Against the latest before it with the same model, and one that is in use if there is any.
    fn mismatches_of(&self, index: usize) -> Vec<Mismatch> {
        let later = &self.known[index];
        let is_news = later.new_at.is_some_and(|at| at.elapsed() < NEWS);
        let rivals =
            self.known[..index].iter().filter(|earlier| later.description.is_rival_of(&earlier.description));
        let rival = rivals.max_by_key(|earlier| earlier.clients > 0);
        let rival = rival.filter(|earlier| later.clients > 0 && (earlier.clients > 0 || is_news));
        let Some(earlier) = rival else { return Vec::new() };
        let mismatches = later.description.mismatches(&earlier.description).into_iter();
        mismatches.map(|mismatch| Mismatch { both_attached: earlier.clients > 0, ..mismatch }).collect()
    }

    fn position(&self, model: &str, root: Key) -> Option<usize> {
        let is_it =
            |Identity { description, .. }: &Identity| description.root == root && description.model == model;
        self.known.iter().position(is_it)
    }
}

/// Engines describe themselves before they have read their files, so a rival may yet turn out to be none.
fn proviso(description: &Description) -> &'static str {
    if description.may_prove() { " unless they have the same files and pass a proof" } else { "" }
}

/// The earlier and the later one.
pub(crate) fn mismatch_values(mismatch: &Mismatch) -> [&str; 2] {
    [&mismatch.earlier, &mismatch.later].map(|value| value.as_deref().unwrap_or("(none)"))
}
