//! The sidecar's own requests, each beside its reply. `docs/internals/protocol.md` describes them for client authors.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::explaining::*;
pub use self::keeping::*;
pub use self::statistics::*;
use crate::{ClientId, Extent, Generation, HoldId, Key, LayoutId, Namespace};

/// A request, and what answers it unless it is refused.
pub trait Call: Serialize {
    /// The message that answers it.
    type Reply: DeserializeOwned;
}

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident $(-> $reply:ty)? { $($fields:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "type")]
        pub struct $name { $($fields)* }
        $(impl Call for $name { type Reply = $reply; })?
    )*};
}

mod explaining;
mod keeping;
mod statistics;

messages! {
    /// Asks where the pool is. Any `version` is answered with the sidecar's own.
    Hello -> Welcome {
        /// The client's `PROTOCOL_VERSION`.
        pub version: u32,
    }
    /// The reply to `Hello`.
    Welcome {
        /// The sidecar's `PROTOCOL_VERSION`.
        pub version: u32,
        /// What the right control file has in its header.
        pub layout: LayoutId,
        /// How much of the data file to map.
        pub size_bytes: u64,
        /// Where the pool starts in the data file.
        pub data_offset: u64,
        /// Where to look for the pool, in order. A relative path starts at the socket's directory.
        pub locations: Vec<Location>,
    }

    /// Sent once the client has locked its byte and mapped the pool.
    Attach -> Attached {
        /// The client's `PROTOCOL_VERSION`.
        pub version: u32,
        /// The byte of the control file that the client has locked.
        pub client: ClientId,
        /// The layout that the client has mapped.
        pub layout: LayoutId,
        /// What `Clear` calls this client's chunks.
        #[serde(default)]
        pub model: String,
        /// Scopes the integer hashes that this client looks up.
        pub identity: Option<Key>,
        /// Whether the client keeps tenants apart by itself. Its keys are then used as they are, and a request's
        /// `tenant` only says who is charged.
        #[serde(default)]
        pub keys_name_tenant: bool,
    }
    /// The reply to `Attach`.
    Attached {}

    /// Says what a client's keys are made from, for statistics and erasure. A restarted sidecar has forgotten it.
    Describe -> Done {
        /// The client that asks.
        pub client: ClientId,
        /// A description is ignored if it arrives after one of the same client with a higher number.
        #[serde(default)]
        pub number: u64,
        /// Equal for clients that can use each other's chunks.
        pub identity: Key,
        /// What went into `identity`, for people to read.
        #[serde(default)]
        pub fields: BTreeMap<String, String>,
        /// Zero if that is not known.
        #[serde(default)]
        pub chunk_tokens: u32,
        /// More than one if a lookup has a key for each rank or layer of a chunk.
        #[serde(default = "one")]
        pub keys_per_chunk: u16,
        /// Whether the client says with `Tally` which tokens it has loaded. Its lookups then count none as hit.
        #[serde(default)]
        pub tallies_loads: bool,
        /// What the engine's users call the model, if the engine knows.
        #[serde(default)]
        pub served_name: String,
        /// Whose chunks it does not read and why, in whole sentences.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub unshared: Vec<String>,
    }

    /// Adds what only the client's engine knows to the statistics of its model.
    Tally -> Done {
        /// The client that asks.
        pub client: ClientId,
        /// Tokens that the engine took from the cache, and did not compute.
        #[serde(default)]
        pub loaded_tokens: u64,
        /// Exceptions in the engine's module, each of which cost a hit or a save.
        #[serde(default)]
        pub errors: u64,
        /// Hits of which the engine computed a part again, to compare it with what was stored.
        #[serde(default)]
        pub audits: u64,
        /// Those of them that differed.
        #[serde(default)]
        pub audit_mismatches: u64,
        /// Of the requests whose first tokens have come since the last.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub accounts: Vec<Account>,
    }

    /// Asks for room for each of `sizes`. Item `first_item + i` becomes the hold `first_hold + i`.
    Reserve -> Reserved {
        /// The client that asks.
        pub client: ClientId,
        /// The number of the first reservation.
        pub first_hold: HoldId,
        /// Each item's bytes.
        pub sizes: Vec<u64>,
        /// The chain that will be committed, if known: what is cached of it is skipped, and not evicted.
        #[serde(default)]
        pub keys: Vec<Key>,
        /// The key before the first.
        pub parent: Option<Key>,
        /// As in `Commit`. They are not evicted to make room.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub anchors: Vec<Key>,
        /// Which part of each chunk is meant.
        #[serde(default)]
        pub part: u16,
        /// An item is given room only if the other parts of its chunk will find room too.
        #[serde(default = "one")]
        pub parts: u16,
        /// Whether each item must be one extent.
        #[serde(default)]
        pub contiguous: bool,
        /// The longest to wait for a pool that is still growing. Without it, the sidecar evicts after a second.
        pub wait_ms: Option<u32>,
        /// For a chain that is reserved in slices: how many items earlier requests were answered for.
        #[serde(default)]
        pub first_item: u32,
        /// Ends this slice with the item that brings its new bytes to this many.
        pub slice_bytes: Option<u64>,
        /// Lets the list end early at a chunk that is worth less than what it would evict.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub optional: bool,
        /// Whose keys these are, and whom the pages are charged to.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        pub tenant: String,
    }
    /// The reply to `Reserve`.
    Reserved {
        /// From `first_item` on, with nil for what is cached already. The list ends early if the pool has no more room.
        pub extents: Vec<Option<Vec<Extent>>>,
        /// True if `wait_ms` ran out while the pool was growing. Nothing was reserved: ask again.
        pub growing: bool,
        /// True if it is `slice_bytes` that ended the list.
        pub more: bool,
    }

    /// Binds each key of a chain to its filled reservation, or to nothing if the hold is nil.
    Commit -> Count {
        /// The client that asks.
        pub client: ClientId,
        /// One for each chunk, in order.
        pub keys: Vec<Key>,
        /// One for each key.
        pub holds: Vec<Option<HoldId>>,
        /// The key before the first.
        pub parent: Option<Key>,
        /// If given, the keys are no chain: each belongs to this chunk of a chain, and leaves the pool with it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub anchors: Vec<Key>,
        /// Which part of each chunk is meant.
        #[serde(default)]
        pub part: u16,
        /// How many parts each chunk has.
        #[serde(default = "one")]
        pub parts: u16,
        /// Whether the holds live on as views.
        #[serde(default)]
        pub keep: bool,
        /// That of the reservations.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        pub tenant: String,
    }

    /// Asks where one part of each leading cached chunk is.
    Acquire -> Acquired {
        /// The client that asks.
        pub client: ClientId,
        /// One for each chunk, in order.
        pub keys: Vec<Key>,
        /// Which part of each chunk is meant.
        #[serde(default)]
        pub part: u16,
        /// If given, item `i` is held as the view `first_hold + i`.
        pub first_hold: Option<HoldId>,
        /// The longest to wait for tiers, if that is less than the sidecar's deadline.
        pub wait_ms: Option<u32>,
        /// Gives every cached chunk, even after a gap.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub skip_missing: bool,
        /// As in `Lookup`. Only with `skip_missing` does it count as one.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        pub tenant: String,
    }
    /// The reply to `Acquire`.
    Acquired {
        /// One for each chunk that was found, in the order of the keys.
        pub parts: Vec<Found>,
        /// With `skip_missing`, where each part's key is among the keys.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub positions: Vec<u32>,
    }

    /// Ends views, and aborts reservations.
    Release -> Done {
        /// The client that asks.
        pub client: ClientId,
        /// The holds that end.
        pub holds: Vec<HoldId>,
    }

    /// Declares all that the client holds among the numbers under `below`. The rest is freed.
    Declare -> Done {
        /// The client that asks.
        pub client: ClientId,
        /// The first number that the declaration does not cover.
        pub below: HoldId,
        /// The holds that the client still has.
        pub holds: Vec<HoldId>,
    }

    /// Counts the leading cached chunks and, given an id, pins them under it.
    Lookup -> Count {
        /// The client that asks.
        pub client: Option<ClientId>,
        /// One for each chunk, in order.
        pub keys: Vec<Key>,
        /// The name to pin the hit under.
        pub pin: Option<String>,
        /// The longest to wait for tiers.
        pub wait_ms: Option<u32>,
        /// What computing the whole chain would take. The tiers are then waited for as long as loading is quicker,
        /// whatever the sidecar's deadline.
        pub recompute_seconds: Option<f64>,
        /// Fetches and answers as usual, but pins nothing, and counts neither in statistics nor as a use.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub peek: bool,
        /// Whose chunks it finds, whose statistics it counts in, and who makes room for what it fetches.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        pub tenant: String,
    }
    /// Finds for each chain the longest prefix at whose end each group has what it needs, and pins all of that.
    Match -> Matches {
        /// The client that asks.
        pub client: Option<ClientId>,
        /// The first is the asker's own. The others are the same prompt under other keys.
        pub chains: Vec<MatchChain>,
        /// If given, it has one for each chain, and any chain may go on where another ends.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub relay: Vec<Scale>,
        /// The name to pin the hit under.
        pub pin: Option<String>,
        /// The longest to wait for tiers.
        pub wait_ms: Option<u32>,
        /// As in `Lookup`.
        pub recompute_seconds: Option<f64>,
        /// As in `Lookup`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub peek: bool,
        /// As in `Lookup`.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        pub tenant: String,
    }
    /// The reply to `Match`.
    #[derive(Default)]
    Matches {
        /// One for each chain that was asked for. A relay has one in all, which counts chunks of its first chain.
        pub chains: Vec<Matched>,
        /// For a relay, where its hit is, in the order of the tokens.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub legs: Vec<Leg>,
        /// What the tiers had to supply of the longest hit.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub fetched: Vec<Fetched>,
    }
    /// Ends a pin.
    Unpin -> Done {
        /// The client that asks.
        pub client: Option<ClientId>,
        /// The pin's name.
        pub pin: String,
    }

    /// Tells eviction what an engine knows of the request whose last chunk has this key.
    Hint -> Done {
        /// The key of the request's last chunk.
        pub key: Key,
        /// Why the request ended.
        pub outlook: Option<Outlook>,
        /// The same in the requests of one conversation.
        pub session: Option<u64>,
    }

    /// Removes chunks by their keys, from the pool and the tiers.
    Remove -> Count {
        /// The client that asks.
        pub client: Option<ClientId>,
        /// The chunks to remove.
        pub keys: Vec<Key>,
        /// The longest to wait for tiers.
        pub wait_ms: Option<u32>,
        /// Whose keys these are.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        pub tenant: String,
    }
    /// Removes every chunk, or one model's.
    Clear -> Count {
        /// The model's name, or nil for all.
        pub model: Option<String>,
        /// The longest to wait for tiers.
        pub wait_ms: Option<u32>,
    }
    /// Like `Clear`, but it does not wait for the tiers: their `pending_erasures` tell when they have finished.
    Erase -> Erased {
        /// The chunks to erase.
        pub selection: Selection,
        /// Whether it also holds for the sidecars that share a tier with this one.
        #[serde(default)]
        pub everywhere: bool,
    }
    /// The reply to `Erase`.
    Erased {
        /// The chunks that have left the pool.
        pub count: u64,
        /// For each tier.
        pub fates: Vec<Fate>,
    }

    /// Waits until each chunk committed so far has reached every tier, or has been given up.
    Flush -> Flushed {
        /// The longest to wait for tiers.
        pub wait_ms: u32,
    }
    /// The reply to `Flush`.
    Flushed {
        /// False if the time ran out first.
        pub done: bool,
        /// Changes whenever a chunk is given up. It is also a word of the control segment's header.
        pub losses: u64,
    }

    /// Asks which chunks have left the pool since an earlier reply's `position`.
    Departures -> Departed {
        /// The `position` of the earlier reply, if there was one.
        pub after: Option<(u64, u64)>,
    }
    /// The reply to `Departures`.
    Departed {
        /// Nil if that is not known: no position was given, it is too old, or the sidecar has restarted.
        pub keys: Option<Vec<Key>>,
        /// What to send as `after` the next time.
        pub position: (u64, u64),
    }

    /// Controls the reuse statistics.
    Reuse -> Report {
        /// What to do with them.
        pub action: ReuseAction,
    }
    /// Asks for the statistics.
    Stats -> Report {}
    /// The reply to `Stats` and `Reuse`.
    Report {
        /// The statistics as they are now.
        pub stats: Statistics,
    }

    /// A reply that is a number of chunks.
    Count {
        /// The chunks that were stored, found or removed.
        pub count: u64,
    }
    /// A reply that says only that the request was carried out.
    Done {}
}

