//! The tables of clients and holds, and that of namespaces, which formats 1 and 2 have in place of scopes.
//! An entry's first word publishes it.

use super::{Control, Damaged, HEADER_BYTES, Memory, Page, checksum, halves, pair, to_key, to_words};
use crate::{ClientId, HoldId, Key, LayoutId, Namespace, Timestamp, limits};

/// Not zero, so that a table that was wiped is seen as damaged rather than as holding nothing.
const VACANT: u64 = u64::from_le_bytes(*b"(vacant)");

/// Beside a client's scope: the sidecar keeps its tenants apart, since its keys do not.
const SCOPED: u32 = 1 << 16;

const CLIENT_WORDS: usize = 8;
const NAMESPACE_WORDS: usize = 4 + NAME_WORDS;
const NAME_WORDS: usize = limits::MODEL_NAME_BYTES / 8;
const HOLD_WORDS: usize = 2;

const CLIENTS: usize = HEADER_BYTES as usize / 8;
const NAMESPACES: usize = CLIENTS + limits::CLIENTS * CLIENT_WORDS;
const HOLDS: usize = NAMESPACES + limits::NAMESPACES * NAMESPACE_WORDS;
pub(super) const END: usize = HOLDS + limits::HOLDS * HOLD_WORDS;

/// A place in the table of clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientSlot(pub u16);

/// A place in the table of scopes. In formats 1 and 2 it is one in the table of namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScopeId(pub u32);

impl ScopeId {
    /// The earlier formats have 16 bits for it, and a flag after those.
    pub(super) fn to_bits(self) -> u32 {
        self.0 & 0xffff | self.0 >> 16 << 17
    }

    pub(super) fn from_bits(bits: u32) -> Self {
        Self(bits & 0xffff | bits >> 17 << 16)
    }
}

/// A place in the table of holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HoldSlot(pub u32);

/// An attached client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClientEntry {
    /// The byte that it keeps locked.
    pub id: ClientId,
    /// The layout that it has mapped.
    pub layout: LayoutId,
    /// A scope that has its model's name.
    pub scope: ScopeId,
    /// As in `Attach`.
    pub identity: Option<Key>,
    /// As in `Attach`.
    pub keys_name_tenant: bool,
}

/// A pair of a model and a tenant, as formats 1 and 2 record it.
#[derive(Clone, Debug, PartialEq)]
pub struct NamespaceEntry {
    /// The names of both.
    pub name: Namespace,
    /// With no tenant, when the model was last cleared. With a tenant and no model, when the tenant was.
    pub cleared_at: Timestamp,
}

/// What a client may do with the pages that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldKind {
    /// It writes a part that is not committed yet.
    Reservation,
    /// It reads a part in place.
    View,
}

/// Pages that are not reused until a client lets go of them, or dies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HoldEntry {
    /// The client's number for it.
    pub id: HoldId,
    /// Whose it is.
    pub client: ClientSlot,
    /// Whether it is for writing or for reading.
    pub kind: HoldKind,
    /// The first page of the part that is held.
    pub head: Page,
}

impl<M: Memory> Control<M> {
    pub(super) fn empty_tables(&self) {
        (0..limits::CLIENTS as u16).for_each(|slot| self.set_client(ClientSlot(slot), None));
        (0..limits::NAMESPACES as u32).for_each(|slot| self.set_namespace(ScopeId(slot), None));
        (0..limits::HOLDS as u32).for_each(|slot| self.set_hold(HoldSlot(slot), None));
    }

    /// The client in this slot, unless it is vacant.
    pub fn client(&self, slot: ClientSlot) -> Result<Option<ClientEntry>, Damaged> {
        let start = CLIENTS + usize::from(slot.0) * CLIENT_WORDS;
        let Some(words) = self.checked::<{ CLIENT_WORDS - 1 }>(start, start + 1)? else { return Ok(None) };
        let (scope, has_identity) = halves(words[2]);
        Ok(Some(ClientEntry {
            id: ClientId(words[0]),
            layout: LayoutId(words[1]),
            scope: ScopeId::from_bits(scope),
            identity: (has_identity != 0).then(|| to_key(&words[3..])),
            keys_name_tenant: scope & SCOPED == 0,
        }))
    }

