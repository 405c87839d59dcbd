//! The KV of one token, by a model's `config.json`.
//!
//! A config leaves out whatever its architecture implies, so only architectures that are listed here get a
//! figure. Each default is that of its class in transformers.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// On a GPU, engines run even a float32 model in 16 bits unless they are told otherwise.
const VALUE_BYTES: u64 = 2;
const MOST: u64 = 65_536;
/// With any of these, a model of a known type has layers that the type does not have.
const ALTERING_FIELDS: [&str; 3] = ["cross_attention_layers", "num_kv_shared_layers", "per_layer_config"];

/// What a layer keeps for each token.
#[derive(Clone, Copy, PartialEq)]
enum Attention {
    /// Keys and values for every head.
    MultiHead,
    /// Keys and values for each KV head. The heads divide the hidden size unless `head_dim` is given.
    Grouped,
    /// The same, where only `head_dim` gives a head's size.
    Sized,
    /// One head for all, unless the config says otherwise.
    MultiQuery,
    Latent,
    /// With an indexer's key, in 8 bits and with a float32 scale for each 128 values.
    Indexed,
    /// One entry for each few tokens, at each layer's own ratio.
    Compressed,
}

/// Which layers have full attention, in a config that does not list their kinds.
#[derive(Clone, Copy)]
enum Layers {
    All,
    /// Each has a state beside its attention.
    AllWithStates,
    /// One in so many, unless this field has another number.
    Every(u64, &'static str),
    /// This field lists their numbers.
    Numbered(&'static str),
    /// `hybrid_override_pattern` has a star for each.
    Starred,
    /// Those with no RoPE, as the others attend in chunks.
    WithoutRope,
    /// The config must list them.
    Listed,
}

fn architecture(model_type: &str) -> Option<(Attention, Layers)> {
    use Attention::*;
    use Layers::*;
    Some(match model_type {
        "bloom" | "gpt2" | "gpt_neox" | "gptj" | "opt" => (MultiHead, All),
        "apertus" | "arcee" | "cohere" | "glm4_moe" | "granite" | "granitemoe" | "llama" | "ministral"
        | "mistral" | "mixtral" | "olmo" | "olmo2" | "olmoe" | "phi" | "phi3" | "phimoe" | "qwen2"
        | "qwen2_moe" | "qwen2_vl" | "qwen2_vl_text" | "qwen2_5_vl" | "qwen2_5_vl_text" | "qwen3_moe"
        | "qwen3_vl_moe_text" | "smollm3" | "stablelm" | "starcoder2" => (Grouped, All),
        "ernie4_5" | "gemma" | "glm" | "glm4" | "minimax_m2" | "ministral3" | "qwen3" | "qwen3_vl_text"
        | "seed_oss" => (Sized, All),
        "falcon" | "gpt_bigcode" => (MultiQuery, All),
        "deepseek_v2" | "deepseek_v3" | "glm4_moe_lite" | "kimi_k2" => (Latent, All),
        "deepseek_v32" => (Indexed, All),
        "deepseek_v4" => (Compressed, AllWithStates),
        "gemma2" | "gpt_oss" => (Sized, Every(2, "sliding_window_pattern")),
        "gemma3_text" => (Sized, Every(6, "sliding_window_pattern")),
        "cohere2" | "olmo3" => (Grouped, Every(4, "sliding_window_pattern")),
        "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text" => (Sized, Every(4, "full_attention_interval")),
        "jamba" => (Grouped, Every(8, "attn_layer_period")),
        "llama4_text" => (Sized, WithoutRope),
        "nemotron_h" => (Sized, Starred),
        "falcon_h1" => (Grouped, AllWithStates),
        "bamba" => (Grouped, Numbered("/attn_layer_indices")),
        "lfm2" => (Grouped, Numbered("/full_attn_idxs")),
        "kimi_linear" => (Latent, Numbered("/linear_attn_config/full_attn_layers")),
        "granitemoehybrid" | "lfm2_moe" => (Grouped, Listed),
        _ => return None,
    })
}

/// The config is sound, and does not give the figure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unknown(String);

fn unknown(reason: impl Into<String>) -> anyhow::Error {
    Unknown(reason.into()).into()
}

pub(super) struct Token {
    /// At 16 bits.
    pub bytes: u64,
    /// Whether an 8-bit cache takes half of that. Engines pack an indexer's model in ways of their own.
    pub halves: bool,
    /// The layers that keep a window or a state, which `bytes` leaves out.
    pub bounded_layers: u64,
}

pub(super) fn token(config: &Value) -> Result<Token> {
    ensure!(config.is_object(), "it is no JSON object: give the folder of a transformers model");
    // A multimodal model has its language model's fields in a table of their own.
    let inner = [&config["text_config"], &config["llm_config"]].into_iter().find(|table| table.is_object());
    let model = Model(inner.unwrap_or(config));
    let name = model.0["model_type"].as_str().ok_or_else(|| unknown("the config has no model_type"))?;
    let (attention, layers) =
        architecture(name).ok_or_else(|| unknown(format!("the architecture {name:?} is not known")))?;
    if let Some(field) = ALTERING_FIELDS.iter().find(|field| !model.0[field].is_null()) {
        return Err(unknown(format!("the config has {field}")));
    }
    let count = match model.kinds() {
        Some(kinds) => kinds.len() as u64,
        None => model.number(&["num_hidden_layers", "n_layer"])?,
    };
    let (bytes, bounded_layers) = if attention == Attention::Compressed {
        (model.compressed_bytes(count)?, count)
    } else {
        let (full, bounded) = model.layers(layers, count)?;
        (full * model.layer_bytes(attention)?, bounded)
    };
    if bytes == 0 {
        return Err(unknown("no layer keeps every token"));
    }
    let halves = !matches!(attention, Attention::Indexed | Attention::Compressed);
    Ok(Token { bytes, halves, bounded_layers })
}

struct Model<'a>(&'a Value);

impl Model<'_> {
    /// The first of these fields that is there.
    fn optional(&self, names: &[&str]) -> Result<Option<u64>> {
        let Some(name) = names.iter().find(|name| !self.0[name].is_null()) else { return Ok(None) };
        let number = whole(&self.0[name]).filter(|&number| number > 0);
        Ok(Some(number.with_context(|| format!("{name} is not a whole number from 1 to {MOST}"))?))
    }

