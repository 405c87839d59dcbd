use anyhow::{Result, bail};

use super::settings::Settings;

pub fn run(_settings: &Settings) -> Result<()> {
    bail!("this command is not built yet")
}
