//! One command on one key, and what has come of it so far. Each can be repeated without harm.

use std::io;
use std::time::Duration;

use kvsidecar_protocol::Key;

use super::resp::{Connection, Reply, garbage};
use crate::core::Fault;
use crate::tiers::notes::NOTE_BYTES;
use crate::tiers::object::{HEADER_BYTES, Object, object_name};

pub(crate) enum Command<'a> {
    Contains,
    Header,
    Get(&'a mut Object),
    GetNote,
    /// With how long it is to live, as is `Touch`.
    Set(Vec<&'a [u8]>, Option<Duration>),
    Remove,
    Touch(Option<Duration>),
    TouchAll(&'a [String]),
}

pub(crate) struct Call<'a> {
    pub name: String,
    command: Command<'a>,
    /// It is for a node that is still importing its slot.
    pub is_asking: bool,
    /// `Nil` until the server has answered.
    pub outcome: Result<Reply, Fault>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(key: Key, command: Command<'a>) -> Self {
        Self::named(object_name(&key), command)
    }

    pub(crate) fn named(name: String, command: Command<'a>) -> Self {
        Self { name, command, is_asking: false, outcome: Ok(Reply::Nil) }
    }

    pub(crate) async fn send(&mut self, connection: &mut Connection) -> io::Result<()> {
        if self.is_asking {
            connection.send(&["ASKING"], &[]).await?;
        }
        let name = self.name.as_str();
        match &self.command {
            Command::Header => {
                connection.send(&["GETRANGE", name, "0", &(HEADER_BYTES - 1).to_string()], &[]).await
            }
            Command::Get(_) => connection.send(&["GET", name], &[]).await,
            Command::GetNote => connection.send(&["GETRANGE", name, "0", &NOTE_BYTES.to_string()], &[]).await,
            Command::Set(value, None) => connection.send(&["SET", name], value).await,
            Command::Set(value, Some(ttl)) => {
                connection.send(&["PSETEX", name, &milliseconds(*ttl)], value).await
            }
            Command::Remove => connection.send(&["UNLINK", name], &[]).await,
            Command::Contains | Command::Touch(None) => connection.send(&["TOUCH", name], &[]).await,
            Command::Touch(Some(ttl)) => connection.send(&["PEXPIRE", name, &milliseconds(*ttl)], &[]).await,
            Command::TouchAll(names) => {
                let words: Vec<&str> =
                    ["TOUCH"].into_iter().chain(names.iter().map(String::as_str)).collect();
                connection.send(&words, &[]).await
            }
        }
    }

    pub(crate) async fn receive(&mut self, connection: &mut Connection) -> io::Result<()> {
        const BUDGET: u64 = 2 * HEADER_BYTES as u64;
        if self.is_asking {
            connection.receive(BUDGET).await?;
        }
        let reply = match &mut self.command {
            Command::Get(object) => connection.receive_into(object).await?,
            Command::GetNote => connection.receive(BUDGET + NOTE_BYTES as u64).await?,
            _ => connection.receive(BUDGET).await?,
        };
        let fits = match (&self.command, &reply) {
            (_, Reply::Error(_) | Reply::Value(_)) => true,
            (Command::Header | Command::GetNote, Reply::Bytes(_) | Reply::Nil) => true,
            (Command::Set(..), Reply::Bytes(status)) => status == b"OK",
            (
                Command::Contains | Command::Remove | Command::Touch(_) | Command::TouchAll(_),
                Reply::Number(_),
            ) => true,
            _ => false,
        };
        self.outcome = Ok(reply);
        if fits { Ok(()) } else { Err(garbage()) }
    }

    /// Whether the tiering sends it again if it falls silent.
    pub(crate) fn is_watched(&self) -> bool {
        matches!(self.command, Command::Contains | Command::Header | Command::Get(_))
    }

    /// The server's error, as its code and the rest.
    pub(crate) fn error(&self) -> Option<(&str, &str)> {
        let Ok(Reply::Error(text)) = &self.outcome else { return None };
        Some(text.split_once(' ').unwrap_or((text, "")))
    }
}

/// The server refuses zero.
fn milliseconds(ttl: Duration) -> String {
    ttl.as_millis().max(1).to_string()
}
