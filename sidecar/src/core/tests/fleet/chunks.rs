//! The fleet's keys, and the bytes that go with them. Each page says which put has written it.

use fastrand::Rng;
use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::Group;

use crate::core::tests::PAGE;

/// The first three are those of the clients' programs. Higher numbers are the tenants of a crowd.
pub(super) const TENANTS: [&str; 4] = ["", "a", "capped", "quiet"];
pub(super) const CAPPED: u16 = 2;
/// It fills each pool at the start, and does nothing more.
pub(super) const QUIET: u16 = 3;
/// The chains from here on have chunks of one page and one part.
pub(super) const PLAIN: u8 = 100;
const CHAINS: u8 = 4;
const DEPTH: u8 = 4;

/// What a key stands for.
#[derive(Clone, Copy)]
pub(super) struct Name {
    pub chain: u8,
    pub index: u8,
    /// Zero for a chunk of the chain.
    pub group: u8,
    /// Each model has other weights, and each node keeps it under a path of its own.
    pub model: u8,
    pub tenant: u16,
}

impl Name {
    pub(super) fn of(Key(bytes): &Key) -> Self {
        let [chain, index, group, model, low, high, ..] = *bytes;
        Self { chain, index, group, model, tenant: u16::from_le_bytes([low, high]) }
    }

    pub(super) fn key(self) -> Key {
        let mut bytes = [0; 32];
        let [low, high] = self.tenant.to_le_bytes();
        bytes[..7].copy_from_slice(&[self.chain, self.index, self.group, self.model, low, high, 1]);
        Key(bytes)
    }

    pub(super) fn parts(self) -> u16 {
        1 + u16::from(self.chain == 0)
    }

    pub(super) fn bytes(self) -> u64 {
        let pages = if self.chain >= PLAIN { 1 } else { (self.chain + self.index) % 3 + 1 };
        u64::from(pages) * PAGE - 96
    }
}

pub(super) fn tenant_name(tenant: u16) -> String {
    TENANTS.get(usize::from(tenant)).map_or_else(|| tenant.to_string(), |&name| name.into())
}

pub(super) fn path(node: usize, model: u8) -> String {
    format!("/node-{node}/model-{model}")
}

pub(super) fn chain(model: u8, tenant: u16, chain: u8, length: u8) -> Vec<Key> {
    (0..length).map(|index| Name { chain, index, group: 0, model, tenant }.key()).collect()
}

pub(super) fn some_chain(rng: &mut Rng, model: u8) -> Vec<Key> {
    chain(model, rng.u16(..QUIET), rng.u8(..CHAINS), rng.u8(1..=DEPTH))
}

/// A recurrent state, and a window of two chunks.
pub(super) fn groups_of(chain: &[Key]) -> [Group; 2] {
    [1, 2].map(|group| {
        let keys = chain.iter().map(|key| Name { group, ..Name::of(key) }.key()).collect();
        Group { keys, last: Some(group.into()), period: None }
    })
}

/// No two pages are alike, in any part of any chunk.
pub(super) fn content(key: Key, part: u16, put: u32) -> Vec<u8> {
    let page = |place: u8| {
        [&put.to_le_bytes(), &key.0[..10], &[part as u8, place]].concat().repeat(PAGE as usize / 16)
    };
    let mut bytes = (0..3).map(page).collect::<Vec<_>>().concat();
    bytes.truncate(Name::of(&key).bytes() as usize);
    bytes
}

/// The put that has written a part, from its first bytes.
pub(super) fn put_of(bytes: &[u8]) -> usize {
    u32::from_le_bytes(*bytes.first_chunk().unwrap()) as usize
}