    fn number(&self, names: &[&str]) -> Result<u64> {
        self.optional(names)?.ok_or_else(|| unknown(format!("the config has no {}", names[0])))
    }

    fn list(&self, name: &str) -> Option<&Vec<Value>> {
        self.0[name].as_array().filter(|list| !list.is_empty())
    }

    fn kinds(&self) -> Option<&Vec<Value>> {
        self.list("layer_types").or(self.list("layers_block_type"))
    }

    fn layer_bytes(&self, attention: Attention) -> Result<u64> {
        let heads = || self.number(&["num_attention_heads", "n_head"]);
        let kv_heads = match attention {
            Attention::Latent | Attention::Indexed => {
                let latent = self.number(&["kv_lora_rank"])? + self.number(&["qk_rope_head_dim"])?;
                let index =
                    if attention == Attention::Indexed { self.number(&["index_head_dim"])? } else { 0 };
                return Ok(latent * VALUE_BYTES + index + 4 * index.div_ceil(128));
            }
            Attention::MultiQuery if self.0["new_decoder_architecture"] == true => {
                self.number(&["num_kv_heads"])?
            }
            Attention::MultiQuery if self.0["multi_query"] != false => 1,
            Attention::MultiHead | Attention::MultiQuery => heads()?,
            // Llama 1 has no such field. Other types have defaults of their own.
            _ if self.0["model_type"] == "llama" => {
                self.optional(&["num_key_value_heads"])?.map_or_else(heads, Ok)?
            }
            _ => self.number(&["num_key_value_heads"])?,
        };
        let head_size = if attention == Attention::Sized || !self.0["head_dim"].is_null() {
            self.number(&["head_dim"])?
        } else {
            self.number(&["hidden_size", "n_embd", "n_embed"])? / heads()?
        };
        ensure!(head_size > 0, "hidden_size is less than num_attention_heads");
        Ok(2 * kv_heads * head_size * VALUE_BYTES)
    }