impl Reserve {
    /// A request for chunks of one part, with no keys, in any pages.
    pub fn new(client: ClientId, first_hold: HoldId, sizes: Vec<u64>) -> Self {
        Self {
            client,
            first_hold,
            sizes,
            keys: Vec::new(),
            parent: None,
            anchors: Vec::new(),
            part: 0,
            parts: 1,
            contiguous: false,
            wait_ms: None,
            first_item: 0,
            slice_bytes: None,
            optional: false,
            tenant: String::new(),
        }
    }
}

/// One of the chains that a match asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatchChain {
    /// One for each chunk, in order.
    pub keys: Vec<Key>,
    /// What a prefix needs beside the chain's own chunks.
    #[serde(default)]
    pub groups: Vec<Group>,
    /// The asker has this many leading chunks itself. They are not fetched, and a hit does not need them.
    #[serde(default)]
    pub held: u32,
}

/// Which of a prompt's tokens a chain has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    /// Where its first chunk begins.
    pub first_token: u32,
    /// The tokens in each chunk.
    pub chunk_tokens: u32,
}

/// A stretch of a relay's hit, which one chain has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leg {
    /// Its place among the chains.
    pub chain: u32,
    /// The first of its chunks.
    pub start: u32,
    /// The chunk after its last.
    pub stop: u32,
}

