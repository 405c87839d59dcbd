//! What is known of a key's last use. It fits the one word that a record and the history keep for it.

use super::class::Class;

/// The calls of a request, in the order in which it makes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    Lookup,
    Get,
    Put,
}

#[derive(Clone, Copy)]
pub enum Flag {
    /// The last key of its request so far.
    End = 1 << 2,
    /// One of the last two, so a request that goes on from here continues the same conversation.
    Tip = 1 << 3,
    /// Requests have parted ways after this key.
    Fork = 1 << 4,
    /// Its request has asked for it, and has yet to read or store it.
    Open = 1 << 5,
    /// It has come from a tier since this use, so finding it is no credit to the pool.
    Fetched = 1 << 6,
}

/// The flags' two lowest bits give the call that began the request.
const FIRST_CALL: u8 = 0b11;

/// The default is that of a key that nobody remembers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The number of the request.
    pub request: u32,
    /// Its class, unless it is a new end: see `class`.
    pub body: Class,
    pub uses: u8,
    /// How many requests of its conversation came before.
    pub turn: u8,
    flags: u8,
}

impl Usage {
    pub fn first(request: u32, body: Class, turn: u8, call: Call) -> Self {
        Self { request, body, uses: 1, turn, flags: call as u8 }
    }

    pub fn is_known(self) -> bool {
        self.uses > 0
    }

    pub fn class(self) -> Class {
        if self.is(Flag::End) && self.uses == 1 { Class::end(self.turn > 0) } else { self.body }
    }

    pub fn first_call(self) -> Call {
        match self.flags & FIRST_CALL {
            0 => Call::Lookup,
            1 => Call::Get,
            _ => Call::Put,
        }
    }

    pub fn is(self, flag: Flag) -> bool {
        self.flags & flag as u8 != 0
    }

    pub fn with(self, flag: Flag, value: bool) -> Self {
        Self { flags: if value { self.flags | flag as u8 } else { self.flags & !(flag as u8) }, ..self }
    }

    pub fn to_word(self) -> u64 {
        let traits = u32::from_le_bytes([self.body.index() as u8, self.uses, self.turn, self.flags]);
        u64::from(self.request) | u64::from(traits) << 32
    }

    /// A word that no use up to request `now` could have left is taken as no use at all.
    pub fn from_word(word: u64, now: u32) -> Self {
        let (request, [body, uses, turn, flags]) = (word as u32, ((word >> 32) as u32).to_le_bytes());
        let body = Class::from_index(body.into()).filter(|_| request <= now);
        body.map_or_else(Self::default, |body| Self { request, body, uses, turn, flags })
    }
}
