//! Messages to bytes and back. A request that decodes is within the limits and consistent in itself.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lookup::{LookupCleanupMsg, LookupRequestMsg};
use crate::messages::*;
pub use crate::scan::Envelope;
use crate::scan::{scan, shorten};
use crate::{ClientId, HoldId, Key, PIECE_BYTES, limits};

macro_rules! requests {
    ($($name:ident),*) => {
        /// Any message that the sidecar takes.
        #[derive(Debug)]
        pub enum Request {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name)),*
        }

        fn decode_as(kind: &str, message: &[u8]) -> Result<Request, Refusal> {
            match kind {
                $(stringify!($name) => fields(message).map(Request::$name),)*
                _ => Err(Code::UnknownType.because(format!("unknown message type {:?}", shorten(kind, 64)))),
            }
        }
    };
}

requests! {
    Lookup, Match, Acquire, Reserve, Commit, Release, Unpin, LookupRequestMsg, LookupCleanupMsg,
    Hello, Attach, Describe, Tally, Declare, Hint, Remove, Clear, Erase, Flush, Departures, Reuse, Stats,
    Keep, Unkeep, ListKept, Explain
}

/// The envelope comes back even for a refused request, as far as it could be read.
pub fn decode_request(message: &[u8]) -> (Envelope<'_>, Result<Request, Refusal>) {
    let mut envelope = Envelope::default();
    let request = scan(message, &mut envelope).and_then(|()| {
        let kind = envelope.kind.ok_or_else(|| Code::Malformed.because("a message needs a string `type`"))?;
        let request = decode_as(kind, message)?;
        check(&request)?;
        Ok(request)
    });
    (envelope, request)
}

/// A message as one msgpack map, with `seq` if that is given.
pub fn encode(message: &impl Serialize, seq: Option<u64>) -> Vec<u8> {
    encode_in(message, seq, None)
}

/// A refusal, with the `seq` and `lookup_id` of its request.
pub fn encode_refusal(refusal: &Refusal, request: Envelope<'_>) -> Vec<u8> {
    encode_in(refusal, request.seq, request.lookup_id)
}

fn encode_in<T: Serialize>(message: &T, seq: Option<u64>, lookup_id: Option<&str>) -> Vec<u8> {
    #[derive(Serialize)]
    struct Enveloped<'a, T> {
        #[serde(skip_serializing_if = "Option::is_none")]
        seq: Option<u64>,
        #[serde(flatten)]
        message: &'a T,
        #[serde(skip_serializing_if = "Option::is_none")]
        lookup_id: Option<&'a str>,
    }
    rmp_serde::to_vec_named(&Enveloped { seq, message, lookup_id }).expect("a message is plain data")
}

/// Decodes the reply to request `seq`. Anything else is reported as malformed.
pub fn decode_reply<T: DeserializeOwned>(message: &[u8], seq: u64) -> Result<T, Refusal> {
    #[derive(Deserialize)]
    struct Head<'a> {
        r#type: &'a str,
        seq: Option<u64>,
    }
    let malformed = |error| {
        Code::Malformed.because(format!("the reply is not that of a sidecar of this release: {error}"))
    };
    let head: Head<'_> = rmp_serde::from_slice(message).map_err(malformed)?;
    if head.seq != Some(seq) {
        return Err(Code::Malformed.because(format!("the reply is not to request {seq}")));
    }
    if head.r#type == "Error" {
        return Err(rmp_serde::from_slice(message).map_err(malformed)?);
    }
    rmp_serde::from_slice(message).map_err(malformed)
}

fn fields<T: DeserializeOwned>(message: &[u8]) -> Result<T, Refusal> {
    rmp_serde::from_slice(message).or_else(|_| {
        // Tracking the path costs time, so only a message that has failed pays for it.
        serde_path_to_error::deserialize(&mut rmp_serde::Deserializer::from_read_ref(message))
            .map_err(|error| Code::BadField.because(shorten(&error.to_string(), 256)))
    })
}

