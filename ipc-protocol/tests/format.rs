use std::cell::Cell;

use kvsidecar_protocol::control::*;
use kvsidecar_protocol::{ClientId, HoldId, Key, LayoutId, Timestamp};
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
fn format_1_never_changes() {
    let geometry = Geometry::new(4096, 8).unwrap();
    let words = vec![Cell::new(0); geometry.control_bytes() as usize / 8];
    let control = Control::format(Words(&words), geometry, LayoutId(1));
    let (model, client, head, key) =
        (ModelSlot(2), ClientSlot(3), Page(4), Key(std::array::from_fn(|at| at as u8)));
    control
        .set_model(model, Some(&ModelEntry { name: "a model".into(), nonce: 5, cleared_at: Timestamp(11) }));
    control.set_client(
        client,
        Some(&ClientEntry { id: ClientId(6), layout: LayoutId(1), model, identity: Some(key) }),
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
        &Name { key, part: 1, parts: 2, model, is_anchored: false },
        control.next_generation(),
    );

    assert_eq!(control.generation_offset(Page(0)), 4772 << 10);
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.get().to_le_bytes()).collect();
    assert_eq!(
        hex::encode(Sha256::digest(bytes)),
        "19130446e03413d43b5c174ebb80bed351ee96057d7acc32e86fd8bdd330d067"
    );
}