    /// Fills or vacates a client's slot.
    pub fn set_client(&self, slot: ClientSlot, entry: Option<&ClientEntry>) {
        let start = CLIENTS + usize::from(slot.0) * CLIENT_WORDS;
        self.memory.store(start, VACANT);
        let Some(entry) = entry else { return };
        let [a, b, c, d] = to_words(&entry.identity.map_or([0; 32], |identity| identity.0));
        let scoped = if entry.keys_name_tenant { 0 } else { SCOPED };
        let details = pair(entry.scope.to_bits() | scoped, entry.identity.is_some().into());
        let words = [entry.id.0, entry.layout.0, details, a, b, c, d];
        self.store_all(start + 1, &words);
        self.memory.store(start, checksum(words).into());
    }

    /// The namespace in this slot, unless it is vacant.
    pub fn namespace(&self, slot: ScopeId) -> Result<Option<NamespaceEntry>, Damaged> {
        let start = namespace_start(slot);
        let Some(words) = self.checked::<{ NAME_WORDS + 1 }>(start, start + 3)? else { return Ok(None) };
        let (model_bytes, tenant_bytes) = halves(words[0]);
        let mut text = words[1..].iter().flat_map(|word| word.to_le_bytes());
        let mut take =
            |bytes: u32| String::from_utf8(text.by_ref().take(bytes as usize).collect()).map_err(|_| Damaged);
        let name = Namespace { model: take(model_bytes)?, tenant: take(tenant_bytes)? };
        Ok(Some(NamespaceEntry { name, cleared_at: Timestamp(self.memory.load(start + 2)) }))
    }

    /// Fills or vacates a namespace's slot. To vacate it overwrites the names.
    pub fn set_namespace(&self, slot: ScopeId, entry: Option<&NamespaceEntry>) {
        let start = namespace_start(slot);
        self.memory.store(start, VACANT);
        let Some(entry) = entry else { return self.store_all(start + 1, &[0; NAMESPACE_WORDS - 1]) };
        let names = name_words(&entry.name);
        self.memory.store(start + 2, entry.cleared_at.0);
        self.store_all(start + 3, &names);
        self.memory.store(start, checksum(names).into());
    }

    /// The hold in this slot, unless it is vacant.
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

    /// The check is the low half of its word.
    fn checked<const WORDS: usize>(
        &self,
        check: usize,
        body: usize,
    ) -> Result<Option<[u64; WORDS]>, Damaged> {
        match self.memory.load(check) {
            VACANT => Ok(None),
            check => {
                let words = self.load_array(body);
                if halves(check).0 == checksum(words) { Ok(Some(words)) } else { Err(Damaged) }
            }
        }
    }
}

/// The lengths of the two names, and then one after the other.
fn name_words(Namespace { model, tenant }: &Namespace) -> Vec<u64> {
    let mut words = vec![pair(model.len() as u32, tenant.len() as u32)];
    words.extend(to_words::<NAME_WORDS>(format!("{model}{tenant}").as_bytes()));
    words
}

fn namespace_start(slot: ScopeId) -> usize {
    NAMESPACES + slot.0 as usize * NAMESPACE_WORDS
}

/// The top bit is set, which it is not in `VACANT`.
fn hold_word(entry: &HoldEntry) -> u64 {
    const _: () = assert!(limits::CLIENTS <= 0x400 && VACANT >> 63 == 0);
    let fields =
        pair(entry.head.0, u32::from(entry.client.0) | u32::from(entry.kind == HoldKind::View) << 10);
    fields | u64::from(checksum([fields, entry.id.0])) << 43 | 1 << 63
}
