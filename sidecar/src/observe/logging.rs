//! Sets up the log, as text or as JSON.

use std::io::IsTerminal;

use crate::config::{Config, LogFormat};

pub(crate) fn start_logging(config: &Config) {
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(config.log_level)
        .with_target(false)
        .log_internal_errors(false);
    match config.log_format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}
