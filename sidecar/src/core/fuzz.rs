//! Any records give a store whose books balance, and which can be emptied and restarted cleanly.
//!
//! Random bytes would never pass the checks, so the input writes well-formed entries with arbitrary contents,
//! and raw words over them.

use kvsidecar_protocol::control::*;
use kvsidecar_protocol::messages::{Attach, Reserve};
use kvsidecar_protocol::{ClientId, Generation, HoldId, Key, Namespace, Timestamp};

use super::books::{self, Heap, LAYOUT};
use super::scopes::{Erasure, Reach, ScopeName, Scopes, Selector};
use super::store::put;
use crate::config::Eviction;

const PAGES: u8 = 16;

/// Panics if the pool that these bytes describe breaks a rule.
pub fn open_pool(bytes: &[u8]) {
    let heap = Heap::new(4096, PAGES.into());
    bytes.as_chunks().0.iter().for_each(|&step| write(&heap, step));
    let _ = Format::of(&heap);

    let (mut store, _) = heap.open(Eviction::Learned, |client| client.0 % 2 == 0);
    books::check(&mut store);
    let (mut store, is_damaged) = heap.open(Eviction::Learned, |_| true);
    assert!(!is_damaged, "damage has outlasted its repair");

    let clients: Vec<ClientId> = store.clients.iter().map(|client| client.entry.id).collect();
    clients.into_iter().for_each(|client| store.detach(client));
    let (client, layout, model) = (ClientId(1000), store.control.layout(), "new".into());
    let attach = Attach { version: 1, client, layout, model, identity: None, keys_name_tenant: true };
    store.attach(&attach).expect("no client is left");
    let all = Reserve::new(client, HoldId(0), vec![store.geometry().data_bytes()]);
    let reserved = put::reserve(&mut store, &Reserve { contiguous: true, ..all }).expect("it is valid");
    assert_eq!(reserved.extents.len(), 1, "the pool cannot be emptied");
}

fn write(heap: &Heap, [kind, a, b, c, d, e]: [u8; 6]) {
    let control = heap.control();
    let page = |byte: u8| Page((byte % PAGES).into());
    let extreme = [0, 1, u64::from(d), u64::MAX, 1 << 62, (1 << 62) - 1][usize::from(e % 6)];
    let (scope, client) = (ScopeId((b % 3).into()), ClientSlot((a % 3).into()));
    let (model, tenant) = ((a % 3).to_string(), ["", "a"][usize::from(c % 2)]);
    let scopes = || Scopes::load(&control, heap.table(0), heap.table(1)).expect("the heap has room");
    match kind % 12 {
        0 => {
            let run = |(start, pages): (u8, u8)| Run { start: page(start), pages: (1 + pages % 3).into() };
            let runs = &[(a, b), (c, d)].map(run)[..usize::from(1 + e % 2)];
            control.set_shape(runs.iter().map(|run| 4096 * u64::from(run.pages)).sum(), runs);
        }
        1 => {
            let (part, parts) = ((c >> 6).into(), (c >> 4 & 3).into());
            let name = Name { key: Key([c % 4; 32]), part, parts, scope, is_anchored: b >= 128 };
            control.publish(page(a), &name, Generation(extreme));
        }
        2 => control.set_parent(page(a), Some(ParentLink::new(Page(b.into()), Generation(extreme)))),
        3 => {
            let entry =
                NamespaceEntry { name: Namespace::new(&model, tenant), cleared_at: Timestamp(extreme) };
            control.set_namespace(scope, Some(&entry));
        }
        4 => {
            let id = ClientId(c.into());
            let entry = ClientEntry { id, layout: LAYOUT, scope, identity: None, keys_name_tenant: true };
            control.set_client(client, Some(&entry));
        }
        5 => {
            let kind = if c % 2 == 0 { HoldKind::View } else { HoldKind::Reservation };
            let entry = HoldEntry { id: HoldId(extreme), client, kind, head: Page(b.into()) };
            control.set_hold(HoldSlot(c.into()), Some(&entry));
        }
        6 => control.set_usage(page(a), u64::from_le_bytes([e % 2, 0, 0, 0, b, c, d, e])),
        7 => {
            let word = u64::from_le_bytes([0, 0, b, c, 0, 0, d, e]);
            control.set_policy_row(a.into(), Some(&[word; POLICY_ROW_WORDS]));
        }
        8 => _ = scopes().open(&ScopeName::new(&model, None, tenant)),
        9 => {
            let reach = [Reach::Local, Reach::Shared, Reach::Timed][usize::from(b % 3)];
            let erasure =
                Erasure::new(Selector::of_unknown_weights(&model), Timestamp(extreme), reach, d.into());
            _ = scopes().erase(vec![erasure], Timestamp(extreme));
        }
        10 => _ = heap.table(usize::from(a % 2)).write(usize::from(b) * 4, &[c]),
        _ => heap.store(if b % 2 == 0 { a.into() } else { heap.words() - 1 - usize::from(a) }, extreme),
    }
}
