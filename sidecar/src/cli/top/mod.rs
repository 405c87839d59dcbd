//! The terminal, the keys and the polling behind `top`. `screen` draws it.

mod panels;
mod screen;
mod tables;
mod watch;

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kvsidecar_protocol::messages::{Statistics, Stats};
use nix::sys::signal::{SigSet, Signal};
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::crossterm::{cursor, execute};
use ratatui::layout::Rect;
use ratatui::text::Span;

use self::watch::Watch;
use super::remote::Remote;

const REFRESH: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(2);
/// Of the one frame that a pipe or a file gets.
const PLAIN_WIDTH: u16 = 100;

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    remote: Remote,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let remote = options.remote.clone();
    let mut watch = Watch::new(&remote.path()?, ask(&remote)?);
    if !io::stdout().is_terminal() {
        return print_frame(&watch);
    }
    restore_on_signals()?;
    // On a thread of its own, so that keys work while the sidecar does not answer.
    let (sender, reports) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(REFRESH);
            if sender.send((ask(&remote), Instant::now())).is_err() {
                break;
            }
        }
    });
    let outcome = (ratatui::try_init().context("cannot use the terminal"))
        .and_then(|mut terminal| follow(&mut terminal, &mut watch, &reports));
    restore();
    outcome
}

fn ask(remote: &Remote) -> Result<Statistics> {
    Ok(remote.call(&Stats {}, TIMEOUT)?.stats)
}

fn follow(
    terminal: &mut DefaultTerminal,
    watch: &mut Watch,
    reports: &mpsc::Receiver<(Result<Statistics>, Instant)>,
) -> Result<()> {
    loop {
        terminal.draw(|frame| screen::draw(watch, frame.buffer_mut()))?;
        loop {
            if let Ok((report, at)) = reports.try_recv() {
                break watch.update(report, at);
            }
            if event::poll(Duration::from_millis(100))? {
                let Event::Key(key) = event::read()? else { break };
                match (key.code, key.modifiers) {
                    (KeyCode::Char('q' | 'Q') | KeyCode::Esc, _) => return Ok(()),
                    (KeyCode::Char('c' | 'd'), KeyModifiers::CONTROL) => return Ok(()),
                    _ => {}
                }
            }
        }
    }
}

fn restore() {
    // The terminal may be gone.
    let _ = ratatui::try_restore();
    let _ = execute!(io::stdout(), cursor::Show);
}

/// Call it before any other thread is started, since they inherit the mask.
fn restore_on_signals() -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM]);
    signals.thread_block()?;
    std::thread::spawn(move || {
        let signal = signals.wait();
        let _no_more_drawing = io::stdout().lock();
        restore();
        std::process::exit(signal.map_or(1, |signal| 128 + signal as i32));
    });
    Ok(())
}

fn print_frame(watch: &Watch) -> Result<()> {
    let mut buffer = Buffer::empty(Rect::new(0, 0, PLAIN_WIDTH, screen::full_height(watch)));
    screen::draw(watch, &mut buffer);
    let mut frame = String::new();
    for row in buffer.content.chunks(PLAIN_WIDTH.into()) {
        let (mut line, mut column) = (String::new(), 0);
        while let Some(cell) = row.get(column) {
            line += cell.symbol();
            column += Span::raw(cell.symbol()).width().max(1);
        }
        frame += line.trim_end();
        frame.push('\n');
    }
    Ok(writeln!(io::stdout(), "{}", frame.trim_end())?)
}
