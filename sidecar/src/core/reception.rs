//! Lets clients attach, and knows which client each connection is.

use hashbrown::HashMap;
use kvsidecar_protocol::control::Header;
use kvsidecar_protocol::messages::{Attach, Code, Location, Refusal, Welcome};
use kvsidecar_protocol::{ClientId, LayoutId, PROTOCOL_VERSION};
use tracing::debug;

use super::context::Context;
use super::output::{Asker, Caller, Observation};

pub(super) struct Reception {
    /// Where clients find the pool.
    data_offset: u64,
    locations: Vec<Location>,
    /// The client that each connection last attached as, for messages that name none.
    connections: HashMap<Caller, ClientId>,
    is_closed: bool,
}

impl Reception {
    pub(super) fn new(data_offset: u64, locations: Vec<Location>) -> Self {
        Self { data_offset, locations, connections: HashMap::new(), is_closed: false }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Has the clients finish what they hold and unmap the pool. None attaches until `open`.
    pub(super) fn close(&mut self, cx: &Context, new_layout: LayoutId) {
        cx.store.control.set(Header::Layout, new_layout.0);
        self.is_closed = true;
    }

    pub(super) fn open(&mut self) {
        self.is_closed = false;
    }

    pub(super) fn welcome(&self, cx: &Context) -> Result<Welcome, Refusal> {
        if self.is_closed {
            return Err(Code::NotAttached.because("the pool is being resized: ask again"));
        }
        Ok(Welcome {
            version: PROTOCOL_VERSION,
            layout: cx.store.control.layout(),
            size_bytes: cx.store.geometry().data_bytes(),
            data_offset: self.data_offset,
            locations: self.locations.clone(),
        })
    }

    pub(super) fn attach(
        &mut self,
        cx: &mut Context,
        caller: &Caller,
        request: &Attach,
    ) -> Result<(), Refusal> {
        let &Attach { version, client, .. } = request;
        // The public messages are the same in each version so far.
        if !(1..=PROTOCOL_VERSION).contains(&version) {
            return Err(
                Code::Version.because(format!("version: {version} is not from 1 to {PROTOCOL_VERSION}"))
            );
        }
        if !cx.host.is_alive(client) {
            return Err(Code::NotAttached
                .because(format!("client: byte {} of the control file is not locked", client.0)));
        }
        if cx.store.attach(request).is_err() {
            self.detach_the_dead(cx);
            cx.store.attach(request)?;
        }
        self.connections.retain(|_, other| *other != client);
        self.connections.insert(caller.clone(), client);
        debug!(client = client.0, model = ?request.model, "a client has attached");
        Ok(())
    }

    pub(super) fn detach_the_dead(&mut self, cx: &mut Context) {
        let dead: Vec<ClientId> =
            cx.store.clients.iter().map(|it| it.entry.id).filter(|&id| !cx.host.is_alive(id)).collect();
        for client in dead {
            debug!(client = client.0, "a client has gone");
            cx.store.detach(client);
            cx.observe(Observation::Detached(client));
            self.connections.retain(|_, other| *other != client);
        }
    }

    /// `client` is the one that a message names.
    pub(super) fn asker(&self, caller: &Caller, client: Option<ClientId>) -> Asker {
        let client = client.or_else(|| self.connections.get(caller).copied());
        client.map_or_else(|| Asker::Connection(caller.clone()), Asker::Client)
    }
}
