use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::settings::Settings;
use crate::observe::{self, Health};
use crate::pool::{Interrupted, Pool};
use crate::server::{Doorbell, Listener, Service};

pub fn run(settings: &Settings) -> Result<()> {
    let started = Instant::now();
    let config = settings.resolve()?;
    observe::start_logging(&config);

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let _in_runtime = runtime.enter();
    let doorbell = Arc::new(Doorbell::new()?);
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, doorbell) = (signal(kind)?, doorbell.clone());
        runtime.spawn(async move {
            signal.recv().await;
            doorbell.ask_to_stop();
        });
    }

    let socket = Listener::check_path(&config.socket)?;
    let health = Arc::new(Health::default());
    observe::start_http(&config, health.clone())?;
    let (pool, store) = match Pool::open(&config, &|| doorbell.should_stop()) {
        Err(error) if error.is::<Interrupted>() => return Ok(()),
        opened => opened?,
    };
    let listener = Listener::bind(&socket)?;
    let stats = store.statistics();
    info!(
        socket = ?socket,
        pool = ?pool.files.data,
        size_bytes = stats.size_bytes,
        page_bytes = stats.page_bytes,
        chunks = stats.chunks,
        clients = stats.clients,
        epoch = stats.epoch,
        elapsed_ms = started.elapsed().as_millis() as u64,
        "serving"
    );
    let mut service = Service::new(pool, store, &socket, config.pin_ttl);
    listener.serve(&mut service, &doorbell, &health)?;
    // The socket goes before the pool's lock does, so that we never remove a successor's.
    drop(listener);
    info!("stopped; the pool keeps its chunks");
    Ok(())
}
