//! Compresses KV without knowing its dtype. The even and the odd bytes are coded apart, since in 16-bit floats one
//! of the two planes has the exponents, which take few values. KV has no repeats, so zstd only does Huffman coding.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use bytes::Buf;
use zstd_safe::{CCtx, CParameter, DCtx, ParamSwitch};

/// Each plane of a block is one of zstd's blocks, and all of it stays in a core's own cache.
pub(super) const BLOCK_BYTES: usize = 256 << 10;
/// At this level zstd all but skips its search for repeats.
const LEVEL: i32 = -10_000;
/// Saving less than this fraction of the bytes is not worth unpacking them.
const LEAST_SAVING: usize = 32;
const TIMINGS: usize = 3;

thread_local! {
    static CODER: RefCell<Coder> = RefCell::new(Coder::new());
}

struct Coder {
    packer: CCtx<'static>,
    unpacker: DCtx<'static>,
    /// A block's even bytes, and then its odd ones.
    planes: Vec<u8>,
}

impl Coder {
    fn new() -> Self {
        let mut packer = CCtx::create();
        for parameter in
            [CParameter::CompressionLevel(LEVEL), CParameter::LiteralCompressionMode(ParamSwitch::Enable)]
        {
            packer.set_parameter(parameter).expect("zstd has this parameter");
        }
        Self { packer, unpacker: DCtx::create(), planes: vec![0; BLOCK_BYTES] }
    }
}

/// Returns how much of `packed` it has filled, unless the bytes do not pack. Both have the same length.
pub(super) fn pack(bytes: &[u8], packed: &mut [u8]) -> Option<usize> {
    CODER.with_borrow_mut(|Coder { packer, planes, .. }| {
        let mut end = 0;
        for block in bytes.chunks(BLOCK_BYTES) {
            let (even, odd) = planes[..block.len()].split_at_mut(block.len().div_ceil(2));
            split(block, even, odd);
            for plane in [even, odd] {
                let (prefix, rest) = packed[end..].split_first_chunk_mut::<4>()?;
                let length = packer.compress2(rest, plane).ok()?;
                *prefix = (length as u32).to_le_bytes();
                end += prefix.len() + length;
            }
        }
        (end < bytes.len() - bytes.len() / LEAST_SAVING).then_some(end)
    })
}

/// `None` unless they make exactly these bytes. zstd writes straight to its target, and allocates no window.
pub(super) fn unpack(mut packed: &[u8], bytes: &mut [u8]) -> Option<()> {
    CODER.with_borrow_mut(|Coder { unpacker, planes, .. }| {
        for block in bytes.chunks_mut(BLOCK_BYTES) {
            let (even, odd) = planes[..block.len()].split_at_mut(block.len().div_ceil(2));
            for plane in [&mut *even, &mut *odd] {
                let length = packed.try_get_u32_le().ok()? as usize;
                if unpacker.decompress(plane, packed.split_off(..length)?) != Ok(plane.len()) {
                    return None;
                }
            }
            join(even, odd, block);
        }
        packed.is_empty().then_some(())
    })
}

/// The speed of a link, in bytes a second, below which such bytes load sooner if they are packed. It times the
/// unpacking of their first block. `None` if that does not pack.
pub(crate) fn break_even(bytes: &[u8]) -> Option<f64> {
    let block = &bytes[..bytes.len().min(BLOCK_BYTES)];
    let mut packed = vec![0; block.len()];
    let length = pack(block, &mut packed)?;
    let mut unpacked = vec![0; block.len()];
    let mut least = Duration::MAX;
    for _ in 0..TIMINGS {
        let start = Instant::now();
        unpack(&packed[..length], &mut unpacked)?;
        least = least.min(start.elapsed());
    }
    Some((block.len() - length) as f64 / least.as_secs_f64())
}

fn split(block: &[u8], even: &mut [u8], odd: &mut [u8]) {
    let (pairs, last) = block.as_chunks::<2>();
    for ((pair, even), odd) in pairs.iter().zip(&mut *even).zip(odd) {
        let word = u16::from_le_bytes(*pair);
        (*even, *odd) = (word as u8, (word >> 8) as u8);
    }
    even[pairs.len()..].copy_from_slice(last);
}

fn join(even: &[u8], odd: &[u8], block: &mut [u8]) {
    let (pairs, last) = block.as_chunks_mut::<2>();
    for ((pair, &even), &odd) in pairs.iter_mut().zip(even).zip(odd) {
        *pair = (u16::from(even) | u16::from(odd) << 8).to_le_bytes();
    }
    last.copy_from_slice(&even[odd.len()..]);
}
