//! The tables of clients, models and holds. An entry's first word publishes it.

use super::{Control, Damaged, HEADER_BYTES, Memory, Page, checksum, halves, pair, to_key, to_words};
use crate::{ClientId, HoldId, Key, LayoutId, Timestamp, limits};

/// Not zero, so that a table that was wiped is seen as damaged rather than as holding nothing.
const VACANT: u64 = u64::from_le_bytes(*b"(vacant)");

const CLIENT_WORDS: usize = 8;
const MODEL_WORDS: usize = 4 + NAME_WORDS;
const NAME_WORDS: usize = limits::MODEL_NAME_BYTES / 8;
const HOLD_WORDS: usize = 2;

const CLIENTS: usize = HEADER_BYTES as usize / 8;
const MODELS: usize = CLIENTS + limits::CLIENTS * CLIENT_WORDS;
const HOLDS: usize = MODELS + limits::MODELS * MODEL_WORDS;
pub(super) const END: usize = HOLDS + limits::HOLDS * HOLD_WORDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientSlot(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModelSlot(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HoldSlot(pub u32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClientEntry {
    pub id: ClientId,
    pub layout: LayoutId,
    pub model: ModelSlot,
    pub identity: Option<Key>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelEntry {
    pub name: String,
    pub nonce: u64,
    pub cleared_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldKind {
    Reservation,
    View,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HoldEntry {
    pub id: HoldId,
    pub client: ClientSlot,
    pub kind: HoldKind,
    /// The first page of the part that is held.
    pub head: Page,
}

impl<M: Memory> Control<M> {
    pub(super) fn empty_tables(&self) {
        (0..limits::CLIENTS as u16).for_each(|slot| self.set_client(ClientSlot(slot), None));
        (0..limits::MODELS as u16).for_each(|slot| self.set_model(ModelSlot(slot), None));
        (0..limits::HOLDS as u32).for_each(|slot| self.set_hold(HoldSlot(slot), None));
    }

    pub fn client(&self, slot: ClientSlot) -> Result<Option<ClientEntry>, Damaged> {
        let start = CLIENTS + usize::from(slot.0) * CLIENT_WORDS;
        let Some(words) = self.checked::<{ CLIENT_WORDS - 1 }>(start, start + 1)? else { return Ok(None) };
        let (model, has_identity) = halves(words[2]);
        Ok(Some(ClientEntry {
            id: ClientId(words[0]),
            layout: LayoutId(words[1]),
            model: ModelSlot(model as u16),
            identity: (has_identity != 0).then(|| to_key(&words[3..])),
        }))
    }

    pub fn set_client(&self, slot: ClientSlot, entry: Option<&ClientEntry>) {
        let start = CLIENTS + usize::from(slot.0) * CLIENT_WORDS;
        self.memory.store(start, VACANT);
        let Some(entry) = entry else { return };
        let [a, b, c, d] = to_words(&entry.identity.map_or([0; 32], |identity| identity.0));
        let details = pair(entry.model.0.into(), entry.identity.is_some().into());
        self.publish_entry(start, start + 1, &[entry.id.0, entry.layout.0, details, a, b, c, d]);
    }

    pub fn model(&self, slot: ModelSlot) -> Result<Option<ModelEntry>, Damaged> {
        let start = model_start(slot);
        let Some(words) = self.checked::<{ NAME_WORDS + 1 }>(start, start + 3)? else { return Ok(None) };
        let name = words[1..].iter().flat_map(|word| word.to_le_bytes()).take(words[0] as usize).collect();
        let name = String::from_utf8(name).map_err(|_| Damaged)?;
        let [nonce, cleared_at] = self.load_array(start + 1);
        Ok(Some(ModelEntry { name, nonce, cleared_at: Timestamp(cleared_at) }))
    }

    pub fn set_model(&self, slot: ModelSlot, entry: Option<&ModelEntry>) {
        let start = model_start(slot);
        self.memory.store(start, VACANT);
        let Some(entry) = entry else { return };
        self.set_nonce(slot, entry.nonce);
        self.set_cleared_at(slot, entry.cleared_at);
        let mut words = vec![entry.name.len() as u64];
        words.extend(to_words::<NAME_WORDS>(entry.name.as_bytes()));
        self.publish_entry(start, start + 3, &words);
    }

    /// The nonce is outside the check, so that one store changes it.
    pub fn set_nonce(&self, slot: ModelSlot, nonce: u64) {
        self.memory.store(model_start(slot) + 1, nonce);
    }

    /// Outside the check, like the nonce.
    pub fn set_cleared_at(&self, slot: ModelSlot, time: Timestamp) {
        self.memory.store(model_start(slot) + 2, time.0);
    }

    pub fn hold(&self, slot: HoldSlot) -> Result<Option<HoldEntry>, Damaged> {
        let start = HOLDS + slot.0 as usize * HOLD_WORDS;
        let word = self.memory.load(start);
        if word == VACANT {
            return Ok(None);
        }
        let (head, details) = halves(word);
        let entry = HoldEntry {
            id: HoldId(self.memory.load(start + 1)),
            client: ClientSlot(details as u16 & 0x3ff),
            kind: if details & 0x400 == 0 { HoldKind::Reservation } else { HoldKind::View },
            head: Page(head),
        };
        if hold_word(&entry) == word { Ok(Some(entry)) } else { Err(Damaged) }
    }

    /// Writing over the same hold changes its kind in one store.
    pub fn set_hold(&self, slot: HoldSlot, entry: Option<&HoldEntry>) {
        let start = HOLDS + slot.0 as usize * HOLD_WORDS;
        if let Some(entry) = entry {
            self.memory.store(start + 1, entry.id.0);
        }
        self.memory.store(start, entry.map_or(VACANT, hold_word));
    }

    fn checked<const WORDS: usize>(
        &self,
        check: usize,
        body: usize,
    ) -> Result<Option<[u64; WORDS]>, Damaged> {
        match self.memory.load(check) {
            VACANT => Ok(None),
            check => {
                let words = self.load_array(body);
                if check == u64::from(checksum(words)) { Ok(Some(words)) } else { Err(Damaged) }
            }
        }
    }

    fn publish_entry(&self, check: usize, body: usize, words: &[u64]) {
        self.store_all(body, words);
        self.memory.store(check, checksum(words.iter().copied()).into());
    }
}

fn model_start(slot: ModelSlot) -> usize {
    MODELS + usize::from(slot.0) * MODEL_WORDS
}

/// The top bit is set, which it is not in `VACANT`.
fn hold_word(entry: &HoldEntry) -> u64 {
    const _: () = assert!(limits::CLIENTS <= 0x400 && VACANT >> 63 == 0);
    let fields =
        pair(entry.head.0, u32::from(entry.client.0) | u32::from(entry.kind == HoldKind::View) << 10);
    fields | u64::from(checksum([fields, entry.id.0])) << 43 | 1 << 63
}
