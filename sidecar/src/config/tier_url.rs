//! A tier's URL. Its credentials and options may be secret, so only `name` is ever shown.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use kvsidecar_protocol::limits;
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use super::values;

/// Less could not hold one write of small chunks.
const LEAST_STAGING_BYTES: u64 = 1 << 20;

/// What every kind of tier takes.
pub(crate) struct CommonOptions {
    pub is_read_only: bool,
    /// `None` leaves it to the tier's speed.
    pub compresses: Option<bool>,
    pub staging_bytes: Option<u64>,
    /// In bytes a second.
    pub write_rate: Option<u64>,
}

impl CommonOptions {
    fn take(options: &mut TierOptions) -> Result<Self> {
        let is_read_only = options.take("mode", |text| match text.to_lowercase().as_str() {
            "read" => Ok(true),
            "write" => Ok(false),
            _ => bail!("write ?mode=read, or leave it out"),
        })?;
        let compresses = options.take("compress", |text| match text.to_lowercase().as_str() {
            "auto" => Ok(None),
            _ => values::switch(text).ok().map(Some).context("it is on, off or auto"),
        })?;
        let staging_bytes = options.take("staging", |text| {
            let bytes = values::size(text)?;
            ensure!((LEAST_STAGING_BYTES..=1 << 40).contains(&bytes), "it is a size from 1MiB to 1TiB");
            Ok(bytes)
        })?;
        let write_rate = options.take("write_rate", values::rate)?;
        Ok(Self {
            is_read_only: is_read_only.unwrap_or(false),
            compresses: compresses.flatten(),
            staging_bytes,
            write_rate,
        })
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct TierUrl(Url);

impl TierUrl {
    /// A new URL starts after each space, line end or comma that a scheme follows.
    pub(crate) fn parse_list(text: &str) -> Result<Vec<Self>> {
        let is_gap = |letter: char| letter.is_whitespace() || letter == ',';
        let starts_url = |rest: &str| {
            let scheme = rest.len()
                - rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "+-".contains(c)).len();
            scheme > 0 && rest[scheme..].starts_with("://")
        };
        let gaps = text
            .match_indices(is_gap)
            .filter(|(at, gap)| gap == &"\n" || starts_url(&text[at + gap.len()..]));
        let (mut urls, mut start) = (Vec::<Self>::new(), 0);
        for end in gaps.map(|(at, _)| at).chain([text.len()]) {
            let piece = text[std::mem::replace(&mut start, end)..end].trim_matches(is_gap);
            if piece.is_empty() {
                continue;
            }
            ensure!(urls.len() < limits::TIERS, "there are more than {} tiers", limits::TIERS);
            let url = Self::parse(piece).with_context(|| format!("tier {}", urls.len() + 1))?;
            ensure!(urls.iter().all(|other| other.name() != url.name()), "{url} is given twice");
            urls.push(url);
        }
        Ok(urls)
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        const ESCAPE: &str = "in a password, write @ / ? and # as %40 %2F %3F and %23";
        ensure!(
            text.contains("://"),
            "it is not a URL, such as file:///DIR?size=100GiB or valkey://HOST:PORT"
        );
        ensure!(
            !text.split("://").next().is_some_and(|scheme| scheme.to_lowercase().contains("sentinel")),
            "Sentinel is not supported: write valkey://HOST:PORT, with a name that follows the primary"
        );
        let url = Url::parse(text).map_err(|error| anyhow::anyhow!("it is not a URL: {error} ({ESCAPE})"))?;
        // What was meant as a password would otherwise be shown as a port and a path.
        let has_stray_at = url.scheme() != "file"
            && (url.path().contains('@') || url.query_pairs().any(|(name, _)| name.contains('@')));
        ensure!(!has_stray_at && url.fragment().is_none(), "it has a stray @ or # ({ESCAPE})");
        let url = Self(url);
        CommonOptions::take(&mut url.all_options())?;
        Ok(url)
    }

    pub(crate) fn common_options(&self) -> CommonOptions {
        CommonOptions::take(&mut self.all_options()).expect("`parse` has checked them")
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.common_options().is_read_only
    }

    /// What logs, statistics and metrics call the tier.
    pub(crate) fn name(&self) -> String {
        format!("{}://{}", self.0.scheme(), &self.0[Position::BeforeHost..Position::AfterPath])
    }

    pub(crate) fn scheme(&self) -> &str {
        self.0.scheme()
    }

    /// An IPv6 address keeps its brackets.
    pub(crate) fn host(&self) -> Option<&str> {
        self.0.host_str().filter(|host| !host.is_empty())
    }

    pub(crate) fn port(&self) -> Option<u16> {
        self.0.port()
    }

    pub(crate) fn path(&self) -> String {
        decode(self.0.path())
    }

    pub(crate) fn user(&self) -> Option<String> {
        Some(decode(self.0.username())).filter(|user| !user.is_empty())
    }

    pub(crate) fn password(&self) -> Option<String> {
        self.0.password().map(decode)
    }

    /// Without those that every tier has.
    pub(crate) fn options(&self) -> TierOptions {
        let mut options = self.all_options();
        CommonOptions::take(&mut options).expect("`parse` has checked them");
        options
    }

    fn all_options(&self) -> TierOptions {
        let mut options = TierOptions::default();
        for pair in self.0.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, "on"));
            let name = decode(name).trim().to_lowercase().replace('-', "_");
            options.given.entry(name).or_default().push(decode(value).trim().to_owned());
        }
        options
    }
}

/// Unlike in a form, `+` stays as it is: secret keys have it.
fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl fmt::Display for TierUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl fmt::Debug for TierUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.name())
    }
}

/// The query of a URL. Letter case is ignored in names, and `-` is `_`. No error repeats a value.
#[derive(Default)]
pub(crate) struct TierOptions {
    given: BTreeMap<String, Vec<String>>,
    known: Vec<&'static str>,
}

impl TierOptions {
    pub(crate) fn take_all(&mut self, name: &'static str) -> Vec<String> {
        self.known.push(name);
        self.given.remove(name).unwrap_or_default()
    }

    pub(crate) fn take<T>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        match &self.take_all(name)[..] {
            [] => Ok(None),
            [value] => parse(value).map(Some).with_context(|| format!("bad option {name}")),
            _ => bail!("the option {name} is given twice"),
        }
    }

    pub(crate) fn text(&mut self, name: &'static str) -> Result<Option<String>> {
        self.take(name, |value| Ok(value.to_owned()))
    }

    /// Refuses whatever was not taken.
    pub(crate) fn finish(self) -> Result<()> {
        let Some(name) = self.given.keys().next() else { return Ok(()) };
        let name: String = name.chars().take(64).collect();
        match self.known.iter().min_by_key(|known| strsim::damerau_levenshtein(known, &name)) {
            Some(nearest) => bail!("unknown option {name:?}; the nearest valid one is {nearest:?}"),
            None => bail!("unknown option {name:?}; this tier takes none"),
        }
    }
}
