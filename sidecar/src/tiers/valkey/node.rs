//! One server and our idle connections to it. A connection serves one pipeline at a time, and comes back only when
//! all of its replies have been read, so a call that is dropped leaves nothing behind for the next.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::rustls::pki_types::ServerName;

use super::call::{Call, PIECE_BYTES};
use super::resp::{Connection, Reply, garbage};
use super::settings::{Address, Secret, Settings};
use crate::core::Fault;
use crate::tiers::tls;

/// The most that reads use at once, and that are kept idle.
pub(crate) const CONNECTIONS: usize = 64;
/// Firewalls and load balancers forget a quiet connection without a word, so an older one is tried first,
/// unless the call will be sent again if it falls silent.
const FRESH: Duration = Duration::from_secs(1);
/// No firewall forgets a connection sooner, so a younger one is kept when another stalls.
const FORGOTTEN: Duration = Duration::from_secs(10);
const TRIAL: Duration = Duration::from_millis(250);
/// A server says nothing while it waits for a value that it accepts, so a refusal is awaited for this long.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Node {
    pub address: Address,
    /// Why it is left alone. Only a cluster's nodes are ever lost: a single server is the monitor's to watch.
    pub loss: watch::Sender<Option<Fault>>,
    settings: Arc<Settings>,
    idle: Mutex<Vec<(Connection, Instant)>>,
    /// A longer value is sent in pieces.
    longest_value: AtomicUsize,
    /// Whether it hangs up at commands that it does not pass on, as twemproxy does.
    is_proxy: AtomicBool,
}

impl Node {
    pub(crate) fn new(address: Address, settings: Arc<Settings>) -> Self {
        let (idle, is_proxy) = Default::default();
        Self {
            address,
            loss: watch::Sender::new(None),
            settings,
            idle,
            longest_value: usize::MAX.into(),
            is_proxy,
        }
    }

    pub(crate) fn is_proxy(&self) -> bool {
        self.is_proxy.load(Ordering::Relaxed)
    }

    pub(crate) fn set_proxy(&self, is_proxy: bool) {
        self.is_proxy.store(is_proxy, Ordering::Relaxed);
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.loss.borrow().is_some()
    }

    pub(crate) fn unreachable(&self, reason: impl std::fmt::Display) -> Fault {
        Fault::Unreachable(format!("{}: {reason:#}", self.address))
    }

    /// Returns a new connection that has answered. If there is none, the old idle ones are not trusted either.
    pub(crate) async fn greet(&self) -> Result<Connection> {
        let idle = self.take_old();
        let mut connection = self.connect().await?;
        match connection.ask(&["PING"]).await.map_err(|error| self.explain(error))? {
            Reply::Bytes(text) if text == b"PONG" => {}
            Reply::Error(text) if text.starts_with("NOAUTH") => {
                bail!(
                    "it needs a password: give one before the @, by ?password_file=PATH or by ?password_env=NAME"
                )
            }
            Reply::Error(text) => bail!("{text:.200}"),
            _ => bail!(garbage()),
        }
        let mut now_idle = self.idle.lock().unwrap();
        now_idle.extend(idle);
        now_idle.truncate(CONNECTIONS);
        Ok(connection)
    }

