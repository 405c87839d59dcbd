//! The entries of the tables of scopes and of erasures. `docs/internals/formats.md` draws them.
//!
//! Each has a number from one count, so an erasure covers exactly the scopes that were opened before it.

use bytes::{Buf, BufMut};
use crc_fast::crc32_iscsi;
use kvsidecar_protocol::Timestamp;
use kvsidecar_protocol::control::Damaged;

use super::name::{Erasure, Reach, ScopeName, Selector};

pub(crate) const SCOPE_BYTES: usize = 512;
pub(crate) const ERASURE_BYTES: usize = 64;

pub(crate) struct ScopeRecord {
    pub name: ScopeName,
    pub number: u64,
    pub is_stopped: bool,
}

pub(crate) fn encode_scope(name: &ScopeName, number: u64, is_stopped: bool) -> [u8; SCOPE_BYTES] {
    seal(|mut fields| {
        fields.put_u64_le(number);
        fields.put_u64_le(Selector::to_word(name.weights()));
        fields.put_u64_le(Selector::to_word(name.files()));
        fields.put_u16_le(name.model().len() as u16);
        fields.put_u8(name.tenant().len() as u8);
        fields.put_u8(is_stopped.into());
        fields.put_slice(name.model().as_bytes());
        fields.put_slice(name.tenant().as_bytes());
    })
}

pub(crate) fn decode_scope(bytes: &[u8; SCOPE_BYTES]) -> Option<ScopeRecord> {
    let mut fields = open(bytes).ok()??;
    let number = fields.get_u64_le();
    let weights = Selector::from_word(fields.get_u64_le());
    let files = Selector::from_word(fields.get_u64_le());
    let model_bytes = usize::from(fields.get_u16_le());
    let tenant_bytes = usize::from(fields.get_u8());
    let is_stopped = fields.get_u8() != 0;
    let model = str::from_utf8(fields.split_off(..model_bytes)?).ok()?;
    let tenant = str::from_utf8(fields.split_off(..tenant_bytes)?).ok()?;
    Some(ScopeRecord { name: ScopeName::new(model, weights, tenant).with_files(files), number, is_stopped })
}

pub(crate) fn encode_erasure(erasure: &Erasure, number: u64) -> [u8; ERASURE_BYTES] {
    seal(|mut fields| {
        for word in [number, erasure.selector.0, erasure.id, erasure.time.0, erasure.reach as u64] {
            fields.put_u64_le(word);
        }
    })
}

pub(crate) fn decode_erasure(bytes: &[u8; ERASURE_BYTES]) -> Result<Option<(Erasure, u64)>, Damaged> {
    let Some(mut fields) = open(bytes)? else { return Ok(None) };
    let [number, selector, id, time, reach] = [(); 5].map(|()| fields.get_u64_le());
    let reach = *[Reach::Local, Reach::Shared, Reach::Timed].get(reach as usize).ok_or(Damaged)?;
    Ok(Some((Erasure { selector: Selector(selector), id, time: Timestamp(time), reach }, number)))
}

/// An entry ends with its CRC32C.
fn seal<const BYTES: usize>(fill: impl FnOnce(&mut [u8])) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    let (fields, check) = bytes.split_at_mut(BYTES - 4);
    fill(fields);
    check.copy_from_slice(&crc32_iscsi(fields).to_le_bytes());
    bytes
}

/// A vacant entry is all zeros.
fn open(bytes: &[u8]) -> Result<Option<&[u8]>, Damaged> {
    if bytes.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    let (fields, check) = bytes.split_at(bytes.len() - 4);
    if check == crc32_iscsi(fields).to_le_bytes() { Ok(Some(fields)) } else { Err(Damaged) }
}
