mod behaviour;
mod descriptions;
mod engine;
mod fixture;
mod fleet;
mod groups;
mod kept;
mod learning;
mod lifetime;
mod network;
mod room;
mod scale;
mod tenants;
mod tier;
mod tiers;
mod traffic;

use kvsidecar_protocol::messages::Attach;
use kvsidecar_protocol::{ClientId, Key};

use super::books::LAYOUT;

const PAGE: u64 = 4096;

fn key(chain: u64, index: u64) -> Key {
    let mut bytes = [0; 32];
    bytes[..8].copy_from_slice(&chain.to_le_bytes());
    bytes[8..16].copy_from_slice(&index.to_le_bytes());
    Key(bytes)
}

fn attach(client: ClientId) -> Attach {
    Attach {
        version: 1,
        client,
        layout: LAYOUT,
        model: "model".into(),
        identity: None,
        keys_name_tenant: true,
    }
}

/// `KVSIDECAR_DEV_SEEDS` gives another count, or a range such as `500..600`.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    let Ok(seeds) = std::env::var("KVSIDECAR_DEV_SEEDS") else { return 0..usual };
    let (start, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    start.parse().unwrap()..end.parse().unwrap()
}
