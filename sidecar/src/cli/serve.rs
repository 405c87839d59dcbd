use std::sync::Arc;

use anyhow::{Result, ensure};

use super::settings::Settings;
use crate::config::Given;
use crate::observe;
use crate::pool::Interrupted;
use crate::reload::{Handover, Inputs, Watcher};
use crate::server::{Doorbell, Server};

pub(crate) fn run(settings: &Settings) -> Result<()> {
    let doorbell = Arc::new(Doorbell::new()?);
    let handover = match Handover::receive()? {
        Some(handover) => handover,
        None => Handover { given: settings.given()?, earlier: None, refused: None },
    };
    let running = Inputs::of(handover.given.clone())?;
    observe::start_logging(&running.config);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = if running.config.tiers.is_empty() { 1 } else { cores.clamp(2, 8) };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let outcome = {
        let _in_runtime = runtime.enter();
        serve(settings.clone(), running, handover, doorbell)
    };
    // A thread that is stuck on a disk must not keep us from exiting.
    runtime.shutdown_background();
    outcome
}

fn serve(settings: Settings, running: Inputs, handover: Handover, doorbell: Arc<Doorbell>) -> Result<()> {
    let Handover { given, earlier, refused } = handover;
    let bell = doorbell.clone();
    let in_force = given.clone();
    let read = move || read_again(&settings, &in_force);
    let watcher = Watcher::start(running.clone(), read, move || bell.ring())?;
    if let Some((given, reason)) = refused {
        watcher.give_up(Inputs::of(given)?, reason);
    }
    let earlier_config = earlier.as_ref().map(Given::resolve).transpose()?;
    match (Server::start(running, earlier_config.as_ref(), doorbell, watcher), earlier) {
        (Ok(server), _) => server.run(),
        (Err(error), _) if error.is::<Interrupted>() => Ok(()),
        (Err(error), None) => Err(error),
        (Err(error), Some(earlier)) => {
            Handover { given: earlier, earlier: None, refused: Some((given, format!("{error:#}"))) }.execute()
        }
    }
}

fn read_again(settings: &Settings, running: &Given) -> Result<Given> {
    if let Some(path) = settings.file()
        && let Ok(metadata) = path.metadata()
    {
        // A pipe can be read only once.
        if !metadata.is_file() {
            return Ok(running.clone());
        }
        // A program that fails to write the file leaves it empty, which must not bring back the default size.
        ensure!(
            metadata.len() > 0,
            "the config file {path:?} is empty: for the defaults, leave a comment in it"
        );
    }
    settings.given()
}
