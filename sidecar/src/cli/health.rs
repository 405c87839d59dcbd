//! A health check for images that have no shell and no HTTP client. It asks the thread that serves the
//! engines, so a sidecar that is stuck fails it. A tier that is down does not.

use std::time::Duration;

use anyhow::Result;
use kvsidecar_protocol::PROTOCOL_VERSION;
use kvsidecar_protocol::messages::{Code, Hello, Refusal};

use super::remote::Remote;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    remote: Remote,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    match options.remote.call(&Hello { version: PROTOCOL_VERSION }, Duration::from_secs(2)) {
        // It turns clients away while its pool is about to shrink.
        Err(error) if error.downcast_ref().is_some_and(|it: &Refusal| it.code == Code::NotAttached) => Ok(()),
        outcome => outcome.map(drop),
    }
}
