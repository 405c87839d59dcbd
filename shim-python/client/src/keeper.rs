//! The thread that does what no caller should wait for: attaching, finding the sidecar again, and giving back
//! what was dropped or lost.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use kvsidecar_protocol::messages::{Attach, Call, Code, Hello, Release, Unpin, Welcome};
use kvsidecar_protocol::{PROTOCOL_VERSION, limits};

use crate::attachment::{Attachment, Populator};
use crate::error::{Fault, Result};
use crate::local::Local;
use crate::session::{Options, Session};

const REST: Duration = Duration::from_millis(200);

fn run(session: &Session) {
    while !session.link.is_closed() {
        std::thread::park_timeout(session.keep());
    }
}

impl Session {
    /// Starts to look for the sidecar at a socket's path, and does not wait. Its threads run until `close`.
    pub fn start(socket: &str, options: Options) -> Result<Arc<Self>> {
        let session = Self::without_keeper(Box::new(Local::new(socket)), options);
        let kept = session.clone();
        let keeper = std::thread::Builder::new().name("kvsidecar".into()).spawn(move || run(&kept))?;
        *session.keeper.lock().unwrap() = Some(keeper);
        Ok(session)
    }

    /// One turn of the keeper, for a session that was made without its thread. Returns how long to rest after it.
    pub fn keep(&self) -> Duration {
        match turn(self, &mut self.attachments.lock().unwrap()) {
            // Only a caller's own timeout begins an outage: the sidecar may just be starting too.
            Err(Fault::Restarted | Fault::Timeout) => return Duration::ZERO,
            Ok(()) | Err(Fault::Closed) => {}
            Err(Fault::Refused(refusal)) if refusal.code == Code::NotAttached => {}
            Err(fault) => {
                self.lose(&fault);
                // `lose` has woken this very thread.
                std::thread::park_timeout(Duration::ZERO);
            }
        }
        REST
    }
}

fn turn(session: &Session, attachments: &mut Vec<Weak<Attachment>>) -> Result<()> {
    let current = session.state().attachment.clone();
    let Some(current) = current else {
        let attachment = attach(session)?;
        attachments.push(Arc::downgrade(&attachment));
        session.regain(attachment);
        session.wake_keeper();
        return Ok(());
    };
    if current.is_stale() {
        session.detach(&current);
        return Ok(());
    }

    let was_down = session.is_down();
    if was_down {
        current.ledger.doubt();
    }
    match settle(session, &current) {
        Err(Fault::Refused(refusal)) if refusal.code == Code::NotAttached => session.detach(&current),
        Ok(()) if was_down => session.regain(current),
        result => result?,
    }
    attachments.retain(|attachment| attachment.strong_count() > 0);
    for earlier in attachments.iter().rev().skip(1).filter_map(Weak::upgrade) {
        let _ = settle(session, &earlier);
    }
    let Some(current) = session.state().attachment.clone() else { return Ok(()) };
    session.send_description(&current, session.deadline())?;
    session.send_tally(&current, session.deadline())
}

fn greet(session: &Session) -> Result<Welcome> {
    // With no pool mapped, nothing shows that a restart has lost the request. So it is sent again before callers give up.
    let deadline = Instant::now() + session.options.timeout / 4;
    let welcome = session.link.call(&Hello { version: PROTOCOL_VERSION }, None, deadline)?;
    if welcome.version != PROTOCOL_VERSION {
        return Err(Fault::Refused(Code::Version.because(format!(
            "it is of another release, with version {} of the protocol and not {PROTOCOL_VERSION}: \
             run the sidecar of kvsidecar {}",
            welcome.version,
            env!("CARGO_PKG_VERSION")
        ))));
    }
    Ok(welcome)
}

fn attach(session: &Session) -> Result<Arc<Attachment>> {
    let options = &session.options;
    let welcome = greet(session)?;
    let pool = match session.link.transport.map(&welcome) {
        Ok(pool) => pool,
        // The pool has been resized since the welcome.
        Err(_) if greet(session)? != welcome => return Err(Fault::Restarted),
        Err(fault) => return Err(fault),
    };
    let attachment = Arc::new(Attachment::new(pool, welcome.layout));
    let request = Attach {
        version: PROTOCOL_VERSION,
        client: attachment.id,
        layout: welcome.layout,
        model: options.model.clone(),
        identity: None,
        keys_name_tenant: options.keys_name_tenant,
    };
    call(session, &attachment, &request)?;
    if options.populate {
        *session.populator.lock().unwrap() = Populator::start(&attachment).ok();
    }
    Ok(attachment)
}

fn settle(session: &Session, attachment: &Attachment) -> Result<()> {
    let client = attachment.id;
    let mut unsent = attachment.ledger.take_unsent();
    let outcome = (|| {
        if unsent.in_doubt {
            call(session, attachment, &attachment.ledger.declaration(client))?;
        } else {
            for holds in unsent.released.chunks(limits::BATCH) {
                call(session, attachment, &Release { client, holds: holds.to_vec() })?;
            }
        }
        while let Some(pin) = unsent.unpinned.last() {
            call(session, attachment, &Unpin { client: Some(client), pin: pin.clone() })?;
            unsent.unpinned.pop();
        }
        Ok(())
    })();
    if outcome.is_err() {
        attachment.ledger.doubt();
        unsent.unpinned.into_iter().for_each(|pin| attachment.ledger.unpin_later(pin));
    }
    outcome
}

fn call<C: Call>(session: &Session, attachment: &Attachment, request: &C) -> Result<C::Reply> {
    session.link.call(request, Some(attachment), session.deadline())
}
