//! Reads `--tier-key-file`. No error repeats anything that may be a key.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::file;

const DIGITS: usize = 64;
/// Each one costs a request at every reading of the erasures.
const MOST_KEYS: usize = 16;
const ADVICE: &str = "each line is a key of 64 hex digits, as `openssl rand -hex 32` prints one";

pub(crate) fn read(path: &Path) -> Result<Vec<[u8; 32]>> {
    let text = path.to_string_lossy();
    let may_be_a_key =
        text.split(|letter: char| !letter.is_ascii_hexdigit()).any(|run| run.len() >= DIGITS / 2);
    let name = if may_be_a_key { "(it takes a file's path, not a key)".into() } else { format!("{path:?}") };
    let bytes = file::read(path).with_context(|| format!("cannot read the tier-key-file {name}"))?;
    parse(&bytes).with_context(|| format!("bad tier-key-file {name}"))
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Vec<[u8; 32]>> {
    let text = file::decode(bytes).with_context(|| format!("it is not text, but {ADVICE}"))?;
    let mut keys = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        // Files that were joined have a byte-order mark each.
        let is_blank = |letter: char| letter.is_whitespace() || letter == '\u{feff}';
        let digits = line.split('#').next().unwrap_or_default().trim_matches(is_blank);
        if digits.is_empty() {
            continue;
        }
        let key = parse_key(digits).with_context(|| format!("line {number}"))?;
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    ensure!(!keys.is_empty(), "it has no key: {ADVICE}");
    ensure!(keys.len() <= MOST_KEYS, "it has more than {MOST_KEYS} keys: remove those that are retired");
    Ok(keys)
}

fn parse_key(text: &str) -> Result<[u8; 32]> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    ensure!(digits.bytes().all(|byte| byte.is_ascii_hexdigit()), "it has more than hex digits, but {ADVICE}");
    ensure!(digits.len() == DIGITS, "it has {} digits, but {ADVICE}", digits.len());
    let mut key = [0; 32];
    hex::decode_to_slice(digits, &mut key).expect("they are 64 hex digits");
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_its_keys_in_order_however_it_was_saved_or_typed() {
        let (new, old) = ("ab".repeat(32), "01".repeat(32));
        let clean = format!("{new}\n{old}\n");
        let variants: [Vec<u8>; 6] = [
            clean.trim().into(),
            clean.replace('\n', "\r\n").into(),
            format!("\u{feff}{new}\n\u{feff}{old}").into(),
            format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("# Keys\n\n  0x{}\t# since May\n{old}\u{a0}\n\n", new.to_uppercase()).into(),
            format!("{clean}{new}").into(),
        ];
        for variant in variants {
            assert_eq!(parse(&variant).unwrap(), [[0xab; 32], [1; 32]]);
        }
    }

    #[test]
    fn a_mistake_is_named_by_its_line_and_never_repeated() {
        let key = "ab".repeat(32);
        let cases: [(Vec<u8>, &str); 5] = [
            ("# Soon\n".into(), "it has no key"),
            (format!("{key}\n{}", &key[1..]).into(), "line 2: it has 63 digits"),
            (format!("{key}{key}").into(), "line 1: it has 128 digits"),
            (format!("\nKEY={key}").into(), "line 2: it has more than hex digits"),
            (vec![0xab; 32], "it is not text"),
        ];
        for (bytes, expected) in cases {
            let error = format!("{:#}", parse(&bytes).unwrap_err());
            assert!(error.contains(expected) && !error.contains("abab"), "{error}");
        }
        let error = format!("{:#}", read(Path::new(&key)).unwrap_err());
        assert!(error.contains("not a key") && !error.contains("abab"), "{error}");
    }
}
