//! What `doctor` says of a server's settings. It writes one key, which expires in a second.

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::time::{Duration, timeout};

use super::node::Node;
use super::resp::{Connection, Reply};
use super::router::Router;
use super::settings::Settings;

const PATIENCE: Duration = Duration::from_secs(2);
/// What a server must be able to hold for a replica. One long prompt of a large model is more than this.
const BURST_BYTES: u64 = 4 << 30;

pub(crate) async fn diagnose(settings: Settings) -> Result<Vec<String>> {
    let router = Router::new(settings.clone());
    timeout(PATIENCE, router.discover())
        .await
        .ok()
        .with_context(|| format!("no answer within {PATIENCE:?}"))??;
    let nodes = router.layout().nodes();
    let answers = join_all(nodes.iter().map(|node| timeout(PATIENCE, advise(node, &settings)))).await;
    let mut advice = Vec::new();
    for (node, answer) in nodes.iter().zip(answers) {
        match answer.context("no answer").flatten() {
            Ok(lines) => advice.extend(lines),
            Err(error) => advice.push(format!("{}; its chunks will miss", node.unreachable(error))),
        }
    }
    advice.sort();
    advice.dedup();
    Ok(advice)
}

/// Hosted servers often forbid CONFIG, so INFO is used where it will do. What cannot be read goes unmentioned.
async fn advise(node: &Node, settings: &Settings) -> Result<Vec<String>> {
    let mut connection = node.greet().await?;
    let mut advice = Vec::new();
    if settings.is_read_only {
        return Ok(advice);
    }
    if let Reply::Error(text) = connection.ask(&["SET", "kvsidecar/probe", "1", "PX", "1000"]).await?
        && !["MOVED", "ASK", "READONLY"].iter().any(|code| text.starts_with(code))
    {
        advice.push(format!("it refuses to store, so every write will be dropped: {text:.200}"));
    }
    if node.is_proxy() {
        advice.push("it is a proxy, so its servers' settings cannot be seen, and `clear --everywhere` cannot list them".into());
        return Ok(advice);
    }
    let Reply::Bytes(info) = connection.ask(&["INFO"]).await? else { return Ok(advice) };
    let info = String::from_utf8_lossy(&info);
    let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let evicts = |policy: &str| {
        policy.starts_with("allkeys-") || settings.ttl.is_some() && policy.starts_with("volatile-")
    };
    if let Some(policy) = field("maxmemory_policy").filter(|policy| !evicts(policy)) {
        advice.push(format!(
            "its maxmemory-policy is {policy:.40}, so it will refuse chunks once it is full: set it to allkeys-lru, or give ?ttl= with a volatile policy"
        ));
    }
    if field("maxmemory") == Some("0") {
        advice.push("it has no maxmemory, so it will grow until it is killed: set one".into());
    }
    if matches!(field("role"), Some("slave" | "replica")) {
        advice.push(
            "it is a replica, so chunks can be read but not written: name its primary, or give ?mode=read"
                .into(),
        );
    }
    if field("connected_slaves").is_some_and(|count| count != "0") {
        advice.extend(replica_advice(&mut connection).await?);
    }
    if field("cluster_enabled") == Some("1")
        && let Reply::List(setting) =
            connection.ask(&["CONFIG", "GET", "cluster-require-full-coverage"]).await?
        && setting.last() == Some(&Reply::Bytes("yes".into()))
    {
        advice.push(
            "the whole cluster stops when a shard is lost: set cluster-require-full-coverage to no".into(),
        );
    }
    Ok(advice)
}

/// A replica whose backlog passes the limit is cut off, and then copies the whole server again.
async fn replica_advice(connection: &mut Connection) -> Result<Option<String>> {
    let reply = connection.ask(&["CONFIG", "GET", "client-output-buffer-limit"]).await?;
    let mut limits = String::new();
    if let Reply::List(setting) = &reply
        && let [_, Reply::Bytes(text)] = &setting[..]
    {
        limits = String::from_utf8_lossy(text).into_owned();
    }
    let words: Vec<&str> = limits.split_whitespace().collect();
    let is_enough = |text: &str| text.parse::<u64>().is_ok_and(|bytes| bytes == 0 || bytes >= BURST_BYTES);
    let has_room = |class: &[&str]| matches!(class, ["slave" | "replica", hard, ..] if is_enough(hard));
    Ok((!words.chunks(4).any(has_room)).then(|| {
        "a burst of chunks can make its replicas copy everything again: raise client-output-buffer-limit to \
         'replica 4gb 0 0' or more, or give ?write_rate="
            .into()
    }))
}
