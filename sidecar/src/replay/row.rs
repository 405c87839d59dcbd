//! One line of a trace: a JSON object, whose `hash_ids` are a request's chain. Ours and Mooncake's differ only in
//! that their ids are text and numbers, and that ours give each request's `chunk_bytes`. A trace of agents may add
//! `stop` and `session_id`, and AIPerf's has a `delay` for each later turn of a session.

use anyhow::{Context, Result, anyhow, bail, ensure};
use kvsidecar_protocol::messages::Outlook;
use serde::Deserialize;
use serde_json::Value;

use super::json;

/// From here on, several integers are written as one float.
const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

pub(super) struct Row {
    pub ids: Vec<String>,
    pub chunk_bytes: Option<u64>,
    pub outlook: Option<Outlook>,
    pub session: Option<String>,
    /// Both are in milliseconds.
    pub timestamp: Option<f64>,
    pub delay: Option<f64>,
}

#[derive(Deserialize)]
struct Fields {
    hash_ids: Vec<Value>,
    chunk_bytes: Option<Value>,
    stop: Option<Value>,
    session_id: Option<Value>,
    timestamp: Option<Value>,
    delay: Option<Value>,
}

impl Row {
    pub(super) fn parse(line: &str) -> Result<Self> {
        ensure!(
            line.trim_start().starts_with('{'),
            "a request is one JSON object, such as {{\"hash_ids\": [0, 1]}}"
        );
        let fields: Fields = json::parse(line.trim_end())
            .map_err(|error| anyhow!(error.description(line.as_bytes()).replace("at line 1 ", "at ")))?;
        let ids = (1..)
            .zip(fields.hash_ids)
            .map(|(place, value)| id(value).with_context(|| format!("item {place} of hash_ids")));
        let chunk_bytes = given(fields.chunk_bytes).map(|value| {
            let bytes = value.as_f64().filter(|bytes| *bytes >= 0.0 && bytes.fract() == 0.0);
            bytes.map(|bytes| bytes as u64).context("chunk_bytes is no whole number")
        });
        let delay = given(fields.delay).map(|value| {
            milliseconds(&value).filter(|delay| *delay >= 0.0).context("delay is no number of milliseconds")
        });
        Ok(Self {
            ids: ids.collect::<Result<_>>()?,
            chunk_bytes: chunk_bytes.transpose()?.filter(|&bytes| bytes > 0),
            outlook: given(fields.stop).as_ref().and_then(Value::as_str).map(Outlook::named),
            session: given(fields.session_id)
                .map(|value| id(value.clone()).unwrap_or_else(|_| value.to_string())),
            timestamp: fields.timestamp.as_ref().and_then(milliseconds),
            delay: delay.transpose()?,
        })
    }
}

/// pandas writes `NaN` for a gap.
fn given(field: Option<Value>) -> Option<Value> {
    field.filter(|value| value != "" && value != "NaN")
}

/// pandas writes the integers of a column that has gaps as floats.
fn id(value: Value) -> Result<String> {
    let float = value.as_f64().filter(|float| float.fract() == 0.0);
    match (value, float) {
        (Value::String(text), _) if !matches!(&*text, "NaN" | "Infinity" | "-Infinity") => Ok(text),
        (Value::Number(number), _) if !number.is_f64() => Ok(number.to_string()),
        (_, Some(float)) if float.abs() < EXACT => Ok((float as i64).to_string()),
        (_, Some(float)) => bail!("{float:e} has lost its last digits: write the ids as integers or strings"),
        _ => bail!("it is neither a 64-bit integer nor a string"),
    }
}

fn milliseconds(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|number| number.is_finite())
}
