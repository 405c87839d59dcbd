//! A first pass over a message that allocates nothing. It reads the envelope and applies the limits on
//! shape, so that decoding never recurses or allocates on a sender's say-so.

use rmp::Marker;

use crate::limits;
use crate::messages::{Code, Refusal};

/// The fields that any message may have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Envelope<'a> {
    /// The message's `type`.
    pub kind: Option<&'a str>,
    /// The request's number, which its reply repeats.
    pub seq: Option<u64>,
    /// The id in one of LMCache's messages, which a refusal repeats.
    pub lookup_id: Option<&'a str>,
}

/// Fills `envelope` as far as the message can be read.
pub(crate) fn scan<'a>(message: &'a [u8], envelope: &mut Envelope<'a>) -> Result<(), Refusal> {
    let mut scanner = Scanner { rest: message, values: 0 };
    let fields = rmp::decode::read_map_len(&mut scanner.rest)
        .map_err(|_| Code::Malformed.because("a message must be one msgpack map"))?;
    for _ in 0..within_batch(fields as usize)? {
        let name = text(scanner.value(1)?)
            .ok_or_else(|| Code::Malformed.because("a field's name must be a string"))?;
        let mut value = scanner
            .value(1)
            .map_err(|refusal| refusal.code.because(format!("{}: {refusal}", shorten(name, 64))))?;
        match name {
            "type" => envelope.kind = text(value),
            "seq" => envelope.seq = rmp::decode::read_int(&mut value).ok(),
            "lookup_id" => envelope.lookup_id = text(value).filter(|id| id.len() <= limits::ID_BYTES),
            _ => {}
        }
    }
    match scanner.rest.len() {
        0 => Ok(()),
        extra => Err(Code::Malformed.because(format!("{extra} bytes follow the message's map"))),
    }
}

/// Keeps a sender's text from filling a reply or a log.
pub(crate) fn shorten(text: &str, characters: usize) -> &str {
    text.char_indices().nth(characters).map_or(text, |(end, _)| &text[..end])
}

fn text(value: &[u8]) -> Option<&str> {
    rmp::decode::read_str_from_slice(value).ok().map(|(text, _)| text)
}

fn within_batch(items: usize) -> Result<usize, Refusal> {
    if items > limits::BATCH {
        return Err(
            Code::Limit.because(format!("{items} items are past the batch limit of {}", limits::BATCH))
        );
    }
    Ok(items)
}

struct Scanner<'a> {
    rest: &'a [u8],
    values: usize,
}

impl<'a> Scanner<'a> {
    /// Steps over one value and returns its encoding.
    fn value(&mut self, depth: usize) -> Result<&'a [u8], Refusal> {
        self.values += 1;
        if depth > limits::NESTING {
            return Err(Code::Limit.because(format!("past the nesting limit of {}", limits::NESTING)));
        }
        if self.values > limits::VALUES {
            return Err(Code::Limit.because(format!("past the limit of {} values", limits::VALUES)));
        }
        let start = self.rest;
        let (bytes, values) = match Marker::from_u8(self.number(1)? as u8) {
            Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => (0, 0),
            Marker::U8 | Marker::I8 => (1, 0),
            Marker::U16 | Marker::I16 | Marker::FixExt1 => (2, 0),
            Marker::U32 | Marker::I32 | Marker::F32 => (4, 0),
            Marker::U64 | Marker::I64 | Marker::F64 => (8, 0),
            Marker::FixStr(length) => (length.into(), 0),
            Marker::Str8 | Marker::Bin8 => (self.number(1)?, 0),
            Marker::Str16 | Marker::Bin16 => (self.number(2)?, 0),
            Marker::Str32 | Marker::Bin32 => (self.number(4)?, 0),
            Marker::FixExt2 => (3, 0),
            Marker::FixExt4 => (5, 0),
            Marker::FixExt8 => (9, 0),
            Marker::FixExt16 => (17, 0),
            Marker::Ext8 => (1 + self.number(1)?, 0),
            Marker::Ext16 => (1 + self.number(2)?, 0),
            Marker::Ext32 => (1 + self.number(4)?, 0),
            Marker::FixArray(items) => (0, items.into()),
            Marker::Array16 => (0, self.number(2)?),
            Marker::Array32 => (0, within_batch(self.number(4)?)?),
            Marker::FixMap(items) => (0, 2 * usize::from(items)),
            Marker::Map16 => (0, 2 * self.number(2)?),
            Marker::Map32 => (0, 2 * within_batch(self.number(4)?)?),
            Marker::Reserved => return Err(Code::Malformed.because("0xc1 is not msgpack")),
        };
        self.take(bytes)?;
        for _ in 0..values {
            self.value(depth + 1)?;
        }
        Ok(&start[..start.len() - self.rest.len()])
    }

    fn number(&mut self, bytes: usize) -> Result<usize, Refusal> {
        Ok(self.take(bytes)?.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    fn take(&mut self, bytes: usize) -> Result<&'a [u8], Refusal> {
        self.rest.split_off(..bytes).ok_or_else(|| Code::Malformed.because("the message ends early"))
    }
}
