//! Any control segment gives a store whose books balance, and which can be emptied and restarted cleanly.
//!
//! Random bytes would never pass the checks, so the input writes well-formed entries with arbitrary contents,
//! and raw words over them.
#![no_main]

use kvsidecar::store::audit::Heap;
use kvsidecar::store::{Store, Survey};
use kvsidecar_protocol::control::*;
use kvsidecar_protocol::messages::{Attach, Reserve};
use kvsidecar_protocol::{ClientId, Generation, HoldId, Key, LayoutId, Namespace, Timestamp};

const PAGES: u8 = 16;

fn write(control: &Control<Heap>, heap: &Heap, [kind, a, b, c, d, e]: [u8; 6]) {
    let page = |byte: u8| Page((byte % PAGES).into());
    let extreme = [0, 1, u64::from(d), u64::MAX, 1 << 62, (1 << 62) - 1][usize::from(e % 6)];
    let (namespace, client) = (NamespaceSlot((b % 3).into()), ClientSlot((a % 3).into()));
    match kind % 9 {
        0 => {
            let runs = [(a, b), (c, d)]
                .map(|(start, pages)| Run { start: page(start), pages: (1 + pages % 3).into() });
            let runs = &runs[..usize::from(1 + e % 2)];
            control.set_shape(runs.iter().map(|run| 4096 * u64::from(run.pages)).sum(), runs);
        }
        1 => {
            let (part, parts) = ((c >> 6).into(), (c >> 4 & 3).into());
            let name = Name { key: Key([c % 4; 32]), part, parts, namespace, is_anchored: b >= 128 };
            control.publish(page(a), &name, Generation(extreme));
        }
        2 => control.set_parent(page(a), Some(ParentLink::new(Page(b.into()), Generation(extreme)))),
        3 => control.set_namespace(
            namespace,
            Some(&NamespaceEntry {
                name: Namespace::new(&(a % 3).to_string(), ["", "a"][usize::from(c % 2)]),
                quota: Some(d.into()),
                is_stopped: b % 2 == 0,
                cleared_at: Timestamp(extreme),
            }),
        ),
        4 => control.set_client(
            client,
            Some(&ClientEntry {
                id: ClientId(c.into()),
                layout: LayoutId(0),
                namespace,
                identity: None,
                keys_name_tenant: true,
            }),
        ),
        5 => {
            let kind = if c % 2 == 0 { HoldKind::View } else { HoldKind::Reservation };
            control.set_hold(
                HoldSlot(c.into()),
                Some(&HoldEntry { id: HoldId(extreme), client, kind, head: Page(b.into()) }),
            );
        }
        6 => control.set_usage(page(a), u64::from_le_bytes([e % 2, 0, 0, 0, b, c, d, e])),
        7 => control.set_policy_row(
            a.into(),
            Some(&[u64::from_le_bytes([0, 0, b, c, 0, 0, d, e]); POLICY_ROW_WORDS]),
        ),
        _ => heap.store(if b % 2 == 0 { a.into() } else { heap.words() - 1 - usize::from(a) }, extreme),
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let geometry = Geometry::new(4096, PAGES.into()).unwrap();
    let (heap, size) = (Heap::new(geometry), geometry.data_bytes());
    let control = Control::format(heap.clone(), geometry, LayoutId(0));
    bytes.as_chunks().0.iter().for_each(|&step| write(&control, &heap, step));
    let _ = Format::of(&heap);

    let mut store = Store::restore(control.clone(), Survey::take(&control, size, |client| client.0 % 2 == 0));
    store.grow_to(size);
    store.audit().unwrap();
    assert!(!Survey::take(&control, size, |_| true).found_damage());

    store.clients().collect::<Vec<_>>().into_iter().for_each(|client| store.detach(client));
    let client = ClientId(1000);
    store
        .attach(&Attach {
            version: 1,
            client,
            layout: control.layout(),
            model: "new".into(),
            identity: None,
            keys_name_tenant: true,
        })
        .unwrap();
    let all = Reserve { contiguous: true, ..Reserve::new(client, HoldId(0), vec![size]) };
    assert_eq!(store.reserve(&all).unwrap().extents.len(), 1);
});
