//! The tables of clients, namespaces and holds. An entry's first word publishes it.

use super::{Control, Damaged, HEADER_BYTES, Memory, Page, checksum, halves, pair, to_key, to_words};
use crate::{ClientId, HoldId, Key, LayoutId, Namespace, Timestamp, limits};

/// Not zero, so that a table that was wiped is seen as damaged rather than as holding nothing.
const VACANT: u64 = u64::from_le_bytes(*b"(vacant)");

/// Any other value of its word means that a model is not stopped. Release 0.1 left zero or an odd number there.
const STOPPED: u64 = u64::from_le_bytes(*b" stopped");

/// Beside a client's namespace: the sidecar keeps its tenants apart, since its keys do not.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientSlot(pub u16);

/// A place in the table of namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NamespaceSlot(pub u16);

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
    /// That of its model, with no tenant.
    pub namespace: NamespaceSlot,
    /// As in `Attach`.
    pub identity: Option<Key>,
    /// As in `Attach`.
    pub keys_name_tenant: bool,
}

/// A pair of a model and a tenant, with its state.
#[derive(Clone, Debug, PartialEq)]
pub struct NamespaceEntry {
    /// The names of both.
    pub name: Namespace,
    /// The most pages that its tenant may have, over all models.
    pub quota: Option<u32>,
    /// Whether the model's audits have stopped its hits. Only an entry with no tenant is ever stopped.
    pub is_stopped: bool,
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
        (0..limits::NAMESPACES as u16).for_each(|slot| self.set_namespace(NamespaceSlot(slot), None));
        (0..limits::HOLDS as u32).for_each(|slot| self.set_hold(HoldSlot(slot), None));
    }

    /// The client in this slot, unless it is vacant.
    pub fn client(&self, slot: ClientSlot) -> Result<Option<ClientEntry>, Damaged> {
        let start = CLIENTS + usize::from(slot.0) * CLIENT_WORDS;
        let Some(words) = self.checked::<{ CLIENT_WORDS - 1 }>(start, start + 1)? else { return Ok(None) };
        let (namespace, has_identity) = halves(words[2]);
        Ok(Some(ClientEntry {
            id: ClientId(words[0]),
            layout: LayoutId(words[1]),
            namespace: NamespaceSlot(namespace as u16),
            identity: (has_identity != 0).then(|| to_key(&words[3..])),
            keys_name_tenant: namespace & SCOPED == 0,
        }))
    }

    /// Fills or vacates a client's slot.
    pub fn set_client(&self, slot: ClientSlot, entry: Option<&ClientEntry>) {
        let start = CLIENTS + usize::from(slot.0) * CLIENT_WORDS;
        self.memory.store(start, VACANT);
        let Some(entry) = entry else { return };
        let [a, b, c, d] = to_words(&entry.identity.map_or([0; 32], |identity| identity.0));
        let scoped = if entry.keys_name_tenant { 0 } else { SCOPED };
        let details = pair(u32::from(entry.namespace.0) | scoped, entry.identity.is_some().into());
        let words = [entry.id.0, entry.layout.0, details, a, b, c, d];
        self.store_all(start + 1, &words);
        self.memory.store(start, checksum(words).into());
    }

    /// The namespace in this slot, unless it is vacant.
    pub fn namespace(&self, slot: NamespaceSlot) -> Result<Option<NamespaceEntry>, Damaged> {
        let start = namespace_start(slot);
        let Some(words) = self.checked::<{ NAME_WORDS + 1 }>(start, start + 3)? else { return Ok(None) };
        let (model_bytes, tenant_bytes) = halves(words[0]);
        let mut text = words[1..].iter().flat_map(|word| word.to_le_bytes());
        let mut take =
            |bytes: u32| String::from_utf8(text.by_ref().take(bytes as usize).collect()).map_err(|_| Damaged);
        let name = Namespace { model: take(model_bytes)?, tenant: take(tenant_bytes)? };
        let [first, stop, cleared_at] = self.load_array(start);
        let quota = halves(first).1.checked_sub(1);
        Ok(Some(NamespaceEntry {
            name,
            quota,
            is_stopped: stop == STOPPED,
            cleared_at: Timestamp(cleared_at),
        }))
    }

    /// Fills or vacates a namespace's slot.
    pub fn set_namespace(&self, slot: NamespaceSlot, entry: Option<&NamespaceEntry>) {
        let start = namespace_start(slot);
        self.memory.store(start, VACANT);
        let Some(entry) = entry else { return };
        self.store_all(start + 3, &name_words(&entry.name));
        self.update_namespace(slot, entry);
    }

    /// For an entry whose name stays. The other fields are outside the check, so each changes in one store.
    pub fn update_namespace(&self, slot: NamespaceSlot, entry: &NamespaceEntry) {
        let start = namespace_start(slot);
        self.store_all(start + 1, &[if entry.is_stopped { STOPPED } else { 0 }, entry.cleared_at.0]);
        let quota = entry.quota.map_or(0, |pages| pages + 1);
        self.memory.store(start, pair(checksum(name_words(&entry.name)), quota));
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

fn namespace_start(slot: NamespaceSlot) -> usize {
    NAMESPACES + usize::from(slot.0) * NAMESPACE_WORDS
}

/// The top bit is set, which it is not in `VACANT`.
fn hold_word(entry: &HoldEntry) -> u64 {
    const _: () = assert!(limits::CLIENTS <= 0x400 && VACANT >> 63 == 0);
    let fields =
        pair(entry.head.0, u32::from(entry.client.0) | u32::from(entry.kind == HoldKind::View) << 10);
    fields | u64::from(checksum([fields, entry.id.0])) << 43 | 1 << 63
}
