//! Keeps one helper running, and says why there is none.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::helper::{Helper, State};
use super::settings::Settings;
use crate::core::Fault;
use crate::pool::Access;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// A start is waited for this long, which is less than a probe may take.
const START_PATIENCE: Duration = Duration::from_millis(1500);
const GROWTH_CHECK: Duration = Duration::from_millis(250);
/// Registering a large pool for RDMA takes minutes.
const GROWTH_PATIENCE: Duration = Duration::from_secs(3600);

pub(crate) enum Role {
    /// Moves bytes between the pool and the store. It holds nothing of the store's, so it can be killed freely.
    Courier(Arc<Access>),
    /// Gives the store a segment of memory. It takes no call, and so is never killed for being stuck.
    Holder,
    /// Only probes, and reads notes.
    Visitor,
}

pub(crate) struct Supervisor {
    /// The latest helper, once it has said anything.
    current: watch::Receiver<Option<Result<Arc<Helper>, String>>>,
    task: JoinHandle<()>,
}

/// Asks the helper to exit when the supervising task is aborted.
struct DismissOnDrop(Arc<Helper>);

impl Drop for DismissOnDrop {
    fn drop(&mut self) {
        self.0.dismiss();
    }
}

impl Supervisor {
    pub(crate) fn start(settings: Arc<Settings>, role: Role) -> Self {
        let (sender, current) = watch::channel(None);
        Self { current, task: tokio::spawn(supervise(settings, role, sender)) }
    }

    /// The helper, and its segment's name.
    pub(crate) async fn ready(&self) -> Result<(Arc<Helper>, String), Fault> {
        let _ = timeout(START_PATIENCE, self.current.clone().wait_for(Option::is_some)).await;
        let starting = || "Mooncake's client is starting".to_owned();
        let helper = self.current.borrow().clone().unwrap_or_else(|| Err(starting()));
        let helper = helper.map_err(Fault::Unreachable)?;
        let state = helper.state.borrow().clone();
        match state {
            State::Ready(segment) => Ok((helper, segment)),
            State::Waiting(reason) | State::Ended(reason) => Err(Fault::Unreachable(reason)),
            State::Starting => Err(Fault::Unreachable(starting())),
        }
    }

    pub(crate) async fn has_started(&self) {
        let _ = self.current.clone().wait_for(Option::is_some).await;
    }

    pub(crate) async fn stop(&self) {
        self.task.abort();
        let current = self.current.borrow().clone();
        if let Some(Ok(helper)) = current {
            helper.ended().await;
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn supervise(
    settings: Arc<Settings>,
    role: Role,
    current: watch::Sender<Option<Result<Arc<Helper>, String>>>,
) {
    let pool = if let Role::Courier(pool) = &role { Some(&**pool) } else { None };
    let mut retry = FIRST_RETRY;
    loop {
        let mut greeting = settings.for_helper(matches!(role, Role::Holder));
        greeting["may_write"] = json!(pool.is_some() && !settings.is_read_only);
        greeting["pool"] = json!(pool.map(|pool| json!({
            "path": pool.path.to_string_lossy(),
            "offset": pool.offset,
            "size": pool.size_bytes,
            "ready": pool.ready_bytes(),
        })));
        match Helper::spawn(&settings, &greeting, pool.map(|pool| &pool.lock)).map(DismissOnDrop) {
            Ok(DismissOnDrop(ref helper)) => {
                let mut state = helper.state.subscribe();
                let _ = state.wait_for(|state| !matches!(state, State::Starting)).await;
                current.send_replace(Some(Ok(helper.clone())));
                let is_settled = |state: &State| matches!(state, State::Ready(_) | State::Ended(_));
                if state.wait_for(is_settled).await.is_ok_and(|state| matches!(*state, State::Ready(_))) {
                    retry = FIRST_RETRY;
                    if let Some(pool) = pool {
                        follow_growth(helper, pool).await;
                    }
                }
                helper.ended().await;
            }
            Err(error) => {
                let python = &settings.python;
                let reason =
                    format!("cannot run {python:?} ({error}): name a Python that has Mooncake with ?python=");
                current.send_replace(Some(Err(reason)));
            }
        }
        sleep(retry).await;
        retry = LONGEST_RETRY.min(2 * retry);
    }
}

/// Has the helper register and populate each new part of the pool ahead of its use.
async fn follow_growth(helper: &Helper, pool: &Access) {
    let mut told = 0;
    while told < pool.size_bytes && matches!(*helper.state.borrow(), State::Ready(_)) {
        let ready = pool.ready_bytes();
        if ready > told
            && let Err(fault) =
                helper.call(json!({"call": "grow", "ready": ready}), &[], GROWTH_PATIENCE).await
        {
            return helper.kill(fault.to_string());
        }
        told = ready;
        tokio::select! {
            () = sleep(GROWTH_CHECK) => {}
            _ = helper.ended() => {}
        }
    }
}
