//! One helper process, and the calls on it. A call that has no reply fails only once the process has ended, so
//! until a call returns, what it was lent may be in use, and afterwards it is not.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::debug;

use super::settings::Settings;
use crate::core::Fault;
use crate::tiers::notes::NOTE_BYTES;

const SOURCE: &str = include_str!("helper.py");
/// The source travels in the environment, to keep `ps` readable. Nothing is imported from the working directory.
const BOOTSTRAP: &str =
    "import os, sys; sys.path = [p for p in sys.path if p]; exec(os.environ.pop('HELPER'))";
const LARGEST_FRAME: usize = 2 * NOTE_BYTES;

/// Mooncake's tuning, unless the user has set it.
const DEFAULTS: [(&str, &str); 6] = [
    ("MC_RPC_TIMEOUT_MS", "3000"),
    ("MC_RPC_CONNECT_TIMEOUT_MS", "1000"),
    ("MC_STORE_CLIENT_SETUP_RETRIES", "2"),
    ("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "65535"),
    ("MC_TCP_SLICE_SIZE", "1048576"),
    ("MC_LOG_LEVEL", "WARNING"),
];

#[derive(Deserialize)]
pub(super) struct Reply {
    id: u64,
    #[serde(default)]
    pub values: Vec<i64>,
    #[serde(skip)]
    pub data: Vec<u8>,
    segment: Option<String>,
    unreachable: Option<String>,
    refused: Option<String>,
    throttled: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) enum State {
    Starting,
    /// Why it is not ready yet.
    Waiting(String),
    /// With Mooncake's name for this client's segment.
    Ready(String),
    Ended(String),
}

pub(super) struct Helper {
    pub state: watch::Sender<State>,
    /// `None` closes the socket, which asks the helper to exit.
    frames: mpsc::UnboundedSender<Option<Vec<u8>>>,
    /// `None` once the process has ended.
    calls: Mutex<Option<HashMap<u64, oneshot::Sender<Reply>>>>,
    last_id: AtomicU64,
    doom: watch::Sender<Option<String>>,
}

impl Helper {
    pub(super) fn spawn(
        settings: &Arc<Settings>,
        greeting: &Value,
        lock: Option<&File>,
    ) -> io::Result<Arc<Self>> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (input, output) = UnixStream::from_std(ours)?.into_split();
        let mut child = Command::new(&settings.python)
            .args(["-c", BOOTSTRAP, "kvsidecar-mooncake"])
            .env("HELPER", SOURCE)
            .envs(DEFAULTS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()))
            .envs(settings.storage_root_dir.iter().map(|path| ("MOONCAKE_STORAGE_ROOT_DIR", path)))
            .stdin(lock.map(File::try_clone).transpose()?.map_or(Stdio::null(), Stdio::from))
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::piped())
            .spawn()?;
        let (frames, queue) = mpsc::unbounded_channel();
        let helper = Arc::new(Self {
            state: watch::Sender::new(State::Starting),
            frames,
            calls: Mutex::new(Some(HashMap::new())),
            last_id: AtomicU64::new(0),
            doom: watch::Sender::new(None),
        });
        helper.send(greeting, &[]);
        tokio::spawn(write_frames(output, queue));
        if let Some(log) = child.stderr.take() {
            tokio::spawn(forward_log(log, settings.clone()));
        }
        tokio::spawn(helper.clone().attend(child, BufReader::new(input), settings.clone()));
        Ok(helper)
    }

    /// The helper is killed if it has not replied within `patience`. Whoever lends it pages must not drop this.
    pub(super) async fn call(
        &self,
        mut call: Value,
        data: &[u8],
        patience: Duration,
    ) -> Result<Reply, Fault> {
        let (id, (sender, mut receiver)) =
            (self.last_id.fetch_add(1, Ordering::Relaxed) + 1, oneshot::channel());
        call["id"] = id.into();
        self.calls.lock().unwrap().as_mut().map(move |calls| calls.insert(id, sender));
        self.send(&call, data);
        let reply = match tokio::time::timeout(patience, &mut receiver).await {
            Ok(reply) => reply,
            Err(_) => {
                self.kill(format!("Mooncake has not answered within {patience:?}"));
                receiver.await
            }
        };
        match reply {
            Ok(Reply { unreachable: Some(reason), .. }) => Err(Fault::Unreachable(reason)),
            Ok(Reply { refused: Some(reason), .. }) => Err(Fault::Refused(reason)),
            Ok(Reply { throttled: Some(reason), .. }) => Err(Fault::Throttled(reason)),
            Ok(reply) => Ok(reply),
            Err(_) => Err(Fault::Unreachable(self.ended().await)),
        }
    }

    pub(super) fn kill(&self, reason: String) {
        self.doom.send_modify(|doom| _ = doom.get_or_insert(reason));
    }

    pub(super) fn dismiss(&self) {
        let _ = self.frames.send(None);
    }

    /// Waits for the end, and says why it came.
    pub(super) async fn ended(&self) -> String {
        match self.state.subscribe().wait_for(|state| matches!(state, State::Ended(_))).await.as_deref() {
            Ok(State::Ended(reason)) => reason.clone(),
            _ => unreachable!("the sender is ours"),
        }
    }

    fn send(&self, message: &Value, data: &[u8]) {
        let text = message.to_string();
        let lengths = [text.len(), data.len()].map(|length| (length as u32).to_le_bytes());
        let _ = self.frames.send(Some([lengths.as_flattened(), text.as_bytes(), data].concat()));
    }

    async fn attend(
        self: Arc<Self>,
        mut child: Child,
        mut input: BufReader<OwnedReadHalf>,
        settings: Arc<Settings>,
    ) {
        let mut doom = self.doom.subscribe();
        let reason = tokio::select! {
            Err(error) = self.read_replies(&mut input, &settings) => {
                (error.kind() == io::ErrorKind::InvalidData).then(|| error.to_string())
            }
            doom = doom.wait_for(Option::is_some) => doom.ok().and_then(|reason| reason.clone()),
        };
        self.dismiss();
        if reason.is_none() {
            // It has closed its socket, so its own exit status is about to come.
            let _ = tokio::time::timeout(Duration::from_secs(1), child.wait()).await;
        }
        let _ = child.start_kill();
        let status = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        // The child may have been a launcher. The socket closes only when the real helper has ended.
        let _ = tokio::io::copy(&mut input, &mut tokio::io::sink()).await;
        self.state.send_modify(|state| {
            *state = State::Ended(match (reason, &*state) {
                (Some(reason), _) => reason,
                (None, State::Waiting(reason)) => reason.clone(),
                (None, _) => {
                    format!("Mooncake's helper has ended ({status}); --log-level debug shows its log")
                }
            })
        });
        self.calls.lock().unwrap().take();
    }

    async fn read_replies(
        &self,
        input: &mut BufReader<OwnedReadHalf>,
        settings: &Settings,
    ) -> io::Result<()> {
        let garbage =
            || io::Error::new(io::ErrorKind::InvalidData, "?python= must name a Python that prints nothing");
        loop {
            let (text, data) = (input.read_u32_le().await? as usize, input.read_u32_le().await? as usize);
            if text + data > LARGEST_FRAME {
                return Err(garbage());
            }
            let (mut text, mut data) = (vec![0; text], vec![0; data]);
            input.read_exact(&mut text).await?;
            input.read_exact(&mut data).await?;
            let mut reply = Reply { data, ..serde_json::from_slice(&text).map_err(|_| garbage())? };
            for reason in reply.unreachable.iter_mut().chain(&mut reply.refused) {
                *reason = settings.redact(reason);
            }
            if reply.id == 0 {
                let waiting = State::Waiting(reply.unreachable.unwrap_or_default());
                self.state.send_replace(reply.segment.map_or(waiting, State::Ready));
            } else if let Some(call) =
                self.calls.lock().unwrap().as_mut().and_then(|calls| calls.remove(&reply.id))
            {
                let _ = call.send(reply);
            }
        }
    }
}

async fn write_frames(mut output: OwnedWriteHalf, mut frames: mpsc::UnboundedReceiver<Option<Vec<u8>>>) {
    while let Some(Some(frame)) = frames.recv().await
        && output.write_all(&frame).await.is_ok()
    {}
}

async fn forward_log(log: ChildStderr, settings: Arc<Settings>) {
    let mut lines = BufReader::new(log).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        debug!(line = ?settings.redact(&String::from_utf8_lossy(&line)), "Mooncake's log");
    }
}
