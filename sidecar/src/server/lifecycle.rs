//! A sidecar's life: it starts, serves, and then stops or is reloaded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, raise};
use tracing::{info, warn};

use super::doorbell::Doorbell;
use super::listener::Listener;
use super::service::{Service, Setup};
use crate::config::Config;
use crate::observe::{self, Board, Health, Observer};
use crate::pool::Pool;
use crate::reload::{Handover, Inputs, Watcher};
use crate::tiers;

/// How long the clients may take to end the holds that they have, before a pool shrinks.
const LETTING_GO: Duration = Duration::from_secs(5);
/// How long the clients may take to unmap a pool that is to shrink. They miss meanwhile.
const UNMAPPING: Duration = Duration::from_secs(20);

pub(crate) struct Server {
    running: Inputs,
    listener: Listener,
    service: Service,
    doorbell: Arc<Doorbell>,
    health: Arc<Health>,
    watcher: Arc<Watcher>,
}

impl Server {
    /// `earlier` is what served before a reload. Call it, and `run`, within a tokio runtime.
    pub(crate) fn start(
        running: Inputs,
        earlier: Option<&Config>,
        doorbell: Arc<Doorbell>,
        watcher: Watcher,
    ) -> Result<Self> {
        let (started, config, watcher) = (Instant::now(), &running.config, Arc::new(watcher));
        let plans = config.tiers.iter().map(tiers::plan).collect::<Result<Vec<_>>>()?;
        let keys = tiers::load_keys(config)?;
        let socket = Listener::check_path(&config.socket)?;
        let health = Arc::new(Health::default());
        let bell = doorbell.clone();
        let board = Arc::new(Board::new(move || bell.ring()));
        observe::start_http(config, health.clone(), board.clone())?;
        let observer = Observer::start(config, board)?;
        let should_stop = || {
            doorbell.read_signals();
            doorbell.should_stop()
        };
        let (pool, store) = Pool::open(config, &should_stop)?;
        let path = pool.files.data.clone();
        let setup = Setup { config, earlier, plans: &plans, keys: &keys, socket: &socket };
        let mut service = Service::start((pool, store), &setup, observer, watcher.clone(), doorbell.clone())?;
        let listener = Listener::bind(&socket)?;
        let stats = service.statistics();
        info!(
            socket = ?socket,
            pool = ?path,
            size_bytes = stats.size_bytes,
            page_bytes = stats.page_bytes,
            chunks = stats.chunks,
            clients = stats.clients,
            epoch = stats.epoch,
            elapsed_ms = started.elapsed().as_millis() as u64,
            "serving"
        );
        Ok(Self { running, listener, service, doorbell, health, watcher })
    }

    /// After a reload it does not return.
    pub(crate) fn run(mut self) -> Result<()> {
        while let Some(wanted) = self.await_change()? {
            info!("reloading the settings");
            match self.prepare_for(&wanted.config) {
                _ if self.doorbell.should_stop() => {}
                Ok(()) => return self.reload(wanted),
                Err(error) => self.watcher.give_up(wanted, format!("{error:#}")),
            }
            self.service.core().resume();
        }
        self.stop()
    }

    /// `None` if the sidecar is to stop.
    fn await_change(&mut self) -> Result<Option<Inputs>> {
        let Self { listener, service, doorbell, health, watcher, .. } = self;
        let mut wanted = None;
        listener.serve(service, doorbell, health, |_| {
            if doorbell.take_hangup() {
                watcher.ask();
            }
            wanted = watcher.take();
            doorbell.should_stop() || wanted.is_some()
        })?;
        Ok(wanted.filter(|_| !doorbell.should_stop()))
    }

    /// Writes that are left over are made by the next process, so they are no reason to fail.
    fn prepare_for(&mut self, wanted: &Config) -> Result<()> {
        let end = Instant::now() + self.running.config.drain;
        let mark = self.service.core().mark_writes();
        self.serve_until(end, |service| service.has_drained(&mark) && service.core().has_erased())?;
        if wanted.geometry.extends(self.running.config.geometry) {
            return Ok(());
        }
        // A client that keeps its views would never unmap the pool, and the others would miss for nothing.
        let holds = self.service.core().holds();
        ensure!(
            self.serve_until(Instant::now() + LETTING_GO, |service| !service.core().has_any_of(&holds))?,
            "the pool cannot shrink or change its pages, since a client has held views or reservations for \
             {LETTING_GO:?}: send SIGHUP once it has let go"
        );
        self.service.dismiss_clients()?;
        ensure!(
            self.serve_until(Instant::now() + UNMAPPING, |service| !service.core().has_clients())?,
            "the pool cannot shrink or change its pages, since a client has not unmapped it in {UNMAPPING:?}: send \
             SIGHUP once it runs again"
        );
        Ok(())
    }

    /// Returns whether it is done. It also ends when the sidecar is to stop.
    fn serve_until(&mut self, end: Instant, mut is_done: impl FnMut(&mut Service) -> bool) -> Result<bool> {
        let Self { listener, service, doorbell, health, .. } = self;
        listener.serve(service, doorbell, health, |service| {
            is_done(service) || Instant::now() >= end || doorbell.should_stop()
        })?;
        Ok(is_done(service))
    }

    fn reload(self, wanted: Inputs) -> Result<()> {
        self.service.close();
        // It asks for later settings than these, so it is left for the next process.
        if self.doorbell.take_hangup() {
            raise(Signal::SIGHUP)?;
        }
        Handover { given: wanted.given, earlier: Some(self.running.given), refused: None }.execute()
    }

    fn stop(self) -> Result<()> {
        let Self { running, listener, mut service, doorbell, health, .. } = self;
        let (mark, drain) = (service.begin_stopping(), running.config.drain);
        if !service.core().has_reached(&mark) {
            info!(grace = ?drain, "finishing the queued writes to tiers; signal again to stop now");
        }
        let end = Instant::now() + drain;
        listener.serve(&mut service, &doorbell, &health, |service| {
            service.has_drained(&mark) || Instant::now() >= end || doorbell.should_stop_now()
        })?;
        if !service.core().has_reached(&mark) {
            warn!("some chunks have not reached their tiers; the next sidecar on this pool will write them");
        }
        service.close();
        // The socket goes before the pool's lock does, so that we never remove a successor's.
        drop(listener);
        info!("stopped; the pool keeps its chunks");
        Ok(())
    }
}
