//! What a process tells the one that it turns into. It goes through standard input, since settings hold secrets.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use serde::{Deserialize, Serialize};

use crate::config::Given;

/// It has the id of the process that is to read its standard input, which no child of that has.
const VARIABLE: &str = "KVSIDECAR_RELOADING";

#[derive(Serialize, Deserialize)]
pub(crate) struct Handover {
    pub given: Given,
    /// The settings that served before, to go back to if these do not start.
    pub earlier: Option<Given>,
    /// The settings that did not start, and why.
    pub refused: Option<(Given, String)>,
}

impl Handover {
    /// `None` unless this process has executed itself.
    pub(crate) fn receive() -> Result<Option<Self>> {
        if std::env::var(VARIABLE) != Ok(std::process::id().to_string()) {
            return Ok(None);
        }
        let (name, handover): (CString, Self) =
            rmp_serde::from_read(io::stdin()).context("cannot read the settings to reload")?;
        prctl::set_name(&name)?;
        Ok(Some(handover))
    }

    /// Executes this very binary, even if another has taken its path. It returns only if that fails.
    pub(crate) fn execute(&self) -> Result<()> {
        let mut input = File::from(memfd_create("kvsidecar-settings", MFdFlags::MFD_CLOEXEC)?);
        rmp_serde::encode::write(&mut input, &(prctl::get_name()?, self))?;
        input.rewind()?;
        let mut arguments = std::env::args_os();
        let error = Command::new("/proc/self/exe")
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .env(VARIABLE, std::process::id().to_string())
            .stdin(input)
            .exec();
        Err(error).context("cannot execute the sidecar again")
    }
}
