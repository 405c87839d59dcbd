//! LMCache's three asynchronous lookup messages, and the keys that their integer hashes stand for.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use sha2::{Digest, Sha256};

use crate::{ClientId, Key};

/// The entries of `request_configs` that start with this are part of the key.
const TAG_PREFIX: &str = "lmcache.tag.";

#[derive(Debug, Deserialize)]
pub struct LookupRequestMsg {
    pub lookup_id: String,
    pub hashes: Vec<Hash>,
    /// Each chunk's token count.
    pub offsets: Vec<u32>,
    pub request_configs: Option<BTreeMap<String, Setting>>,
    /// Not one of LMCache's fields. Without it, the client is the one that attached on this connection.
    pub client: Option<ClientId>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub struct LookupResponseMsg {
    pub lookup_id: String,
    pub num_hit_tokens: u64,
}

#[derive(Debug, Deserialize)]
pub struct LookupCleanupMsg {
    pub lookup_id: String,
    pub client: Option<ClientId>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum Setting {
    Text(String),
    /// LMCache passes on whatever a request's author wrote, such as `true`.
    Other(IgnoredAny),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hash {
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

    pub fn key(&self, hash: i128) -> Key {
        Key(Sha256::new().chain_update(self.0.0).chain_update(hash.to_le_bytes()).finalize().into())
    }
}
