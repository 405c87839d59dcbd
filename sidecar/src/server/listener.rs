//! The ROUTER socket and the loop around it. No peer can make the loop wait: a reply that a peer has no
//! room for is dropped.

mod accept;

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kvsidecar_protocol::limits;
use kvsidecar_protocol::messages::Code;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use smallvec::SmallVec;

use super::doorbell::Doorbell;
use super::service::Service;
use crate::config::values;
use crate::core::{Caller, Input};
use crate::observe::Health;
use crate::pool::{MODE, check_may_replace, resolve};

/// How often the loop shows that it is alive.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// Requests that are queued already are taken with no system call, this many at a time.
const BURST: u32 = 32;
const PREDECESSOR_GRACE: Duration = Duration::from_secs(1);

pub(crate) struct Listener {
    socket: zmq::Socket,
    path: PathBuf,
}

impl Listener {
    /// libzmq replaces whatever is at a path, so only a socket that nobody listens on may be there.
    pub(crate) fn check_path(path: &Path) -> Result<PathBuf> {
        let resolved = resolve(path).context("bad --socket")?;
        if fs::metadata(path).is_ok_and(|metadata| !metadata.file_type().is_socket()) {
            bail!("{path:?} exists and is not a socket: remove it, or set another --socket");
        }
        values::socket(&resolved.to_string_lossy())?;
        check_may_replace(&resolved)?;
        let deadline = Instant::now() + PREDECESSOR_GRACE;
        while has_listener(path)? {
            if Instant::now() > deadline {
                bail!(
                    "another sidecar is listening on {path:?}: stop it, or set another --socket and --pool"
                );
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(resolved)
    }

    pub(crate) fn bind(path: &Path) -> Result<Self> {
        accept::share_descriptors()?;
        let socket = zmq::Context::new().socket(zmq::ROUTER)?;
        socket.set_maxmsgsize(limits::MESSAGE_BYTES as i64)?;
        socket.set_rcvhwm(32)?;
        socket.set_sndhwm(1000)?;
        socket.set_backlog(limits::CLIENTS as i32)?;
        socket.set_linger(0)?;
        socket
            .bind(&format!("ipc://{}", path.display()))
            .with_context(|| format!("cannot listen on {path:?}"))?;
        fs::set_permissions(path, Permissions::from_mode(MODE))
            .with_context(|| format!("cannot share {path:?}"))?;
        Ok(Self { socket, path: path.to_owned() })
    }

    /// `is_done` is asked after each request, each ring of the doorbell and each heartbeat.
    pub(crate) fn serve(
        &self,
        service: &mut Service,
        doorbell: &Doorbell,
        health: &Health,
        mut is_done: impl FnMut(&mut Service) -> bool,
    ) -> Result<()> {
        let (mut heartbeat, mut burst) = (Instant::now(), 0);
        while !is_done(service) {
            let now = Instant::now();
            if now >= heartbeat {
                service.hand_over_lookups();
                health.beat(now);
                heartbeat = now + HEARTBEAT;
            }
            let mut sent = Ok(());
            let send = &mut |caller: &Caller, reply: &[u8]| sent = sent.and(self.send(caller, reply));
            let wake = || service.next_deadline().min(heartbeat).saturating_duration_since(now);
            let waited = if burst > 0 { Ok(()) } else { self.wait(doorbell, wake()) };
            let received = waited.and_then(|()| self.receive(|input| service.handle(input, send)));
            burst = if received.is_ok() { (burst + 1) % BURST } else { 0 };
            service.advance(send);
            match received.and(sent) {
                Ok(()) | Err(zmq::Error::EINTR | zmq::Error::EAGAIN) => {}
                Err(error) => return Err(error).context("the socket has failed"),
            }
        }
        Ok(())
    }

    /// Fails with `EAGAIN` if it is not a request that ends the wait.
    fn wait(&self, doorbell: &Doorbell, most: Duration) -> zmq::Result<()> {
        let mut events = [
            self.socket.as_poll_item(zmq::POLLIN),
            zmq::PollItem::from_fd(doorbell.fd(), zmq::POLLIN),
            zmq::PollItem::from_fd(doorbell.signal_fd(), zmq::POLLIN),
        ];
        zmq::poll(&mut events, most.as_micros().div_ceil(1000) as i64)?;
        if events[1].is_readable() {
            doorbell.silence();
        }
        if events[2].is_readable() {
            doorbell.read_signals();
        }
        if events[0].is_readable() { Ok(()) } else { Err(zmq::Error::EAGAIN) }
    }

    fn receive(&self, handle: impl FnOnce(Input<'_>)) -> zmq::Result<()> {
        let peer = self.socket.recv_msg(zmq::DONTWAIT)?;
        let mut body = self.next_frame()?;
        let caller =
            Caller { peer: SmallVec::from_slice(&peer), is_delimited: body.is_empty() && body.get_more() };
        if caller.is_delimited {
            body = self.next_frame()?;
        }
        if body.get_more() {
            while self.next_frame()?.get_more() {}
            handle(Input::Malformed(caller, Code::Malformed.because("a request is one frame")));
        } else {
            handle(Input::Request(caller, &body));
        }
        Ok(())
    }

    fn send(&self, caller: &Caller, reply: &[u8]) -> zmq::Result<()> {
        uninterrupted(|| self.socket.send(&caller.peer[..], zmq::SNDMORE | zmq::DONTWAIT))?;
        if caller.is_delimited {
            uninterrupted(|| self.socket.send(&[][..], zmq::SNDMORE | zmq::DONTWAIT))?;
        }
        uninterrupted(|| self.socket.send(reply, zmq::DONTWAIT))
    }

    /// A message arrives whole, so the rest of one is always there.
    fn next_frame(&self) -> zmq::Result<zmq::Message> {
        uninterrupted(|| self.socket.recv_msg(zmq::DONTWAIT))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Giving up halfway through a message would put its frames out of step with the next one's.
fn uninterrupted<T>(call: impl Fn() -> zmq::Result<T>) -> zmq::Result<T> {
    loop {
        match call() {
            Err(zmq::Error::EINTR) => {}
            result => return result,
        }
    }
}

/// Does not block, even on a frozen listener whose backlog is full.
fn has_listener(path: &Path) -> Result<bool> {
    use std::os::fd::AsRawFd;
    let probe = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_NONBLOCK, None)?;
    match connect(probe.as_raw_fd(), &UnixAddr::new(path)?).map_err(std::io::Error::from) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(true),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(false),
        Err(error) => Err(error).with_context(|| format!("cannot use the socket {path:?}")),
    }
}
