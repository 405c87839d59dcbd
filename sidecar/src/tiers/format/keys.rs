//! The keys of `--tier-key-file`. None encrypts anything itself: each object and each note has an AES-256-GCM key of
//! its own, which HKDF-SHA256 derives from one of these and from 32 random bytes. A nonce only counts the pieces of
//! that one object, so no pair of a key and a nonce repeats, however many sidecars write.

use std::sync::Arc;

use ring::aead::{self, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};

pub(crate) const TAG_BYTES: usize = 16;
pub(super) type Tag = [u8; TAG_BYTES];

struct Master {
    /// It tells an object of another key from a forged one.
    id: u64,
    secret: Prk,
}

impl Master {
    fn new(key: &[u8; 32]) -> Self {
        let secret = Salt::new(HKDF_SHA256, b"kvsidecar/tier-key/1").extract(key);
        let mut digest = [0; 32];
        secret.expand(&[b"id"], HKDF_SHA256).and_then(|id| id.fill(&mut digest)).expect("it is one digest");
        Self { id: u64::from_le_bytes(*digest.first_chunk().expect("it has 32 bytes")), secret }
    }

    fn cipher(&self, salt: [u8; 32]) -> Cipher {
        let info = [&b"key"[..], &salt];
        let key: UnboundKey = self.secret.expand(&info, &AES_256_GCM).expect("it is one digest").into();
        Cipher { label: Label { key_id: self.id, salt }, key: LessSafeKey::new(key) }
    }
}

/// The first writes, and all read. With none, nothing is encrypted.
#[derive(Clone, Default)]
pub(crate) struct Keyring(Vec<Arc<Master>>);

impl Keyring {
    pub(crate) fn new(keys: &[[u8; 32]]) -> Self {
        Self(keys.iter().map(|key| Arc::new(Master::new(key))).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each key's id, with a ring of that key alone.
    pub(crate) fn each(&self) -> impl Iterator<Item = (u64, Self)> {
        self.0.iter().map(|master| (master.id, Self(vec![master.clone()])))
    }

    /// For one new object or note.
    pub(crate) fn new_cipher(&self) -> Option<Cipher> {
        let master = self.0.first()?;
        let mut salt = [0; 32];
        getrandom::fill(&mut salt).expect("the kernel has given random bytes since the start");
        Some(master.cipher(salt))
    }

    /// `None` if its key is not here.
    pub(crate) fn cipher(&self, label: Label) -> Option<Cipher> {
        Some(self.0.iter().find(|master| master.id == label.key_id)?.cipher(label.salt))
    }
}

/// What is stored beside the bytes, so that a reader can derive their cipher.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    key_id: u64,
    salt: [u8; 32],
}

impl Label {
    pub(crate) const BYTES: usize = 40;

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        [&self.key_id.to_le_bytes()[..], &self.salt].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (id, rest) = bytes.split_first_chunk()?;
        Some(Self { key_id: u64::from_le_bytes(*id), salt: *rest.first_chunk()? })
    }
}

pub(crate) struct Cipher {
    label: Label,
    key: LessSafeKey,
}

impl Cipher {
    pub(crate) fn label(&self) -> Label {
        self.label
    }

    /// Encrypts in place, and also authenticates `context`. Seal only one piece under each number.
    pub(crate) fn seal(&self, number: u32, context: &[u8], bytes: &mut [u8]) -> Tag {
        let tag = self.key.seal_in_place_separate_tag(nonce(number), Aad::from(context), bytes);
        tag.expect("a piece is far below GCM's limit").as_ref().try_into().expect("a tag has 16 bytes")
    }

    pub(crate) fn open(&self, number: u32, context: &[u8], bytes: &mut [u8], tag: &Tag) -> Option<()> {
        let (context, tag) = (Aad::from(context), aead::Tag::from(*tag));
        self.key.open_in_place_separate_tag(nonce(number), context, tag, bytes, 0..).ok().map(drop)
    }
}

fn nonce(number: u32) -> Nonce {
    let mut bytes = [0; aead::NONCE_LEN];
    bytes[..4].copy_from_slice(&number.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}
