//! The name of a scope, and the digests by which an erasure selects it. The digests are stored, so they never change.

use kvsidecar_protocol::Timestamp;
use kvsidecar_protocol::messages::Selection;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Stands for all scopes, for a model's name, weights or files, or for a tenant. It gives no name away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Selector(pub u64);

impl Selector {
    pub(crate) const ALL: Self = Self(1);

    /// Stored formats have 0 for none.
    pub(crate) fn from_word(word: u64) -> Option<Self> {
        (word != 0).then_some(Self(word))
    }

    pub(crate) fn to_word(selector: Option<Self>) -> u64 {
        selector.map_or(0, |selector| selector.0)
    }

    pub(crate) fn of(selection: &Selection) -> Self {
        match selection {
            Selection::All => Self::ALL,
            Selection::Model(model) => Self::named("model", model),
            Selection::Tenant(tenant) => Self::named("tenant", tenant),
        }
    }

    /// For the checksum that an engine gives of its weights.
    pub(crate) fn of_weights(checksum: &str) -> Self {
        Self::named("weights", checksum)
    }

    /// For the hash of the files that it has loaded them from.
    pub(crate) fn of_files(hash: &str) -> Self {
        Self::named("files", hash)
    }

    /// For the chunks under a model's name whose weights are not known.
    pub(crate) fn of_unknown_weights(model: &str) -> Self {
        Self::named("unknown", model)
    }

    fn named(kind: &str, name: &str) -> Self {
        Self(digest(kind, name.as_bytes()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScopeName {
    model: String,
    weights: Option<Selector>,
    files: Option<Selector>,
    tenant: String,
    selectors: [Selector; 4],
}

impl ScopeName {
    /// An empty tenant is none.
    pub(crate) fn new(model: &str, weights: Option<Selector>, tenant: &str) -> Self {
        let selectors = [
            Selector::ALL,
            Selector::named("model", model),
            weights.unwrap_or_else(|| Selector::of_unknown_weights(model)),
            Selector::named("tenant", tenant),
        ];
        Self { model: model.to_owned(), weights, files: None, tenant: tenant.to_owned(), selectors }
    }

    pub(crate) fn with_files(self, files: Option<Selector>) -> Self {
        Self { files, ..self }
    }

    pub(crate) fn with_tenant(&self, tenant: &str) -> Self {
        Self::new(&self.model, self.weights, tenant).with_files(self.files)
    }

    pub(crate) fn model(&self) -> &str {
        &self.model
    }

    pub(crate) fn weights(&self) -> Option<Selector> {
        self.weights
    }

    pub(crate) fn files(&self) -> Option<Selector> {
        self.files
    }

    pub(crate) fn tenant(&self) -> &str {
        &self.tenant
    }

    /// An erasure of any of these covers the scope.
    pub(crate) fn selectors(&self) -> impl Iterator<Item = Selector> + use<> {
        self.selectors.into_iter().chain(self.files)
    }

    /// What the model is under any name.
    pub(crate) fn contents(&self) -> impl Iterator<Item = Selector> + use<> {
        self.weights.into_iter().chain(self.files)
    }

    /// Those, and its name where the weights were not recorded.
    pub(crate) fn aliases(&self) -> impl Iterator<Item = Selector> + use<> {
        self.contents().chain([Selector::of_unknown_weights(&self.model)])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Reach {
    /// Only this sidecar knows of it.
    Local,
    /// The notes of the shared tiers carry it to every sidecar.
    Shared,
    /// The same, but it comes from a note of format 1, whose writers go by the time.
    Timed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Erasure {
    pub selector: Selector,
    /// No two erasures have the same.
    pub id: u64,
    /// By its maker's clock. It decides only for objects whose writers could not have heard of the erasure.
    pub time: Timestamp,
    pub reach: Reach,
}

impl Erasure {
    /// Equal arguments give the same erasure. `nonce` tells apart those that are made at one time.
    pub(crate) fn new(selector: Selector, time: Timestamp, reach: Reach, nonce: u64) -> Self {
        let id = digest("erasure", [selector.0, time.0, nonce].map(u64::to_le_bytes).as_flattened());
        Self { selector, id, time, reach }
    }
}

pub(crate) fn digest(kind: &str, bytes: &[u8]) -> u64 {
    let digest = Sha256::new().chain_update(kind).chain_update([0]).chain_update(bytes).finalize();
    u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes"))
}
