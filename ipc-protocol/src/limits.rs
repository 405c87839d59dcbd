//! What the sidecar refuses. `docs/guarantees.md` lists these for users.

/// Past this in one frame, libzmq drops the connection. It has no limit on a message's frames.
pub const MESSAGE_BYTES: usize = 16 << 20;
/// Items in any one list or map.
pub const BATCH: usize = 65_536;
/// Values in one request, however they are nested.
pub const VALUES: usize = 4 * BATCH;
/// Lists and maps within each other.
pub const NESTING: usize = 16;
/// The name of a pin, or the id of a lookup.
pub const ID_BYTES: usize = 1024;
/// A model's name, together with that of any tenant that it is used with.
pub const MODEL_NAME_BYTES: usize = 480;
/// A tenant's name.
pub const TENANT_NAME_BYTES: usize = 128;
/// What Linux allows for the path of a socket.
pub const SOCKET_PATH_BYTES: usize = 107;
/// Parts of one chunk.
pub const PARTS: u16 = 1024;
/// Chains in one match.
pub const CHAINS: usize = 8;
/// Groups of one such chain.
pub const GROUPS: usize = 64;
/// The keys of a match's chains and groups together, which leaves room in `VALUES` for the rest.
pub const MATCH_KEYS: usize = 3 * BATCH;
/// What a lookup may say that computing would take.
pub const RECOMPUTE_SECONDS: f64 = 86_400.0;
/// The name of a kept prefix.
pub const KEPT_NAME_BYTES: usize = 256;
/// The longest time that a name may be given, which is ten years.
pub const KEPT_SECONDS: f64 = 3650.0 * 86_400.0;
/// The requests that have added chunks to the names of one fleet.
pub const KEPT_PREFIXES: usize = 4096;
/// Those chunks.
pub const KEPT_CHUNKS: usize = 1 << 16;
/// Accounts in one tally.
pub const ACCOUNTS: usize = 1024;
/// The pins in one account.
pub const ACCOUNT_PINS: usize = 16;
/// Tiers of one sidecar.
pub const TIERS: usize = 8;
/// Fields in the description of an identity.
pub const IDENTITY_FIELDS: usize = 256;
/// The name of one such field, or its value.
pub const IDENTITY_TEXT_BYTES: usize = 128;
/// The reasons that one description gives for not reading other kinds of engine.
pub const REASONS: usize = 32;
/// One of those.
pub const REASON_BYTES: usize = 512;

// Under a fuzzer the tables are small, since every run scans them.
/// Attached clients.
pub const CLIENTS: usize = if cfg!(fuzzing) { 4 } else { 1024 };
/// Pairs of a model and a tenant in a pool of format 1 or 2.
pub const NAMESPACES: usize = if cfg!(fuzzing) { 4 } else { 1024 };
/// Erasures on record. One more turns them all into one erasure of everything.
pub const ERASURES: usize = 1 << 17;
/// Reservations and views together.
pub const HOLDS_PER_CLIENT: usize = if cfg!(fuzzing) { 64 } else { 65_536 };
/// Reservations and views of all clients together.
pub const HOLDS: usize = 4 * HOLDS_PER_CLIENT;
/// Pins of one client.
pub const PINS_PER_CLIENT: usize = 16_384;
/// Pins of all clients together.
pub const PINS: usize = 8 * PINS_PER_CLIENT;
/// Chunks under pins, counted once for each pin.
pub const PINNED_CHUNKS_PER_CLIENT: usize = 1 << 20;
/// Chunks under the pins of all clients together.
pub const PINNED_CHUNKS: usize = 8 * PINNED_CHUNKS_PER_CLIENT;
