use kvsidecar_protocol::ClientId;
use kvsidecar_protocol::messages::Describe;

use super::PAGE;
use super::fleet::description;
use super::network::{Config, Network};
use crate::core::scopes::Selector;

#[test]
fn a_description_that_was_overtaken_changes_nothing() {
    let client = ClientId(7);
    let mut network = Network::new(0, Vec::new());
    network.start_pod(0, Config::new(PAGE, 8, Vec::new()));
    network.attach(0, client, "model");
    let mut files_after = |number, model| {
        network.call(0, &Describe { number, ..description(client, 0, model) });
        network.nodes[0].core.store().clients.get(client).unwrap().name.files()
    };
    assert_eq!(files_after(2, 1), Some(Selector::of_files("1")));
    assert_eq!(files_after(1, 0), Some(Selector::of_files("1")));
    assert_eq!(files_after(3, 2), Some(Selector::of_files("2")));
}
