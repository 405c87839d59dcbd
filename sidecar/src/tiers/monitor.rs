//! A tier with its health. No call on a tier has a timeout that fits every size, so a call that is slow or is turned away
//! has the tier probed instead, and a probe that fails ends every call. While the tier is down, calls fail at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::TierStatistics;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::tier::Tier;
use crate::core::Fault;

const SLOW: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// For a call that hangs on a tier that still answers probes.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A tier that has done nothing but throttle for this long is down.
const THROTTLING_PATIENCE: Duration = Duration::from_secs(2);
const CALL_RETRY: Duration = Duration::from_millis(250);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Starting,
    Up,
    Down,
}

pub(crate) struct Monitored {
    pub name: String,
    pub tier: Box<dyn Tier>,
    state: watch::Sender<State>,
    suspicion: Notify,
    /// Whether a read has received bytes since the last probe began.
    is_flowing: AtomicBool,
    /// Since when it has throttled, if no call has worked since.
    throttled_since: Mutex<Option<Instant>>,
    /// When a call that it turned away last had it probed.
    doubted_at: Mutex<Option<Instant>>,
    on_change: Box<dyn Fn() + Send + Sync>,
    /// How many there have been, and the last.
    errors: Mutex<(u64, Option<String>)>,
}

impl Monitored {
    /// `on_change` is called each time that the tier goes down or becomes usable.
    pub(crate) fn start(
        name: String,
        tier: Box<dyn Tier>,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (state, on_change) = (watch::Sender::new(State::Starting), Box::new(on_change));
        let monitored = Arc::new(Self {
            name,
            tier,
            state,
            suspicion: Notify::new(),
            is_flowing: AtomicBool::new(false),
            throttled_since: Mutex::default(),
            doubted_at: Mutex::default(),
            on_change,
            errors: Mutex::default(),
        });
        tokio::spawn(monitored.clone().watch());
        monitored
    }

    pub(crate) fn is_down(&self) -> bool {
        *self.state.borrow() == State::Down
    }

    /// Adds the name and the health to a tier's counts.
    pub(crate) fn describe(&self, counts: TierStatistics) -> TierStatistics {
        let up = counts.up && *self.state.borrow() == State::Up;
        let (errors, last_error) = self.errors.lock().unwrap().clone();
        TierStatistics { name: self.name.clone(), up, errors: errors + counts.errors, last_error, ..counts }
    }

    /// For a call that fell silent, and was given up.
    pub(crate) fn suspect(&self) {
        self.tier.drop_idle_connections();
        self.suspicion.notify_one();
    }

    pub(crate) fn note_flow(&self) {
        self.is_flowing.store(true, Ordering::Relaxed);
    }

    /// Runs one of the tier's calls.
    pub(crate) async fn run<T>(&self, call: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        self.run_within(CALL_TIMEOUT, call).await
    }

    pub(crate) async fn run_within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|&state| state != State::Starting).await;
        let outcome = tokio::select! {
            biased;
            _ = state.wait_for(|&state| state == State::Down) => return Err(Fault::Down),
            outcome = timeout(limit, call) => outcome.unwrap_or_else(|_| Err(no_answer(limit))),
            never = suspect(&self.suspicion, SLOW) => never,
        };
        match &outcome {
            Ok(_) => *self.throttled_since.lock().unwrap() = None,
            Err(Fault::Down) => {}
            Err(Fault::Throttled(_)) => {
                self.throttled_since.lock().unwrap().get_or_insert_with(Instant::now);
                self.doubt();
            }
            Err(fault @ Fault::Refused(_)) => {
                self.record(fault, "a tier has refused a call");
                self.doubt();
            }
            Err(fault @ Fault::Unreachable(_)) => {
                self.go_down(fault);
                self.suspicion.notify_one();
            }
        }
        outcome
    }

    /// Runs a call until it works or is refused.
    pub(crate) async fn retry<T, F>(&self, call: impl Fn() -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        loop {
            match self.run(call()).await {
                Err(Fault::Down | Fault::Throttled(_) | Fault::Unreachable(_)) => self.pause().await,
                outcome => return outcome,
            }
        }
    }

    /// Between two attempts at a call.
    pub(crate) async fn pause(&self) {
        sleep(CALL_RETRY).await;
    }

    async fn watch(self: Arc<Self>) {
        let mut retry = FIRST_RETRY;
        loop {
            match self.probe().await {
                Ok(()) => {
                    if self.state.send_replace(State::Up) != State::Up {
                        info!(tier = ?self.name, "a tier is up");
                        (self.on_change)();
                    }
                    let since = Instant::now();
                    sleep(FIRST_RETRY).await;
                    self.suspicion.notified().await;
                    // A tier that passes its probes but fails its calls is backed off from too.
                    if !self.is_down() || since.elapsed() > LONGEST_RETRY {
                        retry = FIRST_RETRY;
                        continue;
                    }
                }
                Err(fault) => self.go_down(&fault),
            }
            sleep(retry).await;
            retry = LONGEST_RETRY.min(2 * retry);
        }
    }

    /// A probe may be late only because our own reads fill the link.
    async fn probe(&self) -> Result<(), Fault> {
        self.is_flowing.store(false, Ordering::Relaxed);
        match timeout(PROBE_TIMEOUT, self.tier.probe()).await {
            Ok(Err(Fault::Throttled(_))) if !self.is_down() && !self.only_throttles() => Ok(()),
            Ok(outcome) => outcome,
            Err(_) if self.is_flowing.load(Ordering::Relaxed) => Ok(()),
            Err(_) => Err(no_answer(PROBE_TIMEOUT)),
        }
    }

    fn only_throttles(&self) -> bool {
        self.throttled_since.lock().unwrap().is_some_and(|since| since.elapsed() >= THROTTLING_PATIENCE)
    }

    /// A tier that is full refuses every write, so not each refusal is worth a probe.
    fn doubt(&self) {
        let mut doubted_at = self.doubted_at.lock().unwrap();
        if doubted_at.is_none_or(|at| at.elapsed() >= SLOW) {
            *doubted_at = Some(Instant::now());
            self.suspicion.notify_one();
        }
    }

    fn go_down(&self, fault: &Fault) {
        if self.state.send_replace(State::Down) != State::Down {
            self.errors.lock().unwrap().1 = None;
            (self.on_change)();
        }
        self.record(fault, "a tier is down");
    }

    /// Logs what is new, and a repeated fault ever more rarely.
    fn record(&self, fault: &Fault, what: &str) {
        let reason = fault.to_string();
        let (is_first, errors) = {
            let (count, last) = &mut *self.errors.lock().unwrap();
            *count += 1;
            (last.replace(reason.clone()).is_none(), *count)
        };
        if is_first || errors.is_power_of_two() {
            warn!(tier = ?self.name, ?reason, errors, "{what}");
        }
    }
}

/// Asks for a probe at each interval, for as long as the call beside it runs.
pub(super) async fn suspect<Never>(suspicion: &Notify, interval: Duration) -> Never {
    loop {
        sleep(interval).await;
        suspicion.notify_one();
    }
}

fn no_answer(patience: Duration) -> Fault {
    Fault::Unreachable(format!("no answer within {patience:?}"))
}