/// The chunks of a hit that came from one tier.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetched {
    /// Its place among the sidecar's tiers.
    pub tier: u8,
    /// Whether it is a disk, and not a store elsewhere.
    pub is_local: bool,
    /// How many.
    pub chunks: u32,
}

/// What a match has found of one chain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Matched {
    /// The chunks in the longest prefix for which each group has what it needs. One that ends within `held` may be
    /// only in a tier.
    pub count: u64,
    /// How many leading chunks of the chain are cached in any tier, whatever the groups have.
    pub leading: u64,
    /// The shorter prefixes that the pool could serve too, in rising order. They are not pinned. A chain with no
    /// groups can serve them all, and lists none.
    pub shorter: Vec<u64>,
}

/// Chunks that go with those of a chain, such as a sliding window's or a recurrent state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// One for each key of the chain.
    pub keys: Vec<Key>,
    /// A prefix needs only this many chunks at its end.
    pub last: Option<u32>,
    /// A prefix needs only the chunks after the last multiple of this.
    pub period: Option<u32>,
}

impl Group {
    /// The chunks that a prefix of this many needs.
    pub fn needed(&self, prefix: usize) -> Range<usize> {
        let window = self.last.map_or(0, |last| prefix.saturating_sub(last as usize));
        let period = self.period.map_or(0, |period| prefix - prefix % period as usize);
        window.max(period)..prefix
    }
}

