mod behaviour;
mod engine;
pub mod fixture;
mod groups;
mod learning;
mod lifetime;
mod room;
mod simulation;
mod tenants;
mod traffic;

use kvsidecar_protocol::control::{Control, Geometry};
use kvsidecar_protocol::messages::Attach;
use kvsidecar_protocol::{ClientId, Key, LayoutId};

use super::audit::Heap;
use super::{Store, Survey};

pub const PAGE: u64 = 4096;
const LAYOUT: LayoutId = LayoutId(7);

fn key(chain: u64, index: u64) -> Key {
    let mut bytes = [0; 32];
    bytes[..8].copy_from_slice(&chain.to_le_bytes());
    bytes[8..16].copy_from_slice(&index.to_le_bytes());
    Key(bytes)
}

pub fn empty_pool(page_bytes: u64, pages: u64) -> (Heap, Control<Heap>) {
    let geometry = Geometry::new(page_bytes, pages).unwrap();
    let heap = Heap::new(geometry);
    (heap.clone(), Control::format(heap, geometry, LAYOUT))
}

fn open(control: &Control<Heap>, is_alive: impl Fn(ClientId) -> bool) -> (Store<Heap>, bool) {
    let bytes = control.geometry().data_bytes();
    let survey = Survey::take(control, bytes, is_alive);
    let damaged = survey.found_damage();
    let mut store = Store::restore(control.clone(), survey);
    store.grow_to(bytes);
    (store, damaged)
}

pub fn attach(client: ClientId) -> Attach {
    Attach {
        version: 1,
        client,
        layout: LAYOUT,
        model: "model".into(),
        identity: None,
        keys_name_tenant: true,
    }
}
