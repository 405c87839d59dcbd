//! LMCache's three asynchronous lookup messages, and the keys that their integer hashes stand for.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use sha2::{Digest, Sha256};

use crate::{ClientId, Key};

/// The entries of `request_configs` that start with this are part of the key.
const TAG_PREFIX: &str = "lmcache.tag.";

/// Asks how many leading tokens are cached, and pins their chunks.
#[derive(Debug, Deserialize)]
pub struct LookupRequestMsg {
    /// Names the lookup, and its pin.
    pub lookup_id: String,
    /// One for each chunk, in order.
    pub hashes: Vec<Hash>,
    /// Each chunk's token count.
    pub offsets: Vec<u32>,
    /// The request's settings, of which only the tags are used.
    pub request_configs: Option<BTreeMap<String, Setting>>,
    /// Not one of LMCache's fields. Without it, the client is the one that attached on this connection.
    pub client: Option<ClientId>,
}

/// The reply to `LookupRequestMsg`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub struct LookupResponseMsg {
    /// Names the lookup, and its pin.
    pub lookup_id: String,
    /// The tokens of the leading chunks that are cached.
    pub num_hit_tokens: u64,
}

/// Ends a lookup's pin. It has no reply.
#[derive(Debug, Deserialize)]
pub struct LookupCleanupMsg {
    /// Names the lookup, and its pin.
    pub lookup_id: String,
    /// As in `LookupRequestMsg`.
    pub client: Option<ClientId>,
}

/// A value of `request_configs`.
#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum Setting {
    /// A string, as the value of a tag must be.
    Text(String),
    /// LMCache passes on whatever a request's author wrote, such as `true`.
    Other(IgnoredAny),
}

/// How a lookup names a chunk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hash {
    /// A key, which needs no scope.
    Key(Key),
    /// From −2^63 to 2^64−1.
    Integer(i128),
}

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct KeyOrInteger;
        impl Visitor<'_> for KeyOrInteger {
            type Value = Hash;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a key of 32 bytes or an integer")
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Hash, E> {
                Key::try_from(bytes).map(Hash::Key).map_err(E::custom)
            }

            fn visit_i64<E>(self, value: i64) -> Result<Hash, E> {
                Ok(Hash::Integer(value.into()))
            }

            fn visit_u64<E>(self, value: u64) -> Result<Hash, E> {
                Ok(Hash::Integer(value.into()))
            }
        }
        deserializer.deserialize_any(KeyOrInteger)
    }
}

impl LookupRequestMsg {
    /// The tags in the order of their names, or the name of one that is not a string.
    pub fn tags(&self) -> Result<Vec<(&str, &str)>, &str> {
        let tags = self.request_configs.iter().flatten().filter(|(name, _)| name.starts_with(TAG_PREFIX));
        tags.map(|(name, value)| match value {
            Setting::Text(text) => Ok((name.as_str(), text.as_str())),
            Setting::Other(_) => Err(name.as_str()),
        })
        .collect()
    }
}

/// An identity and a request's tags, which together turn an integer hash into a key.
pub struct Scope(Key);

impl Scope {
    /// `tags` must be in the order of their names.
    pub fn new(identity: Key, tags: &[(&str, &str)]) -> Self {
        let mut hasher = Sha256::new().chain_update(b"kvsidecar/scope/1").chain_update(identity.0);
        for text in tags.iter().flat_map(|(name, value)| [name, value]) {
            hasher.update((text.len() as u64).to_le_bytes());
            hasher.update(text);
        }
        Self(Key(hasher.finalize().into()))
    }

    /// The key that an integer hash stands for in this scope.
    pub fn key(&self, hash: i128) -> Key {
        Key(Sha256::new().chain_update(self.0.0).chain_update(hash.to_le_bytes()).finalize().into())
    }
}