fn check(request: &Request) -> Result<(), Refusal> {
    match request {
        Request::Attach(attach) => {
            let range = ClientId::RANGE;
            require(range.contains(&attach.client.0), || format!("client: must be in {range:?}"))?;
            text_within("model", &attach.model, limits::MODEL_NAME_BYTES)
        }
        Request::Describe(describe) => check_description(describe),
        Request::Reserve(reserve) => {
            check_sizes(&reserve.sizes, reserve.contiguous)?;
            check_tenant(&reserve.tenant)?;
            // `part` is not compared with `parts`, which a client need not send.
            check_part(0, reserve.parts)?;
            if !reserve.keys.is_empty() {
                same_length(("keys", reserve.keys.len()), ("sizes", reserve.sizes.len()))?;
            }
            check_anchors(&reserve.keys, &reserve.anchors, reserve.parent)?;
            let items = reserve.sizes.len();
            require(reserve.first_item as usize <= items, || {
                format!("first_item: there are only {items} sizes")
            })?;
            require(reserve.slice_bytes != Some(0), || "slice_bytes: must be at least 1".into())?;
            hold_within(reserve.first_hold)
        }
        Request::Commit(Commit { keys, holds, parent, anchors, part, parts, tenant, .. }) => {
            check_tenant(tenant)?;
            check_anchors(keys, anchors, *parent)?;
            same_length(("keys", keys.len()), ("holds", holds.len()))?;
            check_part(*part, *parts)
        }
        Request::Clear(Clear { model: Some(model), .. }) => check_selection(&Selection::Model(model.clone())),
        Request::Remove(remove) => check_tenant(&remove.tenant),
        Request::Erase(erase) => check_selection(&erase.selection),
        Request::Acquire(acquire) => {
            check_tenant(&acquire.tenant)?;
            acquire.first_hold.map_or(Ok(()), hold_within)
        }
        Request::Unpin(Unpin { pin, .. }) => text_within("pin", pin, limits::ID_BYTES),
        Request::Lookup(Lookup { pin, recompute_seconds, tenant, .. }) => {
            check_tenant(tenant)?;
            check_lookup(pin.as_deref(), *recompute_seconds)
        }
        Request::Match(Match { chains, relay, pin, recompute_seconds, tenant, .. }) => {
            check_tenant(tenant)?;
            check_chains(chains)?;
            check_relay(chains, relay)?;
            check_lookup(pin.as_deref(), *recompute_seconds)
        }
        Request::LookupRequestMsg(lookup) => {
            same_length(("hashes", lookup.hashes.len()), ("offsets", lookup.offsets.len()))?;
            if let Err(name) = lookup.tags() {
                let name = shorten(name, 64);
                return Err(Code::BadField.because(format!("request_configs: {name:?} must be a string")));
            }
            text_within("lookup_id", &lookup.lookup_id, limits::ID_BYTES)
        }
        Request::LookupCleanupMsg(cleanup) => text_within("lookup_id", &cleanup.lookup_id, limits::ID_BYTES),
        Request::Keep(Keep { name, chain, seconds, tenant, .. }) => {
            check_tenant(tenant)?;
            check_chains(std::slice::from_ref(chain))?;
            require(chain.held == 0, || "held: a kept chain has none".into())?;
            check_keep(name, *seconds)
        }
        Request::Unkeep(Unkeep { name, .. }) => check_keep(name, None),
        Request::Tally(Tally { accounts, .. }) => {
            count_within("accounts", accounts.len(), limits::ACCOUNTS)?;
            accounts.iter().try_for_each(check_account)
        }
        _ => Ok(()),
    }
}

/// Checks a kept prefix's name, and the time that it is given.
pub fn check_keep(name: &str, seconds: Option<f64>) -> Result<(), Refusal> {
    require(!name.is_empty(), || "keep: the name is empty".into())?;
    text_within("keep", name, limits::KEPT_NAME_BYTES)?;
    require(!name.contains(char::is_control), || format!("keep: {name:?} has a control character"))?;
    let seconds = seconds.unwrap_or(1.0);
    require(seconds > 0.0 && seconds <= limits::KEPT_SECONDS, || {
        format!("seconds: must be above 0 and at most {}, not {seconds}", limits::KEPT_SECONDS)
    })
}

