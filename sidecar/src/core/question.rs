//! The one lookup, and how each message that asks for it becomes one.

use std::time::{Duration, Instant};

use kvsidecar_protocol::Key;
use kvsidecar_protocol::lookup::{Hash, LookupRequestMsg, Scope};
use kvsidecar_protocol::messages::{Acquire, Lookup, Match, Refusal};

use super::fetch::Stock;
use super::output::{Asker, ReplyTo};
use super::query::Query;
use super::relay::Relay;
use super::store::Store;

pub(crate) struct Question {
    pub reply_to: ReplyTo,
    pub asker: Asker,
    /// The first is the asker's own, and the others are the same prompt under other keys.
    pub queries: Vec<Query>,
    pub form: Form,
    /// It is taken away if the pin is ended or replaced before there is an answer.
    pub pin: Option<String>,
    pub tenant: String,
    /// When to stop waiting for the tiers.
    pub deadline: Option<Instant>,
    /// What computing all that the asker lacks would take.
    pub recompute: Option<Duration>,
    /// Whether it leaves no trace in the store or the statistics.
    pub is_peek: bool,
    /// Whether eviction has heard of it already.
    pub is_announced: bool,
    /// What is known to be stored of the chunks that the asker holds.
    pub stock: Stock,
}

/// What the reply is.
pub(crate) enum Form {
    Chunks,
    Match,
    Relay(Relay),
    Tokens { lookup_id: String, offsets: Vec<u32> },
    Acquire(Acquire),
}

/// Who asks, and the longest that the sidecar waits for its tiers.
pub(super) struct Asking {
    pub reply_to: ReplyTo,
    pub asker: Asker,
    pub tier_deadline: Duration,
}

impl Asking {
    /// When to stop waiting for the tiers.
    pub(super) fn deadline(&self, wait_ms: Option<u32>) -> Instant {
        let patience = wait_ms.map_or(Duration::MAX, |wait| Duration::from_millis(wait.into()));
        self.reply_to.arrived + patience.min(self.tier_deadline)
    }

    pub(super) fn lookup(self, request: Lookup) -> Question {
        let Lookup { keys, pin, wait_ms, recompute_seconds, peek, tenant, .. } = request;
        let question = self.question(vec![Query::of_chain(keys)], wait_ms, recompute_seconds);
        Question { pin, tenant, is_peek: peek, ..question }
    }

    pub(super) fn match_chains(self, request: Match) -> Question {
        let Match { chains, relay, pin, wait_ms, recompute_seconds, peek, tenant, .. } = request;
        let queries: Vec<Query> = chains.into_iter().map(Query::from).collect();
        let form =
            if relay.is_empty() { Form::Match } else { Form::Relay(Relay::new(queries.clone(), relay)) };
        Question { form, pin, tenant, is_peek: peek, ..self.question(queries, wait_ms, recompute_seconds) }
    }

    pub(super) fn acquire(self, mut request: Acquire) -> Question {
        let keys = std::mem::take(&mut request.keys);
        let query = Query { is_scattered: request.skip_missing, ..Query::of_chain(keys) };
        let question = self.question(vec![query], request.wait_ms, None);
        Question { tenant: request.tenant.clone(), form: Form::Acquire(request), ..question }
    }

    pub(super) fn tokens(self, store: &Store, request: LookupRequestMsg) -> Result<Question, Refusal> {
        let queries = vec![Query::of_chain(keys_of(store, &self.asker, &request)?)];
        let LookupRequestMsg { lookup_id, offsets, .. } = request;
        let pin = Some(lookup_id.clone());
        Ok(Question { pin, form: Form::Tokens { lookup_id, offsets }, ..self.question(queries, None, None) })
    }

    /// A lookup that says what computing costs waits for as long as that pays, whatever our own deadline.
    fn question(self, queries: Vec<Query>, wait_ms: Option<u32>, recompute_seconds: Option<f64>) -> Question {
        let recompute = recompute_seconds.map(Duration::from_secs_f64);
        let asked = wait_ms.map(|wait| self.reply_to.arrived + Duration::from_millis(wait.into()));
        Question {
            deadline: if recompute.is_some() { asked } else { Some(self.deadline(wait_ms)) },
            reply_to: self.reply_to,
            asker: self.asker,
            queries,
            form: Form::Chunks,
            pin: None,
            tenant: String::new(),
            recompute,
            is_peek: false,
            is_announced: false,
            stock: Stock::default(),
        }
    }
}

/// The keys of the leading hashes that have one.
fn keys_of(store: &Store, asker: &Asker, request: &LookupRequestMsg) -> Result<Vec<Key>, Refusal> {
    let client = asker.client().map(|client| store.clients.get(client)).transpose()?;
    let identity = client.and_then(|client| client.entry.identity);
    let scope = identity.map(|identity| Scope::new(identity, &request.tags().unwrap_or_default()));
    let key = |hash: &Hash| match *hash {
        Hash::Key(key) => Some(key),
        Hash::Integer(hash) => Some(scope.as_ref()?.key(hash)),
    };
    Ok(request.hashes.iter().map_while(key).collect())
}
