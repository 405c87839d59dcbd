use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::settings::Settings;
use crate::config::Config;
use crate::observe::{self, Board, Health, Observer};
use crate::pool::{Interrupted, Pool};
use crate::server::{Doorbell, Listener, Service};
use crate::tiers;

pub(crate) fn run(settings: &Settings) -> Result<()> {
    let started = Instant::now();
    let config = settings.resolve()?;
    observe::start_logging(&config);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = if config.tiers.is_empty() { 1 } else { cores.clamp(2, 8) };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let outcome = {
        let _in_runtime = runtime.enter();
        serve(&config, started)
    };
    // A thread that is stuck on a disk must not keep us from exiting.
    runtime.shutdown_background();
    outcome
}

fn serve(config: &Config, started: Instant) -> Result<()> {
    let plans = config.tiers.iter().map(tiers::plan).collect::<Result<Vec<_>>>()?;
    let keys = tiers::load_keys(config)?;
    let doorbell = Arc::new(Doorbell::new()?);
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, doorbell) = (signal(kind)?, doorbell.clone());
        tokio::spawn(async move {
            while signal.recv().await.is_some() {
                doorbell.ask_to_stop();
            }
        });
    }

    let socket = Listener::check_path(&config.socket)?;
    let health = Arc::new(Health::default());
    let bell = doorbell.clone();
    let board = Arc::new(Board::new(move || bell.ring()));
    observe::start_http(config, health.clone(), board.clone())?;
    let observer = Observer::start(config, board)?;
    let (pool, store) = match Pool::open(config, &|| doorbell.should_stop()) {
        Err(error) if error.is::<Interrupted>() => return Ok(()),
        opened => opened?,
    };
    let path = pool.files.data.clone();
    let mut service =
        Service::start((pool, store), (&plans, &keys), &socket, config, observer, doorbell.clone())?;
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
    listener.serve(&mut service, &doorbell, &health, |_| doorbell.should_stop())?;
    let mark = service.begin_stopping();
    if !service.has_written(&mark) {
        info!(grace = ?config.drain, "finishing the queued writes to tiers; signal again to stop now");
    }
    let end = Instant::now() + config.drain;
    listener.serve(&mut service, &doorbell, &health, |service| {
        service.has_drained(&mark) || Instant::now() >= end || doorbell.should_stop_now()
    })?;
    if !service.has_written(&mark) {
        warn!("some chunks have not reached their tiers; the next sidecar on this pool will write them");
    }
    service.close();
    // The socket goes before the pool's lock does, so that we never remove a successor's.
    drop(listener);
    info!("stopped; the pool keeps its chunks");
    Ok(())
}
