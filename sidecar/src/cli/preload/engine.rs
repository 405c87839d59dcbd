//! The calls on an engine's OpenAI API.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use url::Url;

use crate::cli::settings::variable;
use crate::tiers::install_tls_provider;

const CONNECTING: Duration = Duration::from_secs(10);
/// A long document may wait behind other requests, and then take minutes.
const ANSWERING: Duration = Duration::from_secs(3600);
const SHOWN_CHARACTERS: usize = 400;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Role {
    System,
    User,
    Prompt,
}

/// What the connector says of a request that asked for its prefix to be kept.
#[derive(Deserialize)]
pub(super) struct Answer {
    pub kept_tokens: u64,
    pub keepable_tokens: u64,
}

pub(super) struct Engine {
    runtime: Runtime,
    client: Client,
    url: Url,
    role: Role,
    /// What each request has beside its document.
    fields: Value,
}

/// The API's root, which ends with `/v1/`. The scheme and that ending may be left out.
pub(super) fn parse_url(text: &str) -> Result<Url> {
    let text = text.trim().trim_end_matches('/');
    let root = format!("{}/v1/", text.strip_suffix("/v1").unwrap_or(text));
    let url = Url::parse(&if text.contains("://") { root } else { format!("http://{root}") })?;
    ensure!(matches!(url.scheme(), "http" | "https"), "it begins with http:// or https://");
    Ok(url)
}

impl Engine {
    pub(super) fn connect(url: &Url, model: Option<String>, role: Role, fields: Value) -> Result<Self> {
        install_tls_provider();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = Client::builder().connect_timeout(CONNECTING).timeout(ANSWERING).build()?;
        let mut engine = Self { runtime, client, url: url.clone(), role, fields };
        let models = engine.call(engine.client.get(url.join("models")?).timeout(CONNECTING))?;
        let first = || models["data"][0]["id"].as_str().map(str::to_owned);
        engine.fields["model"] =
            model.or_else(first).context("the engine lists no model: give --model")?.into();
        engine.fields["max_tokens"] = 1.into();
        Ok(engine)
    }

    pub(super) fn send(&self, text: &str) -> Result<Answer> {
        let message = |role, content| json!({"role": role, "content": content});
        let (path, field, value) = match self.role {
            // Some templates want a user's message, or put the system's into it.
            Role::System => {
                ("chat/completions", "messages", json!([message("system", text), message("user", ".")]))
            }
            Role::User => ("chat/completions", "messages", json!([message("user", text)])),
            Role::Prompt => ("completions", "prompt", text.into()),
        };
        let mut body = self.fields.clone();
        body[field] = value;
        let request = self.client.post(self.url.join(path)?).header(CONTENT_TYPE, "application/json");
        let reply = self.call(request.body(body.to_string()))?;
        Answer::deserialize(&reply["kv_transfer_params"]).ok().context(
            "the engine's reply does not say that anything is kept: it must be vLLM with KVSidecarConnector as its \
             only connector",
        )
    }

    fn call(&self, request: RequestBuilder) -> Result<Value> {
        let request = match variable("VLLM_API_KEY") {
            Some(key) => request.bearer_auth(key),
            None => request,
        };
        let exchange = async {
            let reply = request.send().await?;
            reqwest::Result::Ok((reply.status(), reply.text().await?))
        };
        let (status, text) = self.runtime.block_on(exchange).context("cannot reach the engine")?;
        let shown: String = text.chars().take(SHOWN_CHARACTERS).collect();
        ensure!(status.is_success(), "the engine answered {status}: {shown:?}");
        serde_json::from_str(&text).with_context(|| format!("the engine's answer is not JSON: {shown:?}"))
    }
}
