use anyhow::{Result, bail};

use super::Plan;
use crate::config::TierUrl;

pub fn plan(_url: &TierUrl) -> Result<Box<dyn Plan>> {
    bail!("this tier is not built yet")
}
