use std::sync::Arc;

use fastrand::Rng;
use kvsidecar_protocol::{Key, Timestamp};

use super::*;
use crate::core::{Origin, ScopeName, Selector, Stamp};

const KEY: Key = Key([7; 32]);

fn keyring(keys: &[u8]) -> Keyring {
    Keyring::new(&keys.iter().map(|&byte| [byte; 32]).collect::<Vec<_>>())
}

/// Stretches with few odd bytes, as floats have, between stretches that do not pack.
fn chunk(length: usize, rng: &mut Rng) -> Vec<u8> {
    (0..length)
        .map(|at| if at % 2 == 1 && (at >> 19) % 3 != 1 { rng.u8(60..64) } else { rng.u8(..) })
        .collect()
}

fn header_for(lengths: Vec<u64>) -> Header {
    let name = ScopeName::new(&"é".repeat(200), Some(Selector(4)), &"ü".repeat(40));
    let scope = Arc::new(name.with_files(Some(Selector(2))));
    Header { key: KEY, origin: Origin { scope, birth: Timestamp(3), stamp: Some(Stamp(6)) }, lengths }
}

#[derive(Clone)]
struct Stored {
    header: Box<HeaderBytes>,
    body: Vec<u8>,
}

impl Stored {
    async fn new(header: &Header, chunk: &[u8], keys: &Keyring, compresses: bool) -> Self {
        let mut body = vec![0; chunk.len()];
        let pages: Vec<_> = chunk.chunks(700_001).collect();
        let (header, length) = encode(header, &pages, &mut body, keys, compresses).await;
        body.truncate(length);
        Self { header, body }
    }

    /// Into `length` bytes of pages that lie in pieces of this size.
    async fn load(&self, keys: &Keyring, length: usize, piece: usize) -> (Decoded, Vec<u8>) {
        let mut bytes = self.body.clone();
        bytes.resize(length, 0xee);
        let mut pages: Vec<_> = bytes.chunks_mut(piece).collect();
        (decode(&self.header, &KEY, keys, &mut pages, self.body.len() as u64).await, bytes)
    }
}

#[tokio::test]
async fn any_chunk_comes_back_in_place_however_its_pages_lie() {
    let mut rng = Rng::with_seed(1);
    for length in [1, 2, 4097, 256 << 10, (256 << 10) + 1, 1_800_001, (12 << 20) + 3] {
        let (header, chunk) = (header_for(vec![length as u64]), chunk(length, &mut rng));
        for (keys, compresses) in [(keyring(&[]), true), (keyring(&[1]), true), (keyring(&[1]), false)] {
            let stored = Stored::new(&header, &chunk, &keys, compresses).await;
            assert_eq!(stored.body.len() < length * 4 / 5, compresses && length > 2, "{length}");
            for piece in [4096, 300_001, length] {
                let (decoded, bytes) = stored.load(&keys, length, piece).await;
                assert!(decoded == Decoded::Intact(header.clone()) && bytes == chunk, "{length} in {piece}");
            }
        }
    }
}

#[tokio::test]
async fn the_largest_header_comes_back() {
    let header = header_for(vec![28_500; Header::MAX_PARTS]);
    let chunk = vec![0; header.payload_bytes() as usize];
    assert_eq!(frames::ranges(chunk.len()).len(), frames::MOST_FRAMES);
    let stored = Stored::new(&header, &chunk, &keyring(&[1]), false).await;
    assert_eq!(decode_header(&stored.header[..], &KEY, &keyring(&[1])), Decoded::Intact(header));
}

#[tokio::test]
async fn the_first_key_writes_and_all_read_but_nothing_plain_is_served() {
    let (header, chunk) = (header_for(vec![5000]), chunk(5000, &mut Rng::with_seed(2)));
    let read = |bytes: &HeaderBytes, keys| decode_header(bytes, &KEY, &keyring(keys));
    let stored = Stored::new(&header, &chunk, &keyring(&[2, 1]), true).await;
    assert_eq!(read(&stored.header, &[3, 2]), Decoded::Intact(header.clone()));
    for keys in [&[][..], &[1]] {
        assert_eq!(read(&stored.header, keys), Decoded::Locked { birth: Timestamp(3) });
    }
    let again = Stored::new(&header, &chunk, &keyring(&[2, 1]), true).await;
    assert_ne!(again.body[..16], stored.body[..16], "each object has a key of its own");

    let packed = Stored::new(&header, &chunk, &keyring(&[]), true).await;
    for plain in [packed.header, encode_plain(&header, &[&chunk])] {
        assert_eq!(read(&plain, &[1]), Decoded::Plain(header.clone()));
    }
}

#[tokio::test]
async fn no_change_by_one_who_lacks_the_key_is_served() {
    const FRAME: usize = 256 << 10;
    let (keys, header) = (keyring(&[1]), header_for(vec![2 * FRAME as u64]));
    let chunk = chunk(2 * FRAME, &mut Rng::with_seed(3));
    let stored = Stored::new(&header, &chunk, &keys, false).await;
    for at in 0..header::SPARE.end {
        let mut forged = stored.header.clone();
        forged[at] ^= 1;
        header::set_check(&mut forged);
        let key = Key(*forged[32..].first_chunk().unwrap());
        assert!(!matches!(decode_header(&forged[..], &key, &keys), Decoded::Intact(_)), "byte {at}");
    }
    let other = Stored::new(&header, &chunk, &keys, false).await;
    let (mut flipped, mut swapped) = (stored.body.clone(), stored.body.clone());
    flipped[FRAME] ^= 1;
    swapped.rotate_left(FRAME);
    for body in [flipped, swapped, other.body, stored.body[..FRAME].to_vec()] {
        let forged = Stored { body, ..stored.clone() };
        assert_eq!(forged.load(&keys, 2 * FRAME, FRAME).await.0, Decoded::Damaged);
    }
}

#[tokio::test]
async fn a_small_object_that_would_unpack_to_more_than_its_pages_is_refused() {
    let chunk = vec![0; 8 << 20];
    let stored = Stored::new(&header_for(vec![8 << 20]), &chunk, &keyring(&[]), true).await;
    assert!(stored.body.len() < 4096);
    assert_eq!(stored.load(&keyring(&[]), 4096, 4096).await.0, Decoded::Damaged);

    let mut packed = vec![0; chunk.len()];
    let length = planes::pack(&chunk, &mut packed).unwrap();
    assert_eq!(planes::unpack(&packed[..length], &mut [0; 4096]), None);
}

#[test]
fn the_fuzz_target_passes_on_random_inputs() {
    let mut rng = Rng::with_seed(4);
    for _ in 0..3000 {
        let mut bytes = vec![0; rng.usize(..600)];
        rng.fill(&mut bytes);
        fuzz::decode_object(&bytes);
    }
}