/// Checks the lengths of its texts and lists, and that the cost of a token is a time.
pub fn check_account(account: &Account) -> Result<(), Refusal> {
    check_tenant(&account.tenant)?;
    text_within("id", &account.id, limits::ID_BYTES)?;
    text_within("reason", account.reason.as_deref().unwrap_or_default(), limits::REASON_BYTES)?;
    count_within("pins", account.pins.len(), limits::ACCOUNT_PINS)?;
    count_within("tier_tokens", account.tier_tokens.len(), limits::TIERS)?;
    let seconds = account.seconds_per_token.unwrap_or_default();
    require((0.0..=limits::RECOMPUTE_SECONDS).contains(&seconds), || {
        format!("seconds_per_token: {seconds} is no time")
    })
}

/// Checks the number of fields, the lengths of the texts, and that a chunk has a key.
pub fn check_description(
    Describe { fields, keys_per_chunk, served_name, unshared, .. }: &Describe,
) -> Result<(), Refusal> {
    text_within("served_name", served_name, limits::MODEL_NAME_BYTES)?;
    count_within("fields", fields.len(), limits::IDENTITY_FIELDS)?;
    let mut texts = fields.iter().flat_map(|(name, value)| [name, value]);
    texts.try_for_each(|text| text_within("fields", text, limits::IDENTITY_TEXT_BYTES))?;
    count_within("unshared", unshared.len(), limits::REASONS)?;
    unshared.iter().try_for_each(|reason| text_within("unshared", reason, limits::REASON_BYTES))?;
    require(*keys_per_chunk > 0, || "keys_per_chunk: must be at least 1".into())
}

/// Checks the name of the model or the tenant.
pub fn check_selection(selection: &Selection) -> Result<(), Refusal> {
    match selection {
        Selection::All => Ok(()),
        Selection::Model(model) => text_within("model", model, limits::MODEL_NAME_BYTES),
        Selection::Tenant(tenant) => {
            require(!tenant.is_empty(), || "tenant: the name is empty".into())?;
            check_tenant(tenant)
        }
    }
}

/// An empty name is no tenant.
pub fn check_tenant(tenant: &str) -> Result<(), Refusal> {
    text_within("tenant", tenant, limits::TENANT_NAME_BYTES)?;
    require(!tenant.contains(char::is_control), || format!("tenant: {tenant:?} has a control character"))
}

/// Checks that a model's name and a tenant's fit one entry of the control segment.
pub fn check_names(model: &str, tenant: &str) -> Result<(), Refusal> {
    let bytes = model.len() + tenant.len();
    let most = limits::MODEL_NAME_BYTES;
    if bytes > most {
        let message = format!("tenant: with the model's name it has {bytes} bytes, past the limit of {most}");
        return Err(Code::Limit.because(message));
    }
    Ok(())
}

/// Checks the length of a pin's name, and the range of `recompute_seconds`.
pub fn check_lookup(pin: Option<&str>, recompute_seconds: Option<f64>) -> Result<(), Refusal> {
    let seconds = recompute_seconds.unwrap_or_default();
    require((0.0..=limits::RECOMPUTE_SECONDS).contains(&seconds), || {
        format!("recompute_seconds: must be from 0 to {}, not {seconds}", limits::RECOMPUTE_SECONDS)
    })?;
    text_within("pin", pin.unwrap_or_default(), limits::ID_BYTES)
}

/// Checks the numbers of chains, groups and keys, and that each group fits its chain.
pub fn check_chains(chains: &[MatchChain]) -> Result<(), Refusal> {
    require(!chains.is_empty(), || "chains: there must be at least one".into())?;
    count_within("chains", chains.len(), limits::CHAINS)?;
    chains.iter().try_for_each(check_chain)?;
    let all: usize = chains.iter().map(|chain| chain.keys.len() * (1 + chain.groups.len())).sum();
    let most = limits::MATCH_KEYS;
    if all > most {
        return Err(Code::Limit.because(format!("{all} keys in one match are past the limit of {most}")));
    }
    Ok(())
}

