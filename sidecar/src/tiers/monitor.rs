//! A tier with its health and its counts. No call on a tier has a timeout that fits every size, so a slow call
//! has the tier probed instead, and a probe that fails ends every call. While the tier is down, calls fail at once.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::TierStatistics;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Fault, Tier};

const SLOW: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// For a call that hangs on a tier that still answers probes.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Starting,
    Up,
    Down,
}

pub struct Monitored {
    pub name: String,
    pub tier: Box<dyn Tier>,
    state: watch::Sender<State>,
    suspicion: Notify,
    counts: Mutex<TierStatistics>,
}

impl Monitored {
    /// `on_up` is called each time that the tier becomes usable.
    pub fn start(name: String, tier: Box<dyn Tier>, on_up: impl Fn() + Send + 'static) -> Arc<Self> {
        let state = watch::Sender::new(State::Starting);
        let monitored =
            Arc::new(Self { name, tier, state, suspicion: Notify::new(), counts: Mutex::default() });
        tokio::spawn(monitored.clone().watch(on_up));
        monitored
    }

    pub fn is_down(&self) -> bool {
        *self.state.borrow() == State::Down
    }

    pub fn count(&self, change: impl FnOnce(&mut TierStatistics)) {
        change(&mut self.counts.lock().unwrap());
    }

    pub fn statistics(&self) -> TierStatistics {
        let up = *self.state.borrow() == State::Up;
        TierStatistics { name: self.name.clone(), up, ..self.counts.lock().unwrap().clone() }
    }

    /// Runs one of the tier's calls.
    pub async fn run<T>(&self, call: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|&state| state != State::Starting).await;
        let outcome = tokio::select! {
            biased;
            _ = state.wait_for(|&state| state == State::Down) => return Err(Fault::Unreachable("it is down".into())),
            outcome = timeout(CALL_TIMEOUT, call) => outcome.unwrap_or_else(|_| Err(no_answer(CALL_TIMEOUT))),
            never = suspect(&self.suspicion, SLOW) => never,
        };
        match &outcome {
            Ok(_) => {}
            Err(fault @ Fault::Refused(_)) => self.record(fault, "a tier has refused a call"),
            Err(fault @ Fault::Unreachable(_)) => {
                self.go_down(fault);
                self.suspicion.notify_one();
            }
        }
        outcome
    }

    async fn watch(self: Arc<Self>, on_up: impl Fn()) {
        let mut retry = FIRST_RETRY;
        loop {
            match timeout(PROBE_TIMEOUT, self.tier.probe())
                .await
                .unwrap_or_else(|_| Err(no_answer(PROBE_TIMEOUT)))
            {
                Ok(()) => {
                    if self.state.send_replace(State::Up) != State::Up {
                        info!(tier = ?self.name, "a tier is up");
                        on_up();
                    }
                    let since = Instant::now();
                    sleep(FIRST_RETRY).await;
                    self.suspicion.notified().await;
                    // A tier that passes its probes but fails its calls, as one that throttles does, is
                    // backed off from too.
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

    fn go_down(&self, fault: &Fault) {
        if self.state.send_replace(State::Down) != State::Down {
            self.counts.lock().unwrap().last_error = None;
        }
        self.record(fault, "a tier is down");
    }

    /// Logs what is new, and a repeated fault ever more rarely.
    fn record(&self, fault: &Fault, what: &str) {
        let (mut counts, reason) = (self.counts.lock().unwrap(), fault.to_string());
        counts.errors += 1;
        let (is_first, errors) = (counts.last_error.replace(reason.clone()).is_none(), counts.errors);
        drop(counts);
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
