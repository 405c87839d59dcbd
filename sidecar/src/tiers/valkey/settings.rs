//! What a `valkey://` URL says. No error repeats an option's value, which may be a secret in the wrong place.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use crate::config::{TierOptions, TierUrl, values};

const DEFAULT_PORT: u16 = 6379;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    /// An IPv6 address has no brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub(crate) fn new(host: &str, port: u16) -> Self {
        Self { host: host.trim_matches(['[', ']']).to_owned(), port }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        Some(Self::new(host, port.parse().ok()?))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Clone)]
pub(crate) enum Secret {
    Text(String),
    /// Read for each connection, so that it can be rotated. It comes with the name of its option.
    File(PathBuf, &'static str),
}

impl Secret {
    fn take(
        in_url: Option<String>,
        options: &mut TierOptions,
        [file, variable]: [&'static str; 2],
    ) -> Result<Option<Self>> {
        let from_file = options.text(file)?.map(|path| Self::File(path.into(), file));
        let from_variable = options.take(variable, |name| {
            std::env::var(name).map(Self::Text).map_err(|_| anyhow!("the variable that it names is not set"))
        })?;
        let mut given = [in_url.map(Self::Text), from_file, from_variable].into_iter().flatten();
        let secret = given.next();
        ensure!(given.next().is_none(), "give it in only one way: before the @, by {file} or by {variable}");
        secret.as_ref().map(Self::read).transpose()?;
        Ok(secret)
    }

    pub(crate) fn read(&self) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path, option) => std::fs::read_to_string(path)
                .map(|text| text.trim_end_matches(['\r', '\n']).to_owned())
                .map_err(|error| anyhow!("cannot read the {option}: {error}")),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Tls {
    pub connector: TlsConnector,
    /// What certificates must name, in place of each node's own address.
    pub server_name: Option<ServerName<'static>>,
}

#[derive(Clone)]
pub(crate) struct Settings {
    /// The URL's own comes first.
    pub seeds: Vec<Address>,
    pub user: Option<Secret>,
    pub password: Option<Secret>,
    pub database: u32,
    pub tls: Option<Tls>,
    pub ttl: Option<Duration>,
    pub is_read_only: bool,
}

impl Settings {
    pub(crate) fn parse(url: &TierUrl) -> Result<Self> {
        let host = url.host().context("it needs a host, as in valkey://HOST:6379")?;
        let mut seeds = vec![Address::new(host, url.port().unwrap_or(DEFAULT_PORT))];
        let database = match url.path().trim_matches('/') {
            "" => 0,
            number => number.parse().ok().context("its path must be a database's number, as in /0")?,
        };
        let mut options = url.options();
        for seed in options.take_all("seed").iter().flat_map(|list| list.split(',')) {
            let seed = Address::parse(seed.trim()).filter(|seed| ServerName::try_from(&*seed.host).is_ok());
            seeds.push(seed.context("bad option seed: write HOST:PORT")?);
        }
        let user = Secret::take(url.user(), &mut options, ["user_file", "user_env"]).context("the user")?;
        let password = Secret::take(url.password(), &mut options, ["password_file", "password_env"])
            .context("the password")?;
        let tls = take_tls(&mut options, matches!(url.scheme(), "valkeys" | "rediss"))?;
        let ttl = options.take("ttl", |text| {
            let ttl = values::duration(text).ok().filter(|ttl| ttl.as_secs() >= 1);
            ttl.context("write a time from 1s to a year, such as 90min or 24h")
        })?;
        options.finish()?;
        Ok(Self { seeds, user, password, database, tls, ttl, is_read_only: url.is_read_only() })
    }
}

fn take_tls(options: &mut TierOptions, is_wanted: bool) -> Result<Option<Tls>> {
    let authorities = options.take("ca_file", certificates)?;
    let chain = options.take("cert_file", certificates)?;
    let key = options.take("key_file", |path| {
        PrivateKeyDer::from_pem_slice(&std::fs::read(path)?).ok().context("it holds no unencrypted PEM key")
    })?;
    let server_name = options.take("server_name", |name| Ok(ServerName::try_from(name.to_owned())?))?;
    if !is_wanted {
        let is_unused = authorities.is_none() && chain.is_none() && key.is_none() && server_name.is_none();
        ensure!(is_unused, "it has options for TLS, which needs the scheme valkeys:// or rediss://");
        return Ok(None);
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        authorities.unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
    );
    ensure!(!roots.is_empty(), "there is no certificate authority to trust: give ?ca_file=PATH");
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far quicker to build")]
    let provider = crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let config = match (chain, key) {
        (Some(chain), Some(key)) => {
            config.with_client_auth_cert(chain, key).context("cannot use key_file with cert_file")?
        }
        (None, None) => config.with_no_client_auth(),
        _ => bail!("a client certificate needs both cert_file and key_file"),
    };
    Ok(Some(Tls { connector: Arc::new(config).into(), server_name }))
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(&std::fs::read(path)?).collect::<Result<Vec<_>, _>>();
    found.ok().filter(|found| !found.is_empty()).context("it holds no PEM certificate")
}
