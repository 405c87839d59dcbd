//! The names that both ends use for things.

use std::fmt;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

/// Names a chunk: its place in a prefix chain, and all that decides its bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// What a tenant's chunk with this key is stored under. With no tenant, that is the key itself.
    pub fn of_tenant(self, tenant: &str) -> Self {
        if tenant.is_empty() {
            return self;
        }
        let hasher = Sha256::new().chain_update(b"kvsidecar/tenant/1").chain_update(self.0);
        Self(hasher.chain_update(tenant).finalize().into())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl TryFrom<&[u8]> for Key {
    type Error = String;

    fn try_from(bytes: &[u8]) -> Result<Self, String> {
        bytes.try_into().map(Key).map_err(|_| format!("a key has 32 bytes, not {}", bytes.len()))
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl Visitor<'_> for Bytes {
            type Value = Key;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a key of 32 bytes")
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Key, E> {
                Key::try_from(bytes).map_err(E::custom)
            }
        }
        deserializer.deserialize_bytes(Bytes)
    }
}

/// What chunks are filed under. Either name may be empty, and together they fit `limits::MODEL_NAME_BYTES`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Namespace {
    /// The name that a client attached with.
    pub model: String,
    /// The tenant that a request named.
    pub tenant: String,
}

impl Namespace {
    /// Copies both names, and checks neither.
    pub fn new(model: &str, tenant: &str) -> Self {
        Self { model: model.to_owned(), tenant: tenant.to_owned() }
    }
}

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);
    };
}

number! {
    /// A random number that a client picks. It is also the byte of the control file that it keeps locked.
    ClientId
}
number! {
    /// A reservation or a view. A client numbers its own, and never uses a number twice.
    HoldId
}
number! {
    /// Names one committed part. It never repeats within a pool, and zero means "not committed".
    Generation
}
number! {
    /// Names a pool at one size and page size. A client's mappings are good for one layout only.
    LayoutId
}
number! {
    /// Nanoseconds since 1970. Zero is "never".
    Timestamp
}

impl ClientId {
    /// Byte 0 is the sidecar's own lock.
    pub const RANGE: std::ops::Range<u64> = 1..1 << 62;

    /// Brings random bits into `RANGE`.
    pub fn from_random(bits: u64) -> Self {
        Self((bits % Self::RANGE.end).max(Self::RANGE.start))
    }
}

/// Consecutive bytes of the data segment; `[offset, length]` on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct Extent {
    /// Bytes from the start of the pool.
    pub offset: u64,
    /// In bytes.
    pub length: u64,
}

impl From<(u64, u64)> for Extent {
    fn from((offset, length): (u64, u64)) -> Self {
        Self { offset, length }
    }
}

impl From<Extent> for (u64, u64) {
    fn from(extent: Extent) -> Self {
        (extent.offset, extent.length)
    }
}
