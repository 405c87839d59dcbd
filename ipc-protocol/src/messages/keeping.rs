//! The requests that hold prefixes under names.

use serde::{Deserialize, Serialize};

use super::{Call, Count, Fate, MatchChain};
use crate::ClientId;

messages! {
    /// Holds a prefix under a name, beside those that the name has. Its chunks may be stored later. The reply counts
    /// the leading ones that are held now.
    Keep -> Count {
        /// The client that asks.
        pub client: ClientId,
        /// What `Unkeep` calls it.
        pub name: String,
        /// All that a hit of this whole chain needs is held.
        pub chain: MatchChain,
        /// The least time for which the name lasts from now. Without it, the name lasts until it is released.
        pub seconds: Option<f64>,
        /// Whose keys these are.
        #[serde(default)]
        pub tenant: String,
    }

    /// Ends a name, in every sidecar that shares a tier with this one.
    Unkeep -> Unkept {
        /// If given, the name ends only for this client's model.
        pub client: Option<ClientId>,
        /// The name that ends.
        pub name: String,
        /// If given, it ends only for this tenant.
        pub tenant: Option<String>,
        /// Whether its chunks are also removed, from the pools and the tiers.
        #[serde(default)]
        pub erase: bool,
    }
    /// The reply to `Unkeep`.
    #[derive(Default)]
    Unkept {
        /// False if nothing had that name.
        pub was_known: bool,
        /// The chunks that have left the pool.
        pub count: u64,
        /// For each tier, what an erasure does to its objects.
        pub fates: Vec<Fate>,
    }

    /// Asks what is kept.
    ListKept -> KeptList {}
    /// The reply to `ListKept`.
    KeptList {
        /// In the order of their names.
        pub names: Vec<KeptName>,
    }
}

/// What one tenant keeps of one model under one name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptName {
    /// The name.
    pub name: String,
    /// The model's name.
    pub model: String,
    /// Empty for none.
    pub tenant: String,
    /// All its chunks.
    pub chunks: u64,
    /// Those that this pool holds.
    pub held_chunks: u64,
    /// The room that those take.
    pub held_bytes: u64,
    /// Nil if it lasts until it is released.
    pub seconds_left: Option<f64>,
    /// Whether this sidecar holds it, or only knows of it from others.
    pub is_wanted: bool,
}
