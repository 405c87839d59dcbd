//! RESP 2, as much of it as this tier speaks. Every reply is bounded in size and depth, whatever the server sends.
//!
//! The `redis` crate is not used because it gathers a value in its read buffer and then copies it into a `Vec`.
//! That is two more copies of every chunk, and memory outside the pool. Here a value goes from the socket to its pages.

use std::io::{self, ErrorKind};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufStream};

use crate::tiers::object::{Filling, Object, Progress};
use crate::tiers::tier::Arrival;

/// Longer reads and writes go around the buffers.
const BUFFER_BYTES: usize = 16 << 10;
const LINE_BYTES: u64 = 4096;
const DEPTH: usize = 6;
/// What each element costs of a reply's budget, beside its bytes.
const ELEMENT_BYTES: u64 = size_of::<Reply>() as u64;

#[derive(Debug, PartialEq)]
pub(crate) enum Reply {
    Nil,
    Number(i64),
    Bytes(Vec<u8>),
    List(Vec<Reply>),
    Error(String),
    /// A value that was meant for an object's pages.
    Value(Arrival),
}

pub(crate) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// After an error, or a call that was dropped, it must not be used again.
pub(crate) struct Connection(BufStream<Box<dyn Transport>>);

impl Connection {
    pub(crate) fn new(transport: impl Transport + 'static) -> Self {
        Self(BufStream::with_capacity(BUFFER_BYTES, BUFFER_BYTES, Box::new(transport)))
    }

    /// Queues a command, with the slices of `value` as its last argument if there are any. `flush` sends it.
    pub(crate) async fn send(&mut self, words: &[&str], value: &[&[u8]]) -> io::Result<()> {
        self.send_words(words, usize::from(!value.is_empty())).await?;
        if value.is_empty() { Ok(()) } else { self.send_argument(value).await }
    }

    /// The same, with each piece as an argument of its own.
    pub(crate) async fn send_pieces(&mut self, words: &[&str], pieces: &[&[u8]]) -> io::Result<()> {
        self.send_words(words, pieces.len()).await?;
        for piece in pieces {
            self.send_argument(&[piece]).await?;
        }
        Ok(())
    }

    /// Begins a command with an argument of this length, and waits for a reply without ever sending that.
    pub(crate) async fn announce(mut self, words: &[&str], length: usize) -> io::Result<Reply> {
        self.send_words(words, 1).await?;
        self.0.write_all(format!("${length}\r\n").as_bytes()).await?;
        self.flush().await?;
        self.receive(2 * LINE_BYTES).await
    }

