//! What an `s3://` URL says, over what the `AWS_*` variables say. No error repeats a value.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Name};
use object_store::path::Path;
use object_store::{BackoffConfig, Certificate, ClientConfigKey, ClientOptions, RetryConfig};
use url::Url;

use crate::config::{TierUrl, values};

const KEYS: [(&str, Name); 3] = [
    ("access_key_id", Name::AccessKeyId),
    ("secret_access_key", Name::SecretAccessKey),
    ("session_token", Name::Token),
];

pub(crate) struct Settings {
    pub prefix: Path,
    pub is_read_only: bool,
    builder: AmazonS3Builder,
}

impl Settings {
    pub(crate) fn parse(url: &TierUrl) -> Result<Self> {
        crate::tiers::install_tls_provider();

        let bucket = url.host().context("it needs a bucket, as in s3://BUCKET/PREFIX")?;
        ensure!(
            url.port().is_none(),
            "its host is the bucket: name the server by ?endpoint=http://HOST:PORT"
        );
        ensure!(is_name(bucket), "a bucket's name has only letters, digits, dots, hyphens and underscores");
        ensure!(
            url.user().is_none() && url.password().is_none(),
            "give its keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or as options of those names without AWS_"
        );
        let prefix =
            Path::parse(url.path()).ok().context("its prefix has an empty segment or a control character")?;

        let mut options = url.options();
        let mut given = Vec::new();
        for (option, name) in KEYS {
            given.extend(options.text(option)?.map(|value| (name, value)));
        }
        // Keys that are half from here and half from there belong to nobody.
        let has_own_keys = !given.is_empty();
        let inherited =
            variables().filter(|(name, _)| !(has_own_keys && KEYS.iter().any(|(_, key)| key == name)));
        given.extend(options.text("endpoint")?.map(|value| (Name::S3Endpoint, value)));
        given.extend(options.text("region")?.map(|value| (Name::Region, value)));
        let virtual_hosted = options.take("virtual_hosted", values::switch)?;
        given.extend(virtual_hosted.map(|is_on| (Name::VirtualHostedStyleRequest, is_on.to_string())));
        let bundle = std::env::var("AWS_CA_BUNDLE").ok().filter(|path| !path.is_empty());
        let authorities = match options.take("ca_file", certificates)? {
            Some(authorities) => authorities,
            None => bundle.map_or(Ok(Vec::new()), |path| certificates(&path)).context("bad AWS_CA_BUNDLE")?,
        };
        options.finish()?;

        // The monitor times calls, and backs off.
        let client =
            ClientOptions::new().with_timeout_disabled().with_pool_idle_timeout(Duration::from_secs(15));
        let builder = AmazonS3Builder::new()
            .with_client_options(authorities.into_iter().fold(client, ClientOptions::with_root_certificate))
            .with_retry(retries())
            .with_config(Name::DisableBulkDelete, "true");
        let builder =
            inherited.chain(given).fold(builder, |builder, (name, value)| builder.with_config(name, value));
        Ok(Self {
            prefix,
            is_read_only: url.is_read_only(),
            builder: finish(builder.with_bucket_name(bucket))?,
        })
    }

    /// A client for transfers, and one for probes. The second connects anew each time.
    pub(crate) fn clients(&self) -> Result<(AmazonS3, AmazonS3)> {
        let build = |builder: AmazonS3Builder| {
            builder
                .build()
                .map_err(|error| anyhow!("check the AWS_* variables: {}", super::fault::of(&error)))
        };
        let transfers = build(self.builder.clone())?;
        let probes = self.builder.clone().with_credentials(transfers.credentials().clone());
        Ok((transfers, build(probes.with_config(Name::Client(ClientConfigKey::PoolMaxIdlePerHost), "0"))?))
    }
}

/// Checks what goes into a request's URL and headers, and sets what follows from the endpoint.
fn finish(builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    let get = |name| builder.get_config_value(&name);
    for (option, name) in KEYS {
        let is_plain = get(name).is_none_or(|text| text.bytes().all(|byte| byte.is_ascii_graphic()));
        ensure!(is_plain, "its {option} has a space, a line end or a letter outside ASCII");
    }
    let has_keys = get(Name::AccessKeyId).is_some();
    ensure!(
        has_keys == get(Name::SecretAccessKey).is_some(),
        "it needs both access_key_id and secret_access_key, or neither"
    );
    ensure!(
        get(Name::Region).is_none_or(|region| is_name(&region)),
        "its region is not a name like us-east-1"
    );
    let endpoint = get(Name::S3Endpoint).or_else(|| get(Name::Endpoint));
    let endpoint =
        endpoint.map(|text| endpoint_url(&text).context("its endpoint must be like https://HOST:PORT"));
    let endpoint = endpoint.transpose()?;
    let is_plain_http = endpoint.as_ref().is_some_and(|url| url.scheme() == "http");
    let builder = match endpoint {
        Some(url) => builder.with_config(Name::S3Endpoint, url.as_str().trim_end_matches('/')),
        None => builder,
    };
    Ok(if is_plain_http {
        // Without TLS anywhere, an image that has no certificates will do.
        builder
            .with_allow_http(true)
            .with_config(Name::Client(ClientConfigKey::NoSystemCertificates), has_keys.to_string())
    } else {
        // TLS and our own checksum cover the bytes, so the signature need not hash them again.
        builder.with_unsigned_payload(true)
    })
}

fn endpoint_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    let is_bare = url.username().is_empty() && url.password().or(url.query()).or(url.fragment()).is_none();
    let has_host = url.domain().is_none_or(is_name);
    (is_bare && has_host && matches!(url.scheme(), "http" | "https")).then_some(url)
}

/// Kubernetes leaves a variable empty when its source is, and a secret often ends with a line end.
fn variables() -> impl Iterator<Item = (Name, String)> {
    std::env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(|name| name.starts_with("AWS_"))?.to_lowercase().parse().ok()?;
        Some((name, value.to_str().map(str::trim).filter(|value| !value.is_empty())?.to_owned()))
    })
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

fn certificates(path: &str) -> Result<Vec<Certificate>> {
    let found = Certificate::from_pem_bundle(&std::fs::read(path)?);
    found.ok().filter(|found| !found.is_empty()).context("it holds no PEM certificate")
}

fn retries() -> RetryConfig {
    let (init_backoff, max_backoff) = (Duration::from_millis(20), Duration::from_millis(100));
    let backoff = BackoffConfig { init_backoff, max_backoff, base: 2.0 };
    RetryConfig { backoff, max_retries: 2, retry_timeout: Duration::from_secs(2) }
}
