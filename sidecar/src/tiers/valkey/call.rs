//! One command on one key, and what has come of it so far. Each can be repeated without harm.
//!
//! A value is a string, unless it is longer than the server lets one be. It is then a list of pieces under the
//! same name, so that it is evicted, expired and removed as one.

use std::io;
use std::time::Duration;

use kvsidecar_protocol::Key;

use super::resp::{Connection, Reply, garbage};
use crate::core::Fault;
use crate::tiers::format::HEADER_BYTES;
use crate::tiers::notes::NOTE_BYTES;
use crate::tiers::object::{Object, object_name};

/// No server can be set to take less than twice this.
pub(crate) const PIECE_BYTES: usize = 512 << 10;
const BUDGET: u64 = 2 * HEADER_BYTES as u64;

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
    /// Its value is a list of pieces.
    pub is_split: bool,
    /// `Nil` until the server has answered.
    pub outcome: Result<Reply, Fault>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(key: Key, command: Command<'a>) -> Self {
        Self::named(object_name(&key), command)
    }

    pub(crate) fn named(name: String, command: Command<'a>) -> Self {
        Self { name, command, is_asking: false, is_split: false, outcome: Ok(Reply::Nil) }
    }

    pub(crate) async fn send(&mut self, connection: &mut Connection) -> io::Result<()> {
        if self.is_asking {
            connection.send(&["ASKING"], &[]).await?;
        }
        let name = self.name.as_str();
        match &self.command {
            Command::Header if self.is_split => connection.send(&["LINDEX", name, "0"], &[]).await,
            Command::Get(_) | Command::GetNote if self.is_split => {
                connection.send(&["LRANGE", name, "0", "-1"], &[]).await
            }
            Command::Set(value, ttl) if self.is_split => send_split(connection, name, value, *ttl).await,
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
        if self.is_asking {
            connection.receive(BUDGET).await?;
        }
        let reply = match &mut self.command {
            Command::Header if self.is_split => connection.receive(BUDGET + PIECE_BYTES as u64).await?,
            Command::Get(object) if self.is_split => connection.receive_pieces_into(object).await?,
            Command::GetNote if self.is_split => {
                joined(connection.receive(BUDGET + NOTE_BYTES as u64).await?)
            }
            Command::Set(_, ttl) if self.is_split => receive_split(connection, ttl.is_some()).await?,
            Command::Get(object) => connection.receive_into(object).await?,
            Command::GetNote => connection.receive(BUDGET + NOTE_BYTES as u64).await?,
            _ => connection.receive(BUDGET).await?,
        };
        let fits = match (&self.command, &reply) {
            // The server hangs up after this.
            (_, Reply::Error(text)) if text.contains("Protocol error") => false,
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

    /// The length of the value that it stores.
    pub(crate) fn value_bytes(&self) -> usize {
        let Command::Set(value, _) = &self.command else { return 0 };
        value.iter().map(|slice| slice.len()).sum()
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

async fn send_split(
    connection: &mut Connection,
    name: &str,
    value: &[&[u8]],
    ttl: Option<Duration>,
) -> io::Result<()> {
    let pieces: Vec<&[u8]> = value.iter().flat_map(|slice| slice.chunks(PIECE_BYTES)).collect();
    connection.send(&["MULTI"], &[]).await?;
    connection.send(&["UNLINK", name], &[]).await?;
    connection.send_pieces(&["RPUSH", name], &pieces).await?;
    if let Some(ttl) = ttl {
        connection.send(&["PEXPIRE", name, &milliseconds(ttl)], &[]).await?;
    }
    connection.send(&["EXEC"], &[]).await
}

/// The first error among the replies to `send_split`, or else what a SET would answer.
async fn receive_split(connection: &mut Connection, has_ttl: bool) -> io::Result<Reply> {
    let mut first_error = None;
    for _ in 0..4 + usize::from(has_ttl) {
        if let error @ Reply::Error(_) = connection.receive(BUDGET).await? {
            first_error.get_or_insert(error);
        }
    }
    Ok(first_error.unwrap_or(Reply::Bytes(b"OK".into())))
}

fn joined(reply: Reply) -> Reply {
    let Reply::List(pieces) = reply else { return reply };
    let mut bytes = Vec::new();
    for piece in pieces {
        if let Reply::Bytes(piece) = piece {
            bytes.extend(piece);
        }
    }
    Reply::Bytes(bytes)
}

/// The server refuses zero.
fn milliseconds(ttl: Duration) -> String {
    ttl.as_millis().max(1).to_string()
}
