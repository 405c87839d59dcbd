//! The keys of all objects, by a SCAN of each primary on a connection of its own.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use kvsidecar_protocol::Key;

use super::node::Node;
use super::resp::{Connection, Reply, garbage};
use crate::core::Fault;
use crate::tiers::object::{OBJECT_PREFIX, parse_key};
use crate::tiers::tier::Listing;

/// Where a SCAN starts, and where it has ended.
const START: &str = "0";

pub(super) fn of(nodes: Vec<Arc<Node>>) -> Listing<'static> {
    let scan =
        |node| stream::try_unfold(Scan { node, connection: None, cursor: Some(START.into()) }, Scan::step);
    stream::iter(nodes).flat_map(scan).boxed()
}

struct Scan {
    node: Arc<Node>,
    connection: Option<Connection>,
    /// `None` after the last step.
    cursor: Option<String>,
}

impl Scan {
    async fn step(self) -> Result<Option<(Vec<Key>, Self)>, Fault> {
        let Self { node, connection, cursor: Some(cursor) } = self else { return Ok(None) };
        let mut connection = match connection {
            Some(connection) => connection,
            None => node.greet().await.map_err(|error| refused(&node, error))?,
        };
        let pattern = format!("{OBJECT_PREFIX}*");
        let reply = connection.ask(&["SCAN", &cursor, "MATCH", &pattern, "COUNT", "1000"]).await;
        if reply.is_err() && node.is_proxy() {
            return Err(refused(
                &node,
                "it is a proxy that has no SCAN, so clear through a sidecar that names each server",
            ));
        }
        let fields = match reply.map_err(|error| node.unreachable(error))? {
            Reply::List(fields) => fields,
            Reply::Error(text) => return Err(refused(&node, format!("{text:.200}"))),
            _ => Vec::new(),
        };
        let [Reply::Bytes(cursor), Reply::List(names)] = &fields[..] else {
            return Err(refused(&node, garbage()));
        };
        let key_of = |name: &Reply| match name {
            Reply::Bytes(name) => parse_key(name.strip_prefix(OBJECT_PREFIX.as_bytes())?),
            _ => None,
        };
        let cursor = Some(String::from_utf8_lossy(cursor).into_owned()).filter(|cursor| cursor != START);
        Ok(Some((
            names.iter().filter_map(key_of).collect(),
            Self { node, connection: Some(connection), cursor },
        )))
    }
}

/// One node that cannot be listed must not take a whole cluster out of use.
fn refused(node: &Node, reason: impl std::fmt::Display) -> Fault {
    Fault::Refused(format!("cannot list the objects of {}: {reason:#}", node.address))
}
