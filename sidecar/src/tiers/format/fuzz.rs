//! The fuzz target's body. Random bytes never pass a checksum, so it makes a real object, and then changes that as
//! one who can write to the store would: with checksums that fit.

use std::sync::Arc;

use futures_util::FutureExt;
use kvsidecar_protocol::{Key, Timestamp};

use super::{Decoded, HEADER_BYTES, Keyring, decode, decode_header, encode, header, planes};
use crate::core::{Header, Origin, ScopeName};

const KEY: Key = Key([7; 32]);
const EDITS: usize = 4;

/// Panics if a chunk does not come back, or if a changed object that is encrypted gives another.
pub(crate) fn decode_object(bytes: &[u8]) {
    decode_header(bytes, &KEY, &Keyring::default());
    // A frame's checksum is no obstacle to a forger, so any bytes can reach zstd.
    planes::unpack(bytes, &mut [0; 1000]);

    let Some((&[options, repeats], rest)) = bytes.split_first_chunk() else { return };
    let Some((edits, pattern)) = rest.split_at_checked(3 * EDITS).filter(|(_, rest)| !rest.is_empty()) else {
        return;
    };
    let chunk = pattern.repeat(1 + usize::from(repeats));
    let keys = if options & 1 == 0 { Keyring::default() } else { Keyring::new(&[[1; 32]]) };
    let scope = Arc::new(ScopeName::new("model", None, "tenant"));
    let origin = Origin { scope, birth: Timestamp(1), stamp: Some(Default::default()) };
    let original = Header { key: KEY, origin, lengths: vec![chunk.len() as u64] };
    let mut body = vec![0; chunk.len()];
    let (mut head, length) = run(encode(&original, &[&chunk], &mut body, &keys, options & 2 == 0));

    let edits = &edits.as_chunks::<3>().0[..usize::from(options >> 2) % (EDITS + 1)];
    for &[low, high, change] in edits {
        match usize::from(u16::from_le_bytes([low, high])) % (2 * HEADER_BYTES) {
            at @ ..HEADER_BYTES => head[at] ^= change,
            at => body[(at - HEADER_BYTES) % length] ^= change,
        }
    }
    header::set_check(&mut head);
    let mut pages: Vec<_> = body.chunks_mut(4096 << (options >> 5)).collect();
    let decoded = run(decode(&head, &KEY, &keys, &mut pages, length as u64));
    if edits.is_empty() || !keys.is_empty() && matches!(decoded, Decoded::Intact(_)) {
        assert!(decoded == Decoded::Intact(original) && body == chunk);
    }
}

/// For a future that only ever yields.
fn run<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    loop {
        if let Some(output) = future.as_mut().now_or_never() {
            return output;
        }
    }
}