    /// Keys are also the values. A layer at a ratio of 4 has an indexer, and one at 0 only its window.
    fn compressed_bytes(&self, count: u64) -> Result<u64> {
        let (head, index) = (self.number(&["head_dim"])?, self.number(&["index_head_dim"])?);
        let ratios: Vec<&Value> = match (self.list("compress_ratios"), self.kinds()) {
            (Some(ratios), _) => ratios.iter().collect(),
            // transformers saves each layer's kind, and a ratio for each kind that has one.
            (None, Some(kinds)) => {
                kinds.iter().filter_map(|kind| self.0["compress_rates"].get(kind.as_str()?)).collect()
            }
            (None, None) => return Err(unknown("the config has no compress_ratios")),
        };
        let bytes = |ratio| match whole(ratio).context("compress_ratios has other than whole numbers")? {
            0 => Ok(0),
            4 => Ok((head + index) * VALUE_BYTES / 4),
            128 => Ok(head * VALUE_BYTES / 128),
            other => Err(unknown(format!("a compress_ratio of {other} is not known"))),
        };
        // A draft's layers may follow the model's.
        ratios.into_iter().take(count as usize).map(bytes).sum()
    }

    /// How many have full attention, and how many a window or a state.
    fn layers(&self, layers: Layers, count: u64) -> Result<(u64, u64)> {
        if let Some(kinds) = self.kinds() {
            return count_kinds(kinds);
        }
        let missing = |name: &str| unknown(format!("the config has no {name}"));
        let full = match layers {
            Layers::All if self.has_window() => return Err(unknown("its layers have a sliding window")),
            Layers::All => count,
            Layers::AllWithStates => return Ok((count, count)),
            Layers::Every(default, name) => count / self.optional(&[name])?.unwrap_or(default),
            Layers::Numbered(path) => {
                self.0.pointer(path).and_then(Value::as_array).ok_or_else(|| missing(&path[1..]))?.len()
                    as u64
            }
            Layers::Starred => {
                let name = "hybrid_override_pattern";
                let pattern = self.0[name].as_str().ok_or_else(|| missing(name))?;
                return Ok((pattern.matches('*').count() as u64, pattern.matches('M').count() as u64));
            }
            Layers::WithoutRope if self.0.get("attention_chunk_size") == Some(&Value::Null) => count,
            Layers::WithoutRope => match self.list("no_rope_layers") {
                Some(flags) => flags.iter().filter(|flag| whole(flag) == Some(0)).count() as u64,
                None => count / self.optional(&["no_rope_layer_interval"])?.unwrap_or(4),
            },
            Layers::Listed => return Err(missing("layer_types")),
        };
        Ok((full, count.saturating_sub(full)))
    }

    /// A window as long as the longest prompt is none.
    fn has_window(&self) -> bool {
        let longest = self.0["max_position_embeddings"].as_f64().unwrap_or(f64::MAX);
        self.0["use_sliding_window"] != false
            && self.0["sliding_window"].as_f64().is_some_and(|window| window > 0.0 && window < longest)
    }
}

fn count_kinds(kinds: &[Value]) -> Result<(u64, u64)> {
    let (mut full, mut bounded) = (0, 0);
    for kind in kinds {
        match kind.as_str().unwrap_or_default() {
            "attention" | "full_attention" | "indexed_attention" => full += 1,
            "chunked_attention" | "conv" | "linear_attention" | "mamba" | "sliding_attention" => bounded += 1,
            "mlp" | "moe" => {}
            _ => return Err(unknown(format!("a layer of the kind {kind} is not known"))),
        }
    }
    Ok((full, bounded))
}

fn whole(value: &Value) -> Option<u64> {
    let number =
        value.as_f64().filter(|number| number.fract() == 0.0 && (0.0..=MOST as f64).contains(number));
    number.map(|number| number as u64)
}
