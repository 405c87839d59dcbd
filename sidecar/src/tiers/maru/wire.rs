//! Maru's two encodings, with no I/O. Its server takes a big-endian header and a msgpack map, and its resource
//! manager takes little-endian structures.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const SERVER_PREFIX: [u8; 3] = [0xcf, 0x00, 1];
const SERVER_HEADER_BYTES: usize = 16;
const REPLY_BIT: u8 = 0x80;

const MANAGER_PREFIX: [u8; 6] = *b"URAM\x02\0";
pub(crate) const MANAGER_HEADER_BYTES: usize = 12;
const LONGEST_MANAGER_REPLY: usize = 1 << 16;
const GET_ACCESS: u16 = 9;
const ACCESS: u16 = 10;
const CLIENT_ID: &str = "kvsidecar";

/// A region of Maru's pool. Its token tells it from a later region with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub(crate) struct Handle {
    pub region_id: u64,
    pub offset: u64,
    pub length: u64,
    pub auth_token: u64,
}

/// Where a key's bytes are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Place {
    pub handle: Handle,
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone, Serialize)]
pub(crate) struct Entry {
    pub key: String,
    pub region_id: u64,
    pub kv_offset: u64,
    pub kv_length: u64,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Request<'a> {
    Handshake {},
    Allocate { instance_id: &'a str, size: u64 },
    GiveBack { instance_id: &'a str, region_id: u64 },
    List { exclude_instance_id: Option<&'a str> },
    Register { entries: &'a [Entry] },
    LookUp { keys: &'a [String] },
    Delete { key: &'a str },
}

#[derive(Deserialize)]
pub(crate) struct Greeted {
    pub rm_address: String,
}

#[derive(Deserialize)]
pub(crate) struct Allocated {
    pub handle: Option<Handle>,
}

#[derive(Deserialize)]
pub(crate) struct Listed {
    pub allocations: Vec<Handle>,
}

/// Whether each key was new. One that was not keeps its old place.
#[derive(Deserialize)]
pub(crate) struct Registered {
    pub results: Vec<bool>,
}

#[derive(Deserialize)]
pub(crate) struct LookedUp {
    entries: Vec<Answer>,
}

#[derive(Deserialize)]
struct Answer {
    handle: Option<Handle>,
    kv_offset: Option<u64>,
    kv_length: Option<u64>,
}

#[derive(Deserialize)]
pub(crate) struct Done {
    pub success: bool,
}

impl LookedUp {
    pub(crate) fn places(self) -> Vec<Option<Place>> {
        let place =
            |it: Answer| Some(Place { handle: it.handle?, offset: it.kv_offset?, length: it.kv_length? });
        self.entries.into_iter().map(place).collect()
    }
}

impl Request<'_> {
    pub(crate) fn encode(&self, sequence: u32) -> Vec<u8> {
        let payload = rmp_serde::to_vec_named(self).expect("a request is plain data");
        let mut message = SERVER_PREFIX.to_vec();
        message.put_slice(&[self.kind(), 0, 0, 0, 0]);
        message.put_u32(sequence);
        message.put_u32(payload.len() as u32);
        message.put_slice(&payload);
        message
    }

    pub(crate) fn decode_reply<T: DeserializeOwned>(&self, message: &[u8]) -> Result<T> {
        let parts = message.split_at_checked(SERVER_HEADER_BYTES);
        let (header, payload) = parts
            .filter(|(header, _)| header.starts_with(&SERVER_PREFIX))
            .context("the reply is not in version 1 of Maru's protocol")?;
        let reply = rmp_serde::from_slice(payload).ok().filter(|_| header[3] == self.kind() | REPLY_BIT);
        reply.with_context(|| {
            format!("Maru's server has failed a request of type {:#04x}: see its log", self.kind())
        })
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Allocate { .. } => 0x01,
            Self::GiveBack { .. } => 0x03,
            Self::List { .. } => 0x04,
            Self::Delete { .. } => 0x13,
            Self::Register { .. } => 0x20,
            Self::LookUp { .. } => 0x21,
            Self::Handshake {} => 0xfe,
        }
    }
}

/// What to map for a region, as the resource manager's host names it.
#[derive(Debug, PartialEq)]
pub(crate) struct Device {
    pub path: String,
    /// Empty for a file.
    pub uuid: String,
}

pub(crate) fn encode_access(handle: &Handle) -> Vec<u8> {
    let mut message = MANAGER_PREFIX.to_vec();
    message.put_u16_le(GET_ACCESS);
    message.put_u32_le(34 + CLIENT_ID.len() as u32);
    for field in [handle.region_id, handle.offset, handle.length, handle.auth_token] {
        message.put_u64_le(field);
    }
    message.put_u16_le(CLIENT_ID.len() as u16);
    message.put_slice(CLIENT_ID.as_bytes());
    message
}

/// How many bytes follow this header.
pub(crate) fn manager_reply_bytes(header: &[u8; MANAGER_HEADER_BYTES]) -> Result<usize> {
    let bytes = (&header[8..]).get_u32_le() as usize;
    ensure!(
        header.starts_with(&MANAGER_PREFIX) && bytes <= LONGEST_MANAGER_REPLY,
        "the reply is not in version 2 of the resource manager's protocol"
    );
    Ok(bytes)
}

/// `None` if the region no longer exists.
pub(crate) fn decode_access(
    header: &[u8; MANAGER_HEADER_BYTES],
    mut payload: &[u8],
) -> Result<Option<Device>> {
    let text = |payload: &mut &[u8], bytes: usize| {
        let text = payload.split_off(..bytes).context("the resource manager's reply is cut short")?;
        anyhow::Ok(String::from_utf8_lossy(text).into_owned())
    };
    let (status, bytes) = (payload.try_get_i32_le()?, payload.try_get_u32_le()?);
    let path = text(&mut payload, bytes as usize)?;
    match (-(status as i64) as i32, (&header[6..]).get_u16_le()) {
        (0, ACCESS) => {}
        (nix::libc::ENOENT | nix::libc::EACCES, _) => return Ok(None),
        _ => bail!("the resource manager has refused access to a region ({status}, {path:?})"),
    }
    let _offset_and_length = payload.try_get_u128_le()?;
    let bytes = payload.try_get_u16_le()?;
    Ok(Some(Device { path, uuid: text(&mut payload, bytes.into())? }))
}

#[cfg(test)]
mod tests;
