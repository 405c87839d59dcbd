//! The SHA-256 chains that keys are made of, a prompt at a time. `docs/internals/formats.md` defines them.
//!
//! Keys are stored, so what these functions return for given arguments must never change.

use sha2::{Digest as _, Sha256};

/// A SHA-256.
pub type Digest = [u8; 32];

/// A list in the encoding of keys, in which only one item differs from hash to hash.
pub struct Template<'a> {
    /// What is hashed before the list.
    pub domain: &'a [u8],
    /// The encoded items before that one.
    pub before: &'a [u8],
    /// The encoded items after it.
    pub after: &'a [u8],
}

impl Template<'_> {
    /// The hash with an item of this type and these bytes.
    pub fn hash(&self, tag: u8, item: &[u8]) -> Digest {
        let length = self.before.len() + header(tag, 0).len() + item.len() + self.after.len();
        let parts =
            [self.domain, &header(b'l', length), self.before, &header(tag, item.len()), item, self.after];
        parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize().into()
    }
}

/// A chain in which each link is the hash of the last and of the next tokens, each as 4 little-endian bytes.
pub struct TokenChain {
    /// The last whole link, or the seed.
    pub link: Vec<u8>,
    /// How many tokens that covers.
    pub covered: usize,
    /// The tokens in a whole link.
    pub link_tokens: usize,
}

impl TokenChain {
    /// The digests of the prefixes that have these rising ends. One that ends between two links has a shorter last
    /// link. `tokens` are those after the covered ones, and each end is past those too.
    pub fn digests(&mut self, mut tokens: &[[u8; 4]], ends: impl Iterator<Item = usize>) -> Vec<Digest> {
        let mut digests = Vec::with_capacity(ends.size_hint().0);
        for end in ends {
            let mut digest = Digest::default();
            while self.covered < end {
                let count = self.link_tokens.min(end - self.covered);
                digest = self.next_link(&tokens[..count]);
                if count < self.link_tokens {
                    break;
                }
                self.link.clear();
                self.link.extend(digest);
                self.covered += count;
                tokens = &tokens[count..];
            }
            digests.push(digest);
        }
        digests
    }

    fn next_link(&self, tokens: &[[u8; 4]]) -> Digest {
        Sha256::new().chain_update(&self.link).chain_update(tokens.as_flattened()).finalize().into()
    }
}

/// The keys of chunks that each follow the last: a hash of that key, of the chunk's tokens as 8 little-endian bytes each, and of
/// the encoded items `after`.
pub fn linked_keys<'a>(
    domain: &[u8],
    parent: &[u8],
    chunks: impl Iterator<Item = &'a [[u8; 8]]>,
    after: &[u8],
) -> Vec<Digest> {
    let mut keys: Vec<Digest> = Vec::new();
    for tokens in chunks {
        let parent = keys.last().map_or(parent, |key| key);
        let before = [&header(b'b', parent.len())[..], parent].concat();
        keys.push(Template { domain, before: &before, after }.hash(b'b', tokens.as_flattened()));
    }
    keys
}

fn header(tag: u8, length: usize) -> [u8; 9] {
    let mut header = [tag; 9];
    header[1..].copy_from_slice(&(length as u64).to_le_bytes());
    header
}
