//! A flag and an environment variable for each setting.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::config::{Config, Given, LISTS, SETTINGS};

#[derive(Clone)]
pub(crate) struct Settings(ArgMatches);

impl Settings {
    pub(crate) fn resolve(&self) -> Result<Config> {
        self.given()?.resolve()
    }

    pub(crate) fn file(&self) -> Option<PathBuf> {
        self.0
            .get_one::<String>("config")
            .cloned()
            .or_else(|| variable("KVSIDECAR_CONFIG"))
            .map(PathBuf::from)
    }

    /// It reads the file anew.
    pub(crate) fn given(&self) -> Result<Given> {
        let mut given = self.file().map(|path| Given::from_file(&path)).transpose()?.unwrap_or_default();
        for setting in SETTINGS {
            if let Some(values) = self.0.get_many::<String>(setting.name) {
                let value = values.map(String::as_str).collect::<Vec<_>>().join("\n");
                given.set(setting.name, value, format!("--{}", setting.name));
            } else if let Some(value) = variable(&setting.variable()) {
                given.set(setting.name, value, setting.variable());
            }
        }
        Ok(given)
    }
}

/// An empty variable is not set: compose files and charts leave many so.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().into_owned())
        .filter(|value| !value.trim().is_empty())
}

impl clap::Args for Settings {
    fn augment_args(command: Command) -> Command {
        let file = "A TOML file with any of the settings below [env: KVSIDECAR_CONFIG]";
        let flags = SETTINGS.iter().map(|setting| {
            let default = if setting.default.is_empty() { "none" } else { setting.default };
            let help = format!("{} [default: {default}] [env: {}]", setting.help, setting.variable());
            let flag = Arg::new(setting.name).long(setting.name).value_name(setting.value_name).help(help);
            match (setting.name, setting.value_name) {
                (name, _) if LISTS.contains(&name) => flag.action(ArgAction::Append),
                (_, "on|off" | "on|off|NAME") => flag.num_args(0..=1).default_missing_value("on"),
                _ => flag,
            }
        });
        command
            .args_override_self(true)
            .arg(Arg::new("config").long("config").value_name("FILE").help(file))
            .args(flags)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}
