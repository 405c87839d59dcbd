//! Runs `clear --everywhere` as the command does, and knows what may be left of each erasure, and where.

use std::collections::BTreeSet;

use kvsidecar_protocol::Key;
use kvsidecar_protocol::messages::{Erase, Selection, Statistics};

use super::chunks::{Name, path, put_of, tenant_name};
use super::program::Record;
use crate::core::tests::network::Network;
use crate::core::tests::tier::{Object, Tier};

/// The tier that all nodes share. Each one's disk comes after it.
pub(super) const SHARED: usize = 0;
/// How long after it next reaches the tier a sidecar may still serve what is erased, in milliseconds.
pub(super) const GRACE: u64 = 5000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    All,
    Model(u8),
    Tenant(u16),
}

impl Target {
    pub(super) fn covers(self, key: &Key) -> bool {
        match self {
            Self::All => true,
            Self::Model(model) => Name::of(key).model == model,
            Self::Tenant(tenant) => Name::of(key).tenant == tenant,
        }
    }
}

#[derive(Debug)]
pub(super) struct Clear {
    pub target: Target,
    node: usize,
    issued: u64,
    /// While the command runs: its sidecar's run, and the failures before it.
    running: Option<(u64, u64)>,
    /// The command fails for a model that the sidecar did not know of, unless a tier turns out to have some of it.
    required_model: Option<String>,
    /// When it exited with 0.
    pub succeeded: Option<u64>,
    /// For each node, whether it may no longer serve any of it.
    pub binds: Vec<bool>,
}

impl Clear {
    /// `engines` are the paths of those that the node's sidecar has served.
    pub(super) fn start(
        network: &mut Network,
        node: usize,
        target: Target,
        engines: &BTreeSet<String>,
    ) -> Self {
        let selection = match target {
            Target::All => Selection::All,
            Target::Model(model) => Selection::Model(path(node, model)),
            Target::Tenant(tenant) => Selection::Tenant(tenant_name(tenant)),
        };
        let running = Some((network.nodes[node].run, failures(&network.nodes[node].core.statistics())));
        let model = if let Selection::Model(model) = &selection { Some(model.clone()) } else { None };
        let erased = network.call(node, &Erase { selection, everywhere: true });
        Self {
            target,
            node,
            issued: network.clock,
            running,
            required_model: model.filter(|model| erased.count == 0 && !engines.contains(model)),
            succeeded: None,
            binds: vec![false; network.nodes.len()],
        }
    }

    /// The command looks at the statistics, and exits once the tiers have finished.
    pub(super) fn poll(&mut self, network: &Network, record: &Record) {
        let Some((run, failures_before)) = self.running else { return };
        let node = &network.nodes[self.node];
        let statistics = node.core.statistics();
        if node.run == run && statistics.tiers.iter().any(|tier| tier.pending_erasures > 0) {
            return;
        }
        self.running = None;
        let is_known = self
            .required_model
            .as_ref()
            .is_none_or(|model| statistics.tiers.iter().any(|tier| tier.cleared_models.contains(model)));
        if node.run == run && failures(&statistics) == failures_before && is_known {
            self.succeeded = Some(network.clock);
            self.binds[self.node] = true;
            for &tier in node.config.tiers.iter().filter(|&&tier| is_purged(&network.tiers[tier])) {
                self.check_is_gone(&network.tiers[tier], record, |object| object.landed >= self.issued);
            }
        }
    }

    /// `bytes` are a part's first.
    pub(super) fn covers(&self, key: &Key, bytes: &[u8], record: &Record) -> bool {
        self.target.covers(key) && record.puts[put_of(bytes)].is_some_and(|ended| ended < self.issued)
    }

    pub(super) fn check_is_gone(&self, tier: &Tier, record: &Record, is_excused: impl Fn(&Object) -> bool) {
        let is_left =
            |(key, object): &(&Key, &Object)| self.covers(key, &object.bytes, record) && !is_excused(object);
        assert_eq!(
            tier.objects.iter().find(is_left).map(|(key, _)| key),
            None,
            "an object has outlasted {self:?}"
        );
    }
}

pub(super) fn is_purged(tier: &Tier) -> bool {
    tier.traits.can_list || !tier.traits.is_shared
}

fn failures(statistics: &Statistics) -> u64 {
    statistics.tiers.iter().map(|tier| tier.failed_erasures).sum()
}
