//! The proxy's own standard input and output, on plain threads: they add the least delay.

use std::io::{self, BufRead, Read, Write};

use serde_json::Value;

use super::filter::{Filter, Route};
use super::message::{self, INVALID_REQUEST};

/// Reads the client's messages to their end, and hands on those that the filter passes.
pub(super) fn pump(
    filter: &Filter,
    mut to_server: impl FnMut(Vec<u8>) -> io::Result<()>,
) -> io::Result<()> {
    let mut input = io::stdin().lock();
    loop {
        let mut line = Vec::new();
        if input.by_ref().take(MAX_MESSAGE as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        line.pop_if(|last| *last == b'\n');
        let route = if line.len() > MAX_MESSAGE {
            input.skip_until(b'\n')?;
            let why = format!("the message is larger than the limit of {MAX_MESSAGE} bytes");
            Route::Client(message::error(&Value::Null, INVALID_REQUEST, &why))
        } else if line.trim_ascii().is_empty() {
            Route::Nowhere
        } else {
            line.drain(..if line.starts_with(BOM) { BOM.len() } else { 0 });
            filter.client_sent(line)
        };
        match route {
            Route::Server(line) => to_server(line)?,
            Route::Client(reply) => write_line(reply.to_string().as_bytes())?,
            Route::Nowhere => {}
        }
    }
}

/// Passes one of the server's messages to the client.
pub(super) fn deliver(filter: &Filter, line: &[u8]) -> io::Result<()> {
    write_line(&filter.server_sent(line))
}

const MAX_MESSAGE: usize = 64 << 20;
const BOM: &[u8] = "\u{feff}".as_bytes();

fn write_line(line: &[u8]) -> io::Result<()> {
    io::stdout().write_all(&[line, b"\n"].concat())
}