/// Checks that a relay, if there is one, has a scale for each chain, and only groups that are needed whole.
pub fn check_relay(chains: &[MatchChain], relay: &[Scale]) -> Result<(), Refusal> {
    if relay.is_empty() {
        return Ok(());
    }
    same_length(("chains", chains.len()), ("relay", relay.len()))?;
    let have_tokens = relay.iter().all(|scale| scale.chunk_tokens > 0);
    require(have_tokens, || "relay: chunk_tokens must be at least 1".into())?;
    let mut groups = chains.iter().flat_map(|chain| &chain.groups);
    let are_whole = groups.all(|group| group.last.or(group.period).is_none());
    require(are_whole, || "relay: its groups cannot have a last or a period".into())
}

fn check_chain(MatchChain { keys, groups, held }: &MatchChain) -> Result<(), Refusal> {
    require(*held as usize <= keys.len(), || format!("held: {held} are more than the {} keys", keys.len()))?;
    count_within("groups", groups.len(), limits::GROUPS)?;
    for (number, group) in groups.iter().enumerate() {
        same_length(("keys", keys.len()), (&format!("group {number}"), group.keys.len()))?;
        require(group.last != Some(0), || format!("group {number}: last must be at least 1"))?;
        require(group.period != Some(0), || format!("group {number}: period must be at least 1"))?;
    }
    Ok(())
}

/// Checks that there is either no anchor, or one for each key and no parent.
pub fn check_anchors(keys: &[Key], anchors: &[Key], parent: Option<Key>) -> Result<(), Refusal> {
    if anchors.is_empty() {
        return Ok(());
    }
    require(parent.is_none(), || "parent: chunks with anchors are no chain, and have none".into())?;
    same_length(("keys", keys.len()), ("anchors", anchors.len()))
}

/// Checks that no chunk is empty, and that a contiguous one fits a piece.
pub fn check_sizes(sizes: &[u64], contiguous: bool) -> Result<(), Refusal> {
    require(!sizes.contains(&0), || "sizes: a chunk cannot be empty".into())?;
    let largest = sizes.iter().copied().max().unwrap_or(0);
    if contiguous && largest > PIECE_BYTES {
        return Err(Code::Limit.because(format!(
            "sizes: {largest} bytes are past the limit of {PIECE_BYTES} for one contiguous span: split the \
             chunk, or store it with put"
        )));
    }
    Ok(())
}

/// Checks that `part` is one of `parts`, and that those are within the limit.
pub fn check_part(part: u16, parts: u16) -> Result<(), Refusal> {
    if parts > limits::PARTS {
        return Err(Code::Limit.because(format!("parts: {parts} is past the limit of {}", limits::PARTS)));
    }
    require(part < parts, || format!("part: {part} is not one of {parts} parts"))
}

/// Checks that a text has at most `most` bytes. A refusal names `field`.
pub fn text_within(field: &str, text: &str, most: usize) -> Result<(), Refusal> {
    if text.len() > most {
        return Err(
            Code::Limit.because(format!("{field}: {} bytes are past the limit of {most}", text.len()))
        );
    }
    Ok(())
}

fn count_within(field: &str, count: usize, most: usize) -> Result<(), Refusal> {
    if count > most {
        return Err(Code::Limit.because(format!("{field}: {count} are past the limit of {most}")));
    }
    Ok(())
}

fn hold_within(first: HoldId) -> Result<(), Refusal> {
    require(first.0 < 1 << 63, || "first_hold: must be below 2^63".into())
}

fn same_length((one, ones): (&str, usize), (other, others): (&str, usize)) -> Result<(), Refusal> {
    require(ones == others, || format!("{one} has {ones} items but {other} has {others}"))
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Code::BadField.because(otherwise())) }
}
