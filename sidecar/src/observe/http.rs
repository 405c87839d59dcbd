//! The HTTP routes. They run on tokio, and never wait for the thread that owns the store.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use tracing::warn;

use crate::config::Config;

/// When the request loop last turned.
#[derive(Default)]
pub struct Health(Mutex<Option<Instant>>);

impl Health {
    const SILENCE: Duration = Duration::from_secs(5);

    pub fn beat(&self, now: Instant) {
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

/// Call it within a tokio runtime.
pub fn start_http(config: &Config, health: Arc<Health>) -> Result<()> {
    let Some(address) = config.http else { return Ok(()) };
    let listener = match TcpListener::bind(address) {
        Err(error) if config.http_is_default => {
            warn!(%address, %error, "serving without HTTP: set --http to another address, or to off");
            return Ok(());
        }
        bound => bound.with_context(|| format!("cannot listen on --http {address}"))?,
    };
    listener.set_nonblocking(true)?;
    let routes = Router::new().route("/healthz", get(healthz)).with_state(health);
    tokio::spawn(axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).into_future());
    Ok(())
}
