//! How many of a model's tokens a pool holds, by the model's `config.json`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use kvsidecar_protocol::control::Geometry;
use serde_json::Value;

use crate::config::file;
use crate::pool::Verdict;

/// What vLLM's connector stores at once, where the block size allows.
const CHUNK_TOKENS: u64 = 128;
/// On a GPU, engines run even a float32 model in 16 bits unless they are told otherwise.
const VALUE_BYTES: u64 = 2;
/// Other ways in which a config says that not every layer has KV for every token.
const HYBRID_FIELDS: [&str; 8] = [
    "attn_layer_indices",
    "attn_layer_period",
    "full_attention_interval",
    "hybrid_override_pattern",
    "layer_types",
    "layers_block_type",
    "linear_attn_config",
    "sliding_window_pattern",
];

pub(super) fn capacity(path: &Path, geometry: Geometry) -> Result<Verdict> {
    let path = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    let estimate = || {
        // Python writes these two into JSON, as in a Mamba model's `time_step_limit`. No field that is read has one.
        let text = file::decode(&file::read(&path)?)?.replace("Infinity", "0").replace("NaN", "0");
        let config: Value = serde_json::from_str(&text)?;
        describe(&Model(&config), geometry)
    };
    estimate().with_context(|| format!("cannot size the pool by {path:?}"))
}

fn describe(model: &Model<'_>, geometry: Geometry) -> Result<Verdict> {
    let layers = model.number(&["num_hidden_layers", "n_layer", "num_layers"])?;
    let full_layers = model.full_layers().unwrap_or(layers);
    let token_bytes = full_layers * model.values_in_a_layer()? * VALUE_BYTES;
    let tokens = |token_bytes: u64| {
        u64::from(geometry.pages()) / geometry.pages_for(CHUNK_TOKENS * token_bytes) * CHUNK_TOKENS
    };
    let text = format!(
        "a token takes {} at 16 bits, so {} hold {} tokens, or {} at 8 bits",
        ByteSize(token_bytes),
        ByteSize(geometry.data_bytes()),
        tokens(token_bytes),
        tokens(token_bytes / VALUE_BYTES)
    );
    Ok(if full_layers < layers {
        let others = layers - full_layers;
        Verdict::Warning(format!(
            "{text}; that leaves out the windows or states of {others} layers, so expect fewer"
        ))
    } else if model.full_layers().is_none() && HYBRID_FIELDS.iter().any(|name| model.field(name).is_some()) {
        Verdict::Warning(format!("{text}; that takes each layer for full attention, which some are not"))
    } else {
        Verdict::Fine(text)
    })
}

struct Model<'a>(&'a Value);

impl Model<'_> {
    /// A multimodal model has its language model's fields in a table of their own.
    fn field(&self, name: &str) -> Option<&Value> {
        let tables = [&self.0["text_config"], &self.0["llm_config"], self.0];
        tables.into_iter().map(|table| &table[name]).find(|value| !value.is_null())
    }

    /// The first of these fields that is there.
    fn optional(&self, names: &[&str]) -> Result<Option<u64>> {
        let Some((name, value)) = names.iter().find_map(|name| Some((name, self.field(name)?))) else {
            return Ok(None);
        };
        let number =
            value.as_f64().filter(|number| number.fract() == 0.0 && (1.0..=65_536.0).contains(number));
        Ok(Some(number.with_context(|| format!("{name} is not a whole number from 1 to 65536"))? as u64))
    }

    fn number(&self, names: &[&str]) -> Result<u64> {
        self.optional(names)?
            .with_context(|| format!("it has no {}: give the folder of a transformers model", names[0]))
    }

    /// The keys and values of one token.
    fn values_in_a_layer(&self) -> Result<u64> {
        if let Some(rank) = self.optional(&["kv_lora_rank"])? {
            return Ok(rank + self.number(&["qk_rope_head_dim"])?);
        }
        let heads = self.number(&["num_attention_heads", "n_head"])?;
        let is_set = |name| self.field(name) == Some(&Value::Bool(true));
        let is_multi_query = is_set("multi_query") && !is_set("new_decoder_architecture");
        let kv_heads = self.optional(&["num_key_value_heads", "num_kv_heads", "multi_query_group_num"])?;
        let head_size = match self.optional(&["head_dim"])? {
            Some(size) => size,
            None => self.number(&["hidden_size", "n_embd"])? / heads,
        };
        ensure!(head_size > 0, "hidden_size is less than num_attention_heads");
        Ok(2 * if is_multi_query { 1 } else { kv_heads.unwrap_or(heads) } * head_size)
    }

    /// `None` unless the config lists its layers' kinds, and some have full attention.
    fn full_layers(&self) -> Option<u64> {
        let kinds = self.field("layer_types")?.as_array()?.iter().filter_map(Value::as_str);
        let count = kinds.filter(|kind| matches!(*kind, "full_attention" | "attention")).count();
        Some(count as u64).filter(|count| (1..=65_536).contains(count))
    }
}
