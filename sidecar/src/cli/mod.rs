//! The command line, one file for each subcommand.

mod clear;
mod completions;
mod doctor;
mod explain;
mod health;
mod kept;
mod model_config;
mod preload;
mod release;
mod remote;
mod replay;
mod reuse;
mod running;
mod serve;
mod settings;
mod show;
mod sizing;
mod stats;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

#[derive(Parser)]
#[command(name = "kvsidecar", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a pool, which is made if it is not there yet
    Serve(settings::Settings),
    /// Show what a running sidecar holds and has done
    Stats(stats::Options),
    /// Erase every chunk, or those of one model, tenant or kept name, and say what remains
    Clear(clear::Options),
    /// Say where recent requests' tokens came from, and how long each part took
    Explain(explain::Options),
    /// Send documents through an engine, and keep their KV under a name
    Preload(preload::Options),
    /// List the names under which prefixes are kept
    Kept(kept::Options),
    /// Stop keeping the prefixes that have a name
    Release(release::Options),
    /// Watch a running sidecar: hits, misses and their causes, tiers, and what more memory would buy
    Top(top::Options),
    /// Start, stop or reset a running sidecar's reuse statistics
    Reuse(reuse::Options),
    /// Run a trace of requests through the store at several sizes
    Replay(replay::Options),
    /// Check this machine and each tier against the settings of `serve`
    Doctor(doctor::Options),
    /// Exit with 0 if a sidecar answers on the socket, for a container's health check
    Health(health::Options),
    /// Print a shell's completion script
    Completions(completions::Options),
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(settings) => serve::run(&settings),
        Command::Stats(options) => stats::run(&options),
        Command::Clear(options) => clear::run(&options),
        Command::Explain(options) => explain::run(&options),
        Command::Preload(options) => preload::run(&options),
        Command::Kept(options) => kept::run(&options),
        Command::Release(options) => release::run(&options),
        Command::Top(options) => top::run(&options),
        Command::Reuse(options) => reuse::run(&options),
        Command::Replay(options) => replay::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Health(options) => health::run(&options),
        Command::Completions(options) => completions::run(&options, Cli::command()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads our output, such as `head`, has had enough.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::BrokenPipe
}
