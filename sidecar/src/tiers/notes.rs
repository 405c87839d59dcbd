//! Small records that sidecars leave for each other in a shared tier: msgpack, and then its CRC32C.

use async_trait::async_trait;
use crc_fast::crc32_iscsi;
use serde::Serialize;
use serde::de::DeserializeOwned;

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

/// `None` if there is none, or it is damaged.
pub(crate) async fn read_note<T: DeserializeOwned>(
    notes: &dyn Notes,
    name: Note<'_>,
) -> Result<Option<T>, Fault> {
    Ok(notes.get(&full_name(name)).await?.and_then(|bytes| decode(&bytes)))
}

pub(crate) async fn write_note(
    notes: &dyn Notes,
    name: Note<'_>,
    note: &(impl Serialize + Sync),
) -> Result<(), Fault> {
    notes.set(&full_name(name), encode(note)).await
}

pub(crate) async fn keep_note(
    notes: &dyn Notes,
    name: Note<'_>,
    note: &(impl Serialize + Sync),
) -> Result<(), Fault> {
    notes.keep(&full_name(name), encode(note)).await
}

fn encode(note: &impl Serialize) -> Vec<u8> {
    let mut bytes = rmp_serde::to_vec(note).expect("a note is plain data");
    bytes.extend(crc32_iscsi(&bytes).to_le_bytes());
    bytes
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    rmp_serde::from_slice(checked_body(bytes)?).ok()
}

pub(super) fn is_intact(bytes: &[u8]) -> bool {
    checked_body(bytes).is_some()
}

fn checked_body(bytes: &[u8]) -> Option<&[u8]> {
    let (body, check) = bytes.split_last_chunk()?;
    (crc32_iscsi(body).to_le_bytes() == *check).then_some(body)
}

fn full_name(Note { format, name }: Note<'_>) -> String {
    format!("kvsidecar/notes-{format}/{name}")
}