/// The chunks that an erasure is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selection {
    /// Every chunk.
    All,
    /// The chunks that were stored under this model's name, for any tenant.
    Model(String),
    /// This tenant's chunks, of any model.
    Tenant(String),
}

impl Selection {
    /// Whether it selects the chunks that are filed under this namespace.
    pub fn covers(&self, namespace: &Namespace) -> bool {
        match self {
            Self::All => true,
            Self::Model(model) => *model == namespace.model,
            Self::Tenant(tenant) => *tenant == namespace.tenant,
        }
    }
}

/// What an erasure does to the objects in one tier. The sidecar that was asked never serves them again.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// They are deleted from the tier.
    Deleted,
    /// They stay, since the store cannot list them, but no sidecar serves them.
    Hidden,
    /// They stay and other sidecars serve them, since the erasure was not for everywhere.
    Kept,
    /// They stay whatever is asked, since the tier is only read or cannot carry an erasure.
    OutOfReach,
}

/// Why a request ended, or what its sender expects. Eviction learns what each means for reuse.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    /// The model has called a tool.
    #[serde(alias = "tool_calls")]
    ToolUse,
    /// The model has ended its answer.
    #[serde(alias = "stop")]
    EndTurn,
    /// The answer has reached its limit on tokens.
    #[serde(alias = "max_tokens")]
    Length,
    /// The sender expects the prompt to come again.
    Keep,
    /// The sender does not expect the prompt to come again.
    Drop,
    /// Any other name.
    #[serde(other)]
    Other,
}

impl Outlook {
    /// The outlook that has this name on the wire, or else `Other`.
    pub fn named(name: &str) -> Self {
        let name = serde::de::value::StrDeserializer::<serde::de::value::Error>::new(name);
        Self::deserialize(name).unwrap_or(Self::Other)
    }
}

fn one() -> u16 {
    1
}

/// What `Reuse` does with the reuse statistics.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReuseAction {
    /// Begins or resumes counting.
    Start,
    /// Stops counting, and keeps the counts.
    Stop,
    /// Forgets the counts.
    Reset,
}

/// One place where the pool's files may be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// The path of the data file.
    pub data: String,
    /// The path of the control file.
    pub control: String,
}

/// One part of a cached chunk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    /// Where its bytes are, in order.
    pub extents: Vec<Extent>,
    /// The byte offset in the control file of a word that equals `generation` while the bytes are good.
    pub word: u64,
    /// The part's generation.
    pub generation: Generation,
}

/// The reply to a request that was not carried out. Such a request has changed nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "type", rename = "Error")]
#[error("{message}")]
pub struct Refusal {
    /// The kind of fault, for programs.
    pub code: Code,
    /// The cause, for people.
    pub message: String,
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// Not one msgpack map with a `type`.
    Malformed,
    /// No request has this `type`.
    UnknownType,
    /// A field is missing, has a wrong value, or does not agree with another.
    BadField,
    /// The message itself is past a limit.
    Limit,
    /// The message is fine, but a table that it needs room in is full.
    Exhausted,
    /// The two ends have different versions of the protocol.
    Version,
    /// The client must attach anew.
    NotAttached,
}

impl Code {
    /// A refusal with this code.
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { code: self, message: message.into() }
    }
}
