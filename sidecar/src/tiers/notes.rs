//! Small records that sidecars leave for each other in a shared tier: msgpack, encrypted if there are keys, and then
//! a CRC32C. Encrypted notes have names of their own, so a plain one is never read in their place.

use async_trait::async_trait;
use crc_fast::crc32_iscsi;
use futures_util::future::try_join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::format::{Keyring, Label, TAG_BYTES};
use crate::core::Fault;

/// A longer one is taken to be absent.
pub(super) const NOTE_BYTES: usize = 32 << 20;

/// Each format has names of its own, so that releases can share a store.
#[derive(Clone, Copy)]
pub(crate) struct Note<'a> {
    pub format: u32,
    pub name: &'a str,
}

#[async_trait]
pub(crate) trait Notes: Send + Sync {
    async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Fault>;

    /// Stores it in place of any that has the name.
    async fn set(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault>;

    /// The same, for a note that must not expire.
    async fn keep(&self, name: &str, bytes: Vec<u8>) -> Result<(), Fault> {
        self.set(name, bytes).await
    }
}

/// One tier's notes, as these keys read and write them.
#[derive(Clone, Copy)]
pub(crate) struct Notebook<'a> {
    notes: &'a dyn Notes,
    keys: &'a Keyring,
}

impl<'a> Notebook<'a> {
    pub(crate) fn new(notes: &'a dyn Notes, keys: &'a Keyring) -> Self {
        Self { notes, keys }
    }

    /// `None` if there is none, or it is damaged, or it needs another key.
    pub(crate) async fn read<T: DeserializeOwned>(self, note: Note<'_>) -> Result<Option<T>, Fault> {
        read(self.notes, self.name(note), self.keys.clone()).await
    }

    pub(crate) async fn write(self, note: Note<'_>, value: &(impl Serialize + Sync)) -> Result<(), Fault> {
        let name = self.name(note);
        self.notes.set(&name, encode(value, &name, self.keys)).await
    }

    /// Stores a note that must not expire, and that every sidecar must read while the keys are being rotated.
    /// So it has a copy for each key.
    pub(crate) async fn keep(self, note: Note<'_>, value: &(impl Serialize + Sync)) -> Result<(), Fault> {
        for (name, keys) in self.copies(note) {
            self.notes.keep(&name, encode(value, &name, &keys)).await?;
        }
        Ok(())
    }

    /// Each copy of such a note.
    pub(crate) async fn read_kept<T: DeserializeOwned + Send>(
        self,
        note: Note<'_>,
    ) -> Result<Vec<Option<T>>, Fault> {
        try_join_all(self.copies(note).into_iter().map(|(name, keys)| read(self.notes, name, keys))).await
    }

    fn copies(self, note: Note<'_>) -> Vec<(String, Keyring)> {
        let name = self.name(note);
        if self.keys.is_empty() {
            return vec![(name, Keyring::default())];
        }
        self.keys.each().map(|(id, keys)| (format!("{name}-{id:016x}"), keys)).collect()
    }

    fn name(self, Note { format, name }: Note<'_>) -> String {
        let plain = format!("kvsidecar/notes-{format}/{name}");
        if self.keys.is_empty() {
            return plain;
        }
        // A group may be named after its model.
        format!("kvsidecar/encrypted-1/{}", hex::encode(&Sha256::digest(plain)[..16]))
    }
}

async fn read<T: DeserializeOwned>(
    notes: &dyn Notes,
    name: String,
    keys: Keyring,
) -> Result<Option<T>, Fault> {
    Ok(notes.get(&name).await?.and_then(|bytes| decode(&bytes, &name, &keys)))
}

fn encode(value: &impl Serialize, name: &str, keys: &Keyring) -> Vec<u8> {
    let mut bytes = rmp_serde::to_vec(value).expect("a note is plain data");
    if let Some(cipher) = keys.new_cipher() {
        let tag = cipher.seal(0, name.as_bytes(), &mut bytes);
        bytes = [&cipher.label().to_bytes()[..], &tag, &bytes].concat();
    }
    bytes.extend(crc32_iscsi(&bytes).to_le_bytes());
    bytes
}

fn decode<T: DeserializeOwned>(bytes: &[u8], name: &str, keys: &Keyring) -> Option<T> {
    let body = checked_body(bytes)?;
    if keys.is_empty() {
        return rmp_serde::from_slice(body).ok();
    }
    let cipher = keys.cipher(Label::from_bytes(body)?)?;
    let (tag, encrypted) = body[Label::BYTES..].split_first_chunk::<TAG_BYTES>()?;
    let mut body = encrypted.to_vec();
    cipher.open(0, name.as_bytes(), &mut body, tag)?;
    rmp_serde::from_slice(&body).ok()
}

pub(super) fn is_intact(bytes: &[u8]) -> bool {
    checked_body(bytes).is_some()
}

fn checked_body(bytes: &[u8]) -> Option<&[u8]> {
    let (body, check) = bytes.split_last_chunk()?;
    (crc32_iscsi(body).to_le_bytes() == *check).then_some(body)
}
