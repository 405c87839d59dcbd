//! The HTTP routes. They run on tokio, and answer even if the thread that owns the store is stuck.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use nix::libc::EAFNOSUPPORT;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tracing::warn;

use super::board::Board;
use super::metrics;
use crate::config::Config;

const RETRY: Duration = Duration::from_secs(1);

/// When the request loop last turned.
#[derive(Default)]
pub(crate) struct Health(Mutex<Option<Instant>>);

impl Health {
    const SILENCE: Duration = Duration::from_secs(5);

    pub(crate) fn beat(&self, now: Instant) {
        *self.0.lock().unwrap() = Some(now);
    }
}

async fn healthz(State(health): State<Arc<Health>>) -> (StatusCode, &'static str) {
    match *health.0.lock().unwrap() {
        None => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Some(beat) if beat.elapsed() > Health::SILENCE => (StatusCode::SERVICE_UNAVAILABLE, "stuck\n"),
        Some(_) => (StatusCode::OK, "ok\n"),
    }
}

async fn scrape(State(board): State<Arc<Board>>) -> Response {
    match board.read().await {
        None => (StatusCode::SERVICE_UNAVAILABLE, "starting\n").into_response(),
        Some(posted) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], metrics::render(posted)).into_response(),
    }
}

/// Call it within a tokio runtime.
pub(crate) fn start_http(config: &Config, health: Arc<Health>, board: Arc<Board>) -> Result<()> {
    let Some(address) = config.http else { return Ok(()) };
    let routes = Router::new()
        .route("/healthz", get(healthz).with_state(health))
        .route("/metrics", get(scrape).with_state(board));
    let bound = if config.http_is_default {
        listen(address).inspect_err(|error| warn!(%address, %error, "no HTTP until the address is free")).ok()
    } else {
        Some(bind_after_predecessor(address).with_context(|| format!("cannot listen on --http {address}"))?)
    };
    tokio::spawn(serve(bound, address, routes));
    Ok(())
}

/// `[::]` is every address of both families, also under a kernel that has no IPv6.
pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address) {
        Err(error) if error.raw_os_error() == Some(EAFNOSUPPORT) && address.ip().is_unspecified() => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()))
        }
        outcome => outcome,
    }
}

/// A sidecar that is just stopping may still have the address.
fn bind_after_predecessor(address: SocketAddr) -> io::Result<TcpListener> {
    let deadline = Instant::now() + RETRY;
    loop {
        match listen(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}

async fn serve(mut bound: Option<TcpListener>, address: SocketAddr, routes: Router) -> io::Result<()> {
    let listener = loop {
        if let Some(listener) = bound {
            break listener;
        }
        tokio::time::sleep(RETRY).await;
        bound = listen(address).ok();
    };
    listener.set_nonblocking(true)?;
    axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await
}