    /// Sends the calls as one pipeline, and gives each its reply.
    pub(crate) async fn exchange(&self, calls: &mut [&mut Call<'_>]) -> Result<()> {
        loop {
            for call in calls.iter_mut() {
                call.is_split |= call.value_bytes() > self.longest_value.load(Ordering::Relaxed);
            }
            let Err(error) = self.exchange_as_they_are(calls).await else { return Ok(()) };
            let longest = calls.iter().filter(|call| !call.is_split).map(|call| call.value_bytes()).max();
            let Some(longest) = longest.filter(|&bytes| bytes > PIECE_BYTES) else { return Err(error) };
            if !self.refuses_value(longest).await {
                return Err(error);
            }
            self.longest_value.fetch_min(PIECE_BYTES.max(longest / 2), Ordering::Relaxed);
        }
    }

    /// A server hangs up on a value that is past its `proto-max-bulk-len`, and the reset destroys its reason.
    /// Hosted servers hide their settings too, so this has it give the reason for the length alone.
    async fn refuses_value(&self, bytes: usize) -> bool {
        let ask =
            async { anyhow::Ok(self.connect().await?.announce(&["SET", "kvsidecar/probe"], bytes).await?) };
        let reply = timeout(REFUSAL_PATIENCE, ask).await;
        matches!(reply, Ok(Ok(Reply::Error(text))) if text.contains("invalid bulk length"))
    }

    async fn exchange_as_they_are(&self, calls: &mut [&mut Call<'_>]) -> Result<()> {
        // The server may have closed an idle connection, so only a new one's failure counts.
        if let Some(connection) = self.take_idle(calls.iter().all(|call| call.is_watched())).await {
            if self.pipeline(connection, calls).await.is_ok() {
                return Ok(());
            }
            self.drop_idle();
        }
        Ok(self.pipeline(self.connect().await?, calls).await?)
    }

    pub(crate) fn take_old(&self) -> Vec<(Connection, Instant)> {
        self.idle.lock().unwrap().extract_if(.., |(_, since)| since.elapsed() >= FORGOTTEN).collect()
    }

    fn drop_idle(&self) {
        self.idle.lock().unwrap().clear();
    }

    async fn take_idle(&self, is_watched: bool) -> Option<Connection> {
        let (mut connection, since) = self.idle.lock().unwrap().pop()?;
        let is_trusted = is_watched || since.elapsed() < FRESH;
        if !is_trusted && !matches!(timeout(TRIAL, connection.ask(&["PING"])).await, Ok(Ok(_))) {
            self.drop_idle();
            return None;
        }
        Some(connection)
    }

    async fn pipeline(&self, mut connection: Connection, calls: &mut [&mut Call<'_>]) -> io::Result<()> {
        for call in calls.iter_mut() {
            call.send(&mut connection).await?;
        }
        connection.flush().await?;
        for call in calls.iter_mut() {
            call.receive(&mut connection).await?;
        }
        let mut idle = self.idle.lock().unwrap();
        if calls.iter().any(|call| matches!(call.error(), Some(("READONLY", _)))) {
            // After a failover, the same name leads to the new primary.
            idle.clear();
        } else if idle.len() < CONNECTIONS {
            idle.push((connection, Instant::now()));
        }
        Ok(())
    }

    async fn connect(&self) -> Result<Connection> {
        let Address { host, port } = &self.address;
        let stream = TcpStream::connect((host.as_str(), *port)).await?;
        stream.set_nodelay(true)?;
        let mut connection = match &self.settings.tls {
            Some(tls) => {
                let name = tls.server_name.clone().map_or_else(|| ServerName::try_from(host.clone()), Ok)?;
                let stream = tls.connector.connect(name, stream).await;
                Connection::new(stream.map_err(|error| match tls::advice(&error.to_string()) {
                    Some(advice) => anyhow!("TLS failed, since {advice}"),
                    None => anyhow!("TLS failed (see the options ca_file and server_name): {error}"),
                })?)
            }
            None => Connection::new(stream),
        };
        self.log_in(&mut connection).await?;
        if self.settings.database != 0 {
            let database = self.settings.database.to_string();
            let reply = connection.ask(&["SELECT", &database]).await.map_err(|error| self.explain(error))?;
            if let Reply::Error(text) = reply {
                bail!("cannot use database {database}: {text:.200}");
            }
        }
        Ok(connection)
    }

    async fn log_in(&self, connection: &mut Connection) -> Result<()> {
        let read = |secret: &Option<Secret>| secret.as_ref().map(Secret::read).transpose();
        let (user, password) = (read(&self.settings.user)?, read(&self.settings.password)?);
        let words = match (user.as_deref(), password.as_deref()) {
            (None, None) => return Ok(()),
            (None, Some(password)) => vec!["AUTH", password],
            (Some(user), password) => vec!["AUTH", user, password.unwrap_or_default()],
        };
        // The server's own words are never shown, since some repeat the command's arguments.
        match connection.ask(&words).await.map_err(|error| self.explain(error))? {
            Reply::Bytes(_) => Ok(()),
            Reply::Error(text)
                if text.contains("without any password") || text.contains("no password is set") =>
            {
                bail!("it has no password, yet one was given")
            }
            Reply::Error(text) if text.contains("max number of clients") => bail!("it has too many clients"),
            Reply::Error(_) => bail!("it refused the user or the password"),
            _ => bail!(garbage()),
        }
    }

    /// For a connection that ends before its first reply.
    fn explain(&self, error: io::Error) -> anyhow::Error {
        match self.settings.tls {
            Some(_) => anyhow!("{error} (if it wants a client certificate, give cert_file and key_file)"),
            None => anyhow!("{error} (if it wants TLS, write valkeys://)"),
        }
    }
}