    async fn send_words(&mut self, words: &[&str], further_arguments: usize) -> io::Result<()> {
        let mut text = format!("*{}\r\n", words.len() + further_arguments);
        text.extend(words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())));
        self.0.write_all(text.as_bytes()).await
    }

    async fn send_argument(&mut self, slices: &[&[u8]]) -> io::Result<()> {
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        self.0.write_all(format!("${length}\r\n").as_bytes()).await?;
        for slice in slices {
            self.0.write_all(slice).await?;
        }
        self.0.write_all(b"\r\n").await
    }

    pub(crate) async fn flush(&mut self) -> io::Result<()> {
        self.0.flush().await
    }

    /// One command and its reply, which may be as long as a large cluster's map.
    pub(crate) async fn ask(&mut self, words: &[&str]) -> io::Result<Reply> {
        self.send(words, &[]).await?;
        self.flush().await?;
        self.receive(16 << 20).await
    }

    /// `budget` is the most memory that the reply may take.
    pub(crate) async fn receive(&mut self, mut budget: u64) -> io::Result<Reply> {
        self.element(&mut budget, DEPTH).await
    }

    /// The reply to a GET.
    pub(crate) async fn receive_into(&mut self, object: &mut Object) -> io::Result<Reply> {
        let length = match self.line().await? {
            (b'-', text) => return Ok(Reply::Error(text)),
            (b'$', text) if text == "-1" => return Ok(Reply::Value(Arrival::Absent)),
            (b'$', text) => text.parse::<u64>().map_err(|_| garbage())?,
            _ => return Err(garbage()),
        };
        let progress = object.progress.clone();
        let Some(mut filling) = object.filling(length) else {
            return self.skip(length, &progress).await.map(|()| Reply::Value(Arrival::Damaged));
        };
        self.fill(&mut filling, length).await.map(|()| Reply::Value(Arrival::Filled(length)))
    }

    /// The reply to an LRANGE of an object's pieces.
    pub(crate) async fn receive_pieces_into(&mut self, object: &mut Object) -> io::Result<Reply> {
        let count = match self.line().await? {
            (b'-', text) => return Ok(Reply::Error(text)),
            (b'*', text) => text.parse::<u64>().map_err(|_| garbage())?,
            _ => return Err(garbage()),
        };
        let (progress, room) = (object.progress.clone(), object.bytes());
        let mut filling = object.filling(room).expect("an object has room for its own length");
        let mut total = 0_u64;
        for _ in 0..count {
            let (b'$', text) = self.line().await? else { return Err(garbage()) };
            let length = text.parse::<u64>().map_err(|_| garbage())?;
            total = total.saturating_add(length);
            if total <= room {
                self.fill(&mut filling, length).await?;
            } else {
                self.skip(length, &progress).await?;
            }
        }
        Ok(Reply::Value(match total {
            0 => Arrival::Absent,
            _ if object.room_for(total).is_some() => Arrival::Filled(total),
            _ => Arrival::Damaged,
        }))
    }

    /// Reads a string of this length, for which there is room.
    async fn fill(&mut self, filling: &mut Filling<'_>, mut length: u64) -> io::Result<()> {
        while length > 0 {
            let room = filling.room().expect("the caller has seen that it fits");
            let most = room.len().min(length as usize);
            let count = self.0.read(&mut room[..most]).await?;
            if count == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            filling.advance(count);
            length -= count as u64;
        }
        self.line_end().await
    }

    async fn skip(&mut self, length: u64, progress: &Progress) -> io::Result<()> {
        let mut rest = (&mut self.0).take(length);
        while let count @ 1.. = rest.fill_buf().await?.len() {
            rest.consume(count);
            progress.add(count);
        }
        self.line_end().await
    }

    async fn element(&mut self, budget: &mut u64, depth: usize) -> io::Result<Reply> {
        let (kind, text) = self.line().await?;
        let mut spend = |bytes| budget.checked_sub(bytes).map(|left| *budget = left).ok_or_else(garbage);
        spend(ELEMENT_BYTES + text.len() as u64)?;
        Ok(match (kind, text.parse::<i64>()) {
            (b'+', _) => Reply::Bytes(text.into_bytes()),
            (b'-', _) => Reply::Error(text),
            (b':', Ok(number)) => Reply::Number(number),
            (b'$' | b'*', Ok(-1)) => Reply::Nil,
            (b'$', Ok(length @ 0..)) => {
                spend(length as u64)?;
                let mut bytes = vec![0; length as usize];
                self.0.read_exact(&mut bytes).await?;
                self.line_end().await?;
                Reply::Bytes(bytes)
            }
            (b'*', Ok(length @ 0..)) if depth > 0 => {
                let mut elements = Vec::new();
                for _ in 0..length {
                    elements.push(Box::pin(self.element(budget, depth - 1)).await?);
                }
                Reply::List(elements)
            }
            _ => return Err(garbage()),
        })
    }

    async fn line(&mut self) -> io::Result<(u8, String)> {
        let mut line = Vec::new();
        if (&mut self.0).take(LINE_BYTES).read_until(b'\n', &mut line).await? == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"));
        }
        let (&kind, text) = line.strip_suffix(b"\r\n").and_then(<[u8]>::split_first).ok_or_else(garbage)?;
        Ok((kind, String::from_utf8_lossy(text).into_owned()))
    }

    async fn line_end(&mut self) -> io::Result<()> {
        if self.0.read_u16().await?.to_be_bytes() == *b"\r\n" { Ok(()) } else { Err(garbage()) }
    }
}

pub(crate) fn garbage() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "its reply is not one that Valkey or Redis would give")
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn parse(bytes: &[u8]) -> io::Result<Reply> {
        Connection::new(io::Cursor::new(bytes.to_vec())).receive(8192).await
    }

    const NESTED: &[u8] = b"*4\r\n:-7\r\n$3\r\na\r\n\r\n*2\r\n$-1\r\n+OK\r\n-ERR no\r\n";

    #[tokio::test]
    async fn a_reply_is_read_whole_or_not_at_all() {
        let inner = Reply::List(vec![Reply::Nil, Reply::Bytes("OK".into())]);
        let whole =
            vec![Reply::Number(-7), Reply::Bytes("a\r\n".into()), inner, Reply::Error("ERR no".into())];
        assert_eq!(parse(NESTED).await.unwrap(), Reply::List(whole));
        for length in 0..NESTED.len() {
            assert!(parse(&NESTED[..length]).await.is_err(), "{length}");
        }
    }

    #[tokio::test]
    async fn a_reply_that_is_malformed_or_out_of_bounds_is_refused() {
        for reply in [
            "HTTP/1.1 400 Bad Request\r\n".to_owned(),
            "\r\n".into(),
            "$-2\r\n".into(),
            "$1\r\nabc\r\n".into(),
            "$9223372036854775807\r\n".into(),
            format!("+{}\r\n", "a".repeat(5000)),
            format!("*1000\r\n{}", ":1\r\n".repeat(1000)),
            "*1\r\n".repeat(7) + ":1\r\n",
        ] {
            assert_eq!(
                parse(reply.as_bytes()).await.unwrap_err().kind(),
                ErrorKind::InvalidData,
                "{reply:.40}"
            );
        }
    }
}
