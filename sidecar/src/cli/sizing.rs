//! How many of a model's tokens a pool holds.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use kvsidecar_protocol::control::Geometry;

use super::model_config::{self, Token, Unknown};
use crate::config::file;
use crate::pool::Verdict;
use crate::replay::json;

/// What vLLM's connector stores at once, where the block size allows.
const CHUNK_TOKENS: u64 = 128;

pub(super) fn capacity(path: &Path, geometry: Geometry) -> Result<Verdict> {
    let path = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    let token = || {
        let text = file::decode(&file::read(&path)?)?;
        model_config::token(&json::parse(&text).map_err(|error| anyhow!(error.description(text.as_bytes())))?)
    };
    match token() {
        Ok(token) => Ok(describe(&token, geometry)),
        Err(reason) if reason.is::<Unknown>() => Ok(Verdict::Warning(format!(
            "cannot tell what a token takes, since {reason}: send one long prompt, and divide the bytes that \
             `stats` shows as used by its tokens"
        ))),
        Err(error) => Err(error).with_context(|| format!("cannot size the pool by {path:?}")),
    }
}

fn describe(token: &Token, geometry: Geometry) -> Verdict {
    let tokens = |token_bytes: u64| {
        u64::from(geometry.pages()) / geometry.pages_for(token_bytes.saturating_mul(CHUNK_TOKENS))
            * CHUNK_TOKENS
    };
    let mut text = format!(
        "a token takes {} at 16 bits, so {} hold {} tokens",
        ByteSize(token.bytes),
        ByteSize(geometry.data_bytes()),
        tokens(token.bytes)
    );
    if token.halves {
        text += &format!(", or {} at 8 bits", tokens(token.bytes / 2));
    }
    match token.bounded_layers {
        0 => Verdict::Fine(text),
        layers => Verdict::Warning(format!(
            "{text}; that leaves out the windows or states of {layers} layers, so expect fewer"
        )),
    }
}
