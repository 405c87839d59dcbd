use std::cell::Cell;

use kvsidecar_protocol::control::*;
use kvsidecar_protocol::{ClientId, HoldId, Key, LayoutId, Namespace, Timestamp};
use sha2::{Digest, Sha256};

struct Words<'a>(&'a [Cell<u64>]);

impl Memory for Words<'_> {
    fn load(&self, word: usize) -> u64 {
        self.0[word].get()
    }

    fn store(&self, word: usize, value: u64) {
        self.0[word].set(value);
    }
}

/// If this fails, users' pools no longer open: the change needs a new format version and a migration.
#[test]
fn the_formats_never_change() {
    let geometry = Geometry::new(4096, 8).unwrap();
    let words = vec![Cell::new(0); geometry.control_bytes() as usize / 8];
    let control = Control::format(Words(&words), geometry, LayoutId(1));
    let (model, client, head, key) =
        (ScopeId(2), ClientSlot(3), Page(4), Key(std::array::from_fn(|at| at as u8)));
    let name = Namespace::new("a model", "");
    let mut entry = NamespaceEntry { name, cleared_at: Timestamp(11) };
    control.set_namespace(model, Some(&entry));
    // Release 0.1 kept a random number in a namespace's second word.
    let leave_a_number = |slot: usize| words[(68 << 10) / 8 + 64 * slot + 1].set(5);
    leave_a_number(2);
    control.set_client(
        client,
        Some(&ClientEntry {
            id: ClientId(6),
            layout: LayoutId(1),
            scope: model,
            identity: Some(key),
            keys_name_tenant: true,
        }),
    );
    control.set_hold(HoldSlot(7), Some(&HoldEntry { id: HoldId(8), client, kind: HoldKind::View, head }));
    control.set_shape(9000, &[Run { start: head, pages: 2 }, Run { start: Page(1), pages: 1 }]);
    control.set_parent(head, Some(ParentLink { head: Page(0), stamp: 9 }));
    control.set_last_use(head, 10);
    control.set_owed(head, 12);
    control.set(Header::ClearedAt, 13);
    control.set(Header::Losses, 14);
    control.set_usage(head, 15);
    control.set(Header::Requests, 16);
    control.set(Header::Lead, 17);
    control.set_policy_row(18, Some(&std::array::from_fn(|at| at as u64)));
    control.publish(
        head,
        &Name { key, part: 1, parts: 2, scope: model, is_anchored: false },
        control.next_generation(),
    );

    assert_eq!(control.generation_offset(Page(0)), 4772 << 10);
    let digest = || {
        hex::encode(Sha256::digest(
            words.iter().flat_map(|word| word.get().to_le_bytes()).collect::<Vec<_>>(),
        ))
    };
    // Format 1 differs only in its version, as long as nothing new is used.
    control.set(Header::Version, 1 | u64::from(!1u32) << 32);
    assert_eq!(digest(), "19130446e03413d43b5c174ebb80bed351ee96057d7acc32e86fd8bdd330d067");
    assert_eq!(Format::of(&Words(&words)), Format::Known(geometry));

    entry.name.tenant = "a tenant".into();
    control.set_namespace(ScopeId(20), Some(&entry));
    leave_a_number(20);
    // Format 2 has a quota above the check.
    words[(68 << 10) / 8 + 64 * 20].update(|check| check | 20 << 32);
    control.set_birth(head, Timestamp(21 << 8));
    control.set_owner(Page(7), ScopeId(20));
    control.set(Header::Scrubbing, 1);
    control.set(Header::Sweeping, 1);
    control.set(Header::Version, 2 | u64::from(!2u32) << 32);
    assert_eq!(control.namespace(ScopeId(20)), Ok(Some(entry.clone())));
    assert_eq!(digest(), "2101199d813f5d42b71e2526cafab972ec9012c82a9b97f484740b9f5c474a88");

    let name = Name { key, part: 1, parts: 2, scope: ScopeId(0x7654_3210), is_anchored: true };
    let generation = control.next_generation();
    control.publish(head, &name, generation);
    control.write_format();
    assert_eq!((control.name(head, generation), control.owner(head)), (Ok(name), name.scope));
    assert_eq!(digest(), "e69efba9a0c3d146e33cccc50b9e32ea2f6413cd7f7c0228be583365a634a283");
}
