//! What a `maru://` URL says.

use anyhow::{Context, Result, ensure};

use crate::config::{TierUrl, values};

const PORT: u16 = 5555;
const SMALLEST_SHARE: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Settings {
    pub host: String,
    pub port: u16,
    pub size: u64,
    pub resource_manager: Option<String>,
}

impl Settings {
    pub(crate) fn of(url: &TierUrl) -> Result<Self> {
        let host = url.host().filter(|_| matches!(url.path().as_str(), "" | "/"));
        let host = host.context("write it as maru://HOST:PORT?size=16GiB")?.to_owned();
        ensure!(url.user().is_none() && url.password().is_none(), "Maru takes no user or password");
        let mut options = url.options();
        let size = options.take("size", values::size)?;
        let resource_manager = options.take("resource_manager", |text| {
            let has_port = text
                .rsplit_once(':')
                .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
            has_port.then(|| text.to_owned()).context("it is HOST:PORT")
        })?;
        options.finish()?;
        let size = size.filter(|&size| size >= SMALLEST_SHARE);
        let size =
            size.context("it needs the size of this sidecar's share, at least 1MiB, as in ?size=16GiB")?;
        Ok(Self { host, port: url.port().unwrap_or(PORT), size, resource_manager })
    }
}
