//! Reads a TOML file into settings, whichever editor saved it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::UTF_8;
use toml::{Spanned, Value};

use super::settings::{LISTS, QUOTA, TIER};

pub(crate) const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    pub line: usize,
    pub value: String,
}

/// The entries by their name in `known`. Letter case is ignored in keys, and `_` is `-`.
pub(crate) fn parse<'a>(bytes: &[u8], known: &[&'a str]) -> Result<BTreeMap<&'a str, Entry>> {
    let text = decode(bytes)?;
    let line_at = |offset: usize| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let line = line_at(error.span().map_or(0, |span| span.start));
        let source = text.lines().nth(line - 1).unwrap_or_default();
        match source.chars().find(|letter| letter.is_whitespace() && !letter.is_ascii()) {
            Some(space) => anyhow!("line {line} has the special space {space:?}: type a plain one"),
            None => anyhow!(
                "line {line}: {}. Write settings as size = \"4GiB\", in straight quotes",
                error.message()
            ),
        }
    })?;

    let mut entries = BTreeMap::new();
    for (key, value) in table {
        let (line, key) = (line_at(key.span().start), key.into_inner());
        let spelled = key.trim().to_lowercase().replace('_', "-");
        let Some(&name) = known.iter().find(|&&name| name == spelled) else {
            ensure!(
                !value.is_table(),
                "line {line}: settings go at the top of the file, not under [{key:?}]"
            );
            let short: String = spelled.chars().take(64).collect();
            let nearest = known.iter().min_by_key(|name| strsim::damerau_levenshtein(name, &short));
            bail!("line {line}: unknown key {key:?}; the nearest valid key is {:?}", nearest.unwrap_or(&""));
        };
        let value = match value {
            Value::String(text) => text,
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            Value::Boolean(flag) => flag.to_string(),
            Value::Array(items) if LISTS.contains(&name) => {
                let texts: Option<Vec<_>> = items.iter().map(Value::as_str).collect();
                let what = if name == TIER { "URLs" } else { "texts" };
                texts
                    .with_context(|| format!("line {line}: {name} takes a list of quoted {what}"))?
                    .join("\n")
            }
            Value::Table(_) if name == QUOTA => {
                bail!("line {line}: write quotas as a list, as in quota = [\"a=10GiB\", \"b=2GiB\"]")
            }
            other => bail!("line {line}: {name} takes one value, not this {}", other.type_str()),
        };
        if let Some(first) = entries.insert(name, Entry { line, value }) {
            bail!("lines {} and {} both set {name}", first.line.min(line), first.line.max(line));
        }
    }
    Ok(entries)
}

/// Reads no more than `decode` needs to refuse a file that is too large.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn decode(bytes: &[u8]) -> Result<String> {
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is past the limit of {MAX_BYTES} bytes");
    text(bytes)
}

/// With each line ended by `\n`.
pub(crate) fn text(bytes: &[u8]) -> Result<String> {
    // A byte-order mark takes precedence over UTF-8.
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if is_malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
        bail!("line {line} is not {}: save the file as UTF-8", encoding.name());
    }
    Ok(text)
}
