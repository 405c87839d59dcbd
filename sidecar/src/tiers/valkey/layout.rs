//! Which node has which key, as far as we know. A single server is a layout with no slots.

use std::sync::Arc;

use hashbrown::HashMap;

use super::node::Node;
use super::resp::Reply;
use super::settings::{Address, Settings};

const SLOTS: usize = 16384;
/// Bounds what redirections can add. A cluster has at most this many primaries.
const NODES: usize = SLOTS;

/// The first slot, the last, and their primary.
pub(crate) type Range = (usize, usize, Address);

pub(crate) struct Layout {
    settings: Arc<Settings>,
    /// The server in the URL, which has every key unless there is a cluster.
    first: Arc<Node>,
    nodes: HashMap<Address, Arc<Node>>,
    owners: Vec<Option<Arc<Node>>>,
}

impl Layout {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        let first = Arc::new(Node::new(settings.seeds[0].clone(), settings.clone()));
        Self { settings, first, nodes: HashMap::new(), owners: Vec::new() }
    }

    pub(crate) fn is_cluster(&self) -> bool {
        !self.nodes.is_empty()
    }

    /// A cluster's primaries, or the single server.
    pub(crate) fn nodes(&self) -> Vec<Arc<Node>> {
        if self.is_cluster() { self.nodes.values().cloned().collect() } else { vec![self.first.clone()] }
    }

    /// Whom to ask for the layout, the likeliest to answer first.
    pub(crate) fn discovery_nodes(&self) -> Vec<Arc<Node>> {
        let mut nodes = self.nodes();
        for seed in &self.settings.seeds {
            if nodes.iter().all(|node| node.address != *seed) {
                nodes.push(Arc::new(Node::new(seed.clone(), self.settings.clone())));
            }
        }
        nodes.sort_by_key(|node| node.is_lost());
        nodes
    }

    pub(crate) fn owner(&self, name: &str) -> Arc<Node> {
        let owner = if self.owners.is_empty() { None } else { self.owners[slot(name)].as_ref() };
        owner.or_else(|| self.nodes.values().find(|node| !node.is_lost())).unwrap_or(&self.first).clone()
    }

    /// No ranges make it a single server.
    pub(crate) fn replace(&mut self, ranges: Vec<Range>) {
        let mut known = std::mem::take(&mut self.nodes);
        self.owners.clear();
        for (start, end, address) in ranges {
            self.nodes.extend(known.remove_entry(&address));
            let node = self.node(address);
            self.assign(start, end, node);
        }
    }

    /// The node that a MOVED or an ASK names, as in `3999 10.0.0.7:6379`. Only the first is for good.
    pub(crate) fn redirect(&mut self, text: &str, from: &Address, is_for_good: bool) -> Option<Arc<Node>> {
        let (slot, address) = text.split_once(' ')?;
        let slot = slot.parse().ok().filter(|&slot| slot < SLOTS)?;
        let address = Address::parse(address).and_then(|to| resolve(&to.host, to.port, from))?;
        let node = self.node(address)?;
        if is_for_good {
            self.assign(slot, slot, Some(node.clone()));
        }
        Some(node)
    }

    fn node(&mut self, address: Address) -> Option<Arc<Node>> {
        if self.nodes.len() >= NODES {
            return self.nodes.get(&address).cloned();
        }
        let new = |address: &Address| Arc::new(Node::new(address.clone(), self.settings.clone()));
        Some(self.nodes.entry(address).or_insert_with_key(new).clone())
    }

    fn assign(&mut self, start: usize, end: usize, node: Option<Arc<Node>>) {
        self.owners.resize(SLOTS, None);
        self.owners[start..=end].fill(node);
    }
}

/// Reads the reply to CLUSTER SLOTS, and leaves out what makes no sense.
pub(crate) fn ranges(entries: &[Reply], from: &Address) -> Vec<Range> {
    let range = |entry: &Reply| {
        let Reply::List(fields) = entry else { return None };
        let [Reply::Number(start), Reply::Number(end), Reply::List(primary), ..] = &fields[..] else {
            return None;
        };
        let (host, port) = match &primary[..] {
            [Reply::Bytes(host), Reply::Number(port), ..] => (str::from_utf8(host).ok()?, *port),
            [Reply::Nil, Reply::Number(port), ..] => ("", *port),
            _ => return None,
        };
        let address = resolve(host, port.try_into().ok()?, from)?;
        let (start, end) = (usize::try_from(*start).ok()?, usize::try_from(*end).ok()?);
        (start <= end && end < SLOTS).then_some((start, end, address))
    };
    entries.iter().take(SLOTS).filter_map(range).collect()
}

/// A node leaves out a host that is the one by which we reached it, and writes `?` for one that it does not know.
fn resolve(host: &str, port: u16, from: &Address) -> Option<Address> {
    (host != "?" && host.len() < 256)
        .then(|| Address::new(if host.is_empty() { &from.host } else { host }, port))
}

/// CRC-16/XMODEM. Our names have no `{tag}`, so all of a name counts.
fn slot(name: &str) -> usize {
    let shift = |crc: u16, _| (crc << 1) ^ if crc & 0x8000 == 0 { 0 } else { 0x1021 };
    usize::from(name.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift))) % SLOTS
}
