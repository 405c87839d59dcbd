//! Takes each call to the node that has its key, and keeps the layout true.
//!
//! A cluster's node that fails or falls silent is lost: calls for it fail at once, while the rest go on. Nodes are
//! checked only when one is slow, lost or has redirected us, so a healthy cluster's layout is never polled.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::call::Call;
use super::layout::{self, Layout, Range};
use super::node::Node;
use super::resp::Reply;
use super::settings::Settings;
use crate::core::Fault;
use crate::tiers::monitor::suspect;

const REDIRECTIONS: usize = 4;
const SLOW: Duration = Duration::from_millis(250);
const SILENCE: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_millis(500);
/// How long each of the first nodes that are asked for the layout has to itself.
const HEAD_START: Duration = Duration::from_millis(100);

pub(crate) struct Router {
    settings: Arc<Settings>,
    layout: Mutex<Layout>,
    suspicion: Notify,
}

impl Router {
    pub(crate) fn new(settings: Settings) -> Self {
        let settings = Arc::new(settings);
        Self { layout: Mutex::new(Layout::new(settings.clone())), settings, suspicion: Notify::new() }
    }

    pub(crate) fn layout(&self) -> MutexGuard<'_, Layout> {
        self.layout.lock().unwrap()
    }

    /// Takes the layout from the first node that gives one.
    pub(crate) async fn discover(&self) -> Result<(), Fault> {
        let nodes = self.layout().discovery_nodes();
        let ask = async |(turn, node): (u32, Arc<Node>)| {
            sleep(HEAD_START * turn.min(10)).await;
            let ranges = self.ask_layout(&node).await.map_err(|error| node.unreachable(error))?;
            self.layout().replace(ranges);
            self.report(&node, None);
            Ok(())
        };
        let mut answers: FuturesUnordered<_> = (0..).zip(nodes).map(ask).collect();
        let mut first_fault: Option<Fault> = None;
        while let Some(Err(fault)) = answers.next().await {
            let fault = first_fault.get_or_insert(fault);
            if answers.is_empty() {
                return Err(fault.clone());
            }
        }
        Ok(())
    }

    /// Gives each call its outcome. It fails only if no server is left.
    pub(crate) async fn run(&self, calls: Vec<&mut Call<'_>>) -> Result<(), Fault> {
        let mut pending: Vec<_> = {
            let layout = self.layout();
            calls.into_iter().map(|call| (layout.owner(&call.name), call)).collect()
        };
        for _ in 0..=REDIRECTIONS {
            let mut groups: Vec<(Arc<Node>, Vec<&mut Call>)> = Vec::new();
            for (node, call) in pending.drain(..) {
                match groups.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &node)) {
                    Some((_, group)) => group.push(call),
                    None => groups.push((node, vec![call])),
                }
            }
            let outcomes = join_all(groups.iter_mut().map(|(node, group)| self.exchange(node, group))).await;
            for ((node, group), outcome) in groups.into_iter().zip(outcomes) {
                let Err(fault) = outcome else {
                    pending.extend(
                        group.into_iter().filter_map(|call| Some((self.redirect(&node, call)?, call))),
                    );
                    continue;
                };
                let layout = self.layout();
                if !layout.is_cluster() || layout.nodes().iter().all(|node| node.is_lost()) {
                    return Err(fault);
                }
                group.into_iter().for_each(|call| call.outcome = Err(fault.clone()));
            }
        }
        Ok(())
    }

    /// Runs for as long as the tier is open.
    pub(crate) async fn watch(self: Arc<Self>) {
        loop {
            if self.layout().nodes().iter().all(|node| !node.is_lost()) {
                self.suspicion.notified().await;
            }
            let nodes = self.layout().nodes();
            let check = async |node: Arc<Node>| {
                let fault = match timeout(SILENCE, node.greet()).await {
                    Ok(greeting) => greeting.err().map(|error| node.unreachable(error)),
                    Err(_) => Some(node.unreachable(format!("no answer within {SILENCE:?}"))),
                };
                self.report(&node, fault);
            };
            let _ = tokio::join!(join_all(nodes.into_iter().map(check)), timeout(SILENCE, self.discover()));
            sleep(RECHECK).await;
        }
    }

    async fn ask_layout(&self, node: &Node) -> Result<Vec<Range>> {
        let mut connection = node.greet().await?;
        let is_unknown =
            |reply: &Reply| matches!(reply, Reply::Error(text) if text.contains("unknown command"));
        let slots = connection.ask(&["CLUSTER", "SLOTS"]).await;
        let is_proxy = slots.is_err() && !self.layout().is_cluster();
        if is_proxy {
            // A proxy answers a ping itself, so only a read shows that it has a server.
            let reply = node.greet().await?.ask(&["GET", "kvsidecar/probe"]).await?;
            if let Reply::Error(text) = reply {
                bail!("{text:.200}");
            }
        }
        node.set_proxy(is_proxy);
        let slots = if is_proxy { Reply::Nil } else { slots? };
        ensure!(
            !is_unknown(&slots) || !is_unknown(&connection.ask(&["GET", "kvsidecar/probe"]).await?),
            "it answers but stores nothing, as a Sentinel does: name the server itself, by a name that follows the primary"
        );
        let Reply::List(entries) = slots else {
            // It may also be a cluster that does not let this user ask. Its redirections then teach us.
            ensure!(node.address == self.settings.seeds[0], "it is not a node of a cluster");
            return Ok(Vec::new());
        };
        let ranges = layout::ranges(&entries, &node.address);
        ensure!(!ranges.is_empty(), "its cluster has no slots assigned");
        if let Reply::Bytes(info) = connection.ask(&["CLUSTER", "INFO"]).await? {
            ensure!(!String::from_utf8_lossy(&info).contains("cluster_state:fail"), "its cluster is down");
        }
        Ok(ranges)
    }

    async fn exchange(&self, node: &Node, calls: &mut [&mut Call<'_>]) -> Result<(), Fault> {
        if !self.layout().is_cluster() {
            return node.exchange(calls).await.map_err(|error| node.unreachable(error));
        }
        let mut loss = node.loss.subscribe();
        let lost = async { loss.wait_for(Option::is_some).await.ok()?.clone() };
        let outcome = tokio::select! {
            biased;
            Some(fault) = lost => return Err(fault),
            outcome = node.exchange(calls) => outcome.map_err(|error| node.unreachable(error)),
            never = suspect(&self.suspicion, SLOW) => never,
        };
        outcome.inspect_err(|fault| {
            self.report(node, Some(fault.clone()));
            self.suspicion.notify_one();
        })
    }

    /// Where to repeat a call, if its reply says so.
    fn redirect(&self, from: &Node, call: &mut Call<'_>) -> Option<Arc<Node>> {
        let (code @ ("MOVED" | "ASK"), text) = call.error()? else { return None };
        let is_for_good = code == "MOVED";
        let node = self.layout().redirect(text, &from.address, is_for_good)?;
        if is_for_good {
            self.suspicion.notify_one();
        }
        call.is_asking = !is_for_good;
        Some(node)
    }

    fn report(&self, node: &Node, loss: Option<Fault>) {
        let loss = loss.filter(|_| self.layout().is_cluster());
        match (node.loss.send_replace(loss.clone()), loss) {
            (None, Some(fault)) => warn!(reason = ?fault.to_string(), "a node of a Valkey cluster is lost"),
            (Some(_), None) => info!(node = ?node.address.to_string(), "a node of a Valkey cluster is back"),
            _ => {}
        }
    }
}
