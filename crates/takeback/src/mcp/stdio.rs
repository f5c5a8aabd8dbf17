//! MCP over standard input and output. No message, however malformed, ends the server.

use std::io;
use std::sync::Arc;

use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::{RoleServer, ServiceExt};
use serde::Serialize;
use serde_json::{Value, json};
use takeback_wire::stdio::{self, Reader, Writer};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::server::{MAX_MESSAGE_BYTES, Server};
use crate::app::{App, Surroundings};
use crate::dispatcher::Dispatcher;
use crate::options::Options;
use crate::signals::StopSignals;

/// `front` is this server's id, if it is behind one.
pub(crate) async fn serve_stdio(options: Options, front: Option<String>) -> anyhow::Result<()> {
    let surroundings =
        Surroundings { is_personal: true, front: front.clone(), ..Surroundings::default() };
    let app = App::new(options, surroundings)?;
    let front = app.storage.as_ref().map(|storage| storage.servers()).zip(front);
    let grant = takeback_policy::Call::LOCAL_GRANT.to_owned();
    let dispatcher =
        Arc::new(Dispatcher { grant, sessions: app.new_registry(), app, observer: None });
    dispatcher.sessions.warm_up();

    let mut signals = StopSignals::new()?;
    let (reader, writer) = stdio::streams();
    let lines = Lines {
        input: Arc::new(Mutex::new(Input { reader: BufReader::new(reader), line: Vec::new() })),
        output: Arc::new(Mutex::new(writer)),
        ended: CancellationToken::new(),
    };
    let serving = async {
        loop {
            match Server::new(dispatcher.clone()).serve(lines.clone()).await {
                Ok(running) => break drop(running.waiting().await),
                // rmcp gives up on a client that opens with the wrong message. We listen again.
                Err(error) => tracing::debug!("{error}"),
            }
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        () = serving => {}
        () = lines.ended.cancelled() => {}
        () = signals.next() => {}
        () = crate::front::has_let_go(front) => {}
    }
    dispatcher.app.save_and_close(std::slice::from_ref(&dispatcher.sessions)).await;
    dispatcher.app.backend.finish().await;
    Ok(())
}

#[derive(Clone)]
struct Lines {
    input: Arc<Mutex<Input>>,
    output: Arc<Mutex<Writer>>,
    /// Cancelled when the client has gone.
    ended: CancellationToken,
}

struct Input {
    reader: BufReader<Reader>,
    line: Vec<u8>,
}

impl Transport<RoleServer> for Lines {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.clone().write(message)
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        let mut input = self.input.lock().await;
        while let Some(line) = input.next_line().await {
            match parse(&line) {
                Ok(message) => return Some(message),
                // On a task of its own, since rmcp may drop this future at any point.
                Err(Some(complaint)) => drop(tokio::spawn(self.clone().write(complaint))),
                Err(None) => {}
            }
        }
        // A script may close its end with its last request, and still want quick answers.
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        self.ended.cancel();
        None
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Lines {
    async fn write(self, message: impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(&message)?;
        line.push(b'\n');
        let mut output = self.output.lock().await;
        let written = async { output.write_all(&line).await.and(output.flush().await) };
        written.await.inspect_err(|_| self.ended.cancel())
    }
}

impl Input {
    /// Of a line that is too long, returns only up to one byte past the limit. Safe to cancel.
    async fn next_line(&mut self) -> Option<Vec<u8>> {
        loop {
            let available = self.reader.fill_buf().await.ok().filter(|bytes| !bytes.is_empty())?;
            let end = available.iter().position(|byte| *byte == b'\n');
            let taken = end.map_or(available.len(), |end| end + 1);
            let room = MAX_MESSAGE_BYTES + 1 - self.line.len();
            self.line.extend_from_slice(&available[..taken.min(room)]);
            self.reader.consume(taken);
            if end.is_some() {
                return Some(std::mem::take(&mut self.line));
            }
        }
    }
}

/// The error is the reply to send, if the line deserves one.
fn parse(whole: &[u8]) -> Result<ClientJsonRpcMessage, Option<Value>> {
    let line = whole.strip_prefix("\u{feff}".as_bytes()).unwrap_or(whole).trim_ascii();
    let complain = |code: i32, message: &str| {
        let error = json!({"code": code, "message": message});
        Some(json!({"jsonrpc": "2.0", "id": leading_id(line), "error": error}))
    };
    if whole.len() > MAX_MESSAGE_BYTES {
        let limit = MAX_MESSAGE_BYTES >> 20;
        let why = format!("A message may be at most {limit} MB. Send large data with upload_file.");
        return Err(complain(-32600, &why));
    }
    serde_json::from_slice(line).map_err(|_| match serde_json::from_slice::<Value>(line) {
        _ if line.is_empty() => None,
        Err(error) => complain(-32700, &format!("The message is not valid JSON: {error}.")),
        Ok(message) if message.get("method").is_some() && message.get("id").is_none() => None,
        Ok(_) => complain(-32600, "The message is not one JSON-RPC 2.0 request that MCP knows."),
    })
}

/// The `id` of a message that may be cut short or damaged after it, so that its sender need not wait.
fn leading_id(line: &[u8]) -> Value {
    use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
    struct Finder<'a>(&'a mut Value);
    impl<'de> Visitor<'de> for Finder<'_> {
        type Value = ();

        fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
            out.write_str("an object")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut fields: M) -> Result<(), M::Error> {
            while fields.next_key::<String>()?.is_some_and(|key| key != "id") {
                fields.next_value::<IgnoredAny>()?;
            }
            fields.next_value().map(|id| *self.0 = id)
        }
    }
    let mut id = Value::Null;
    let _ = serde_json::Deserializer::from_slice(line).deserialize_map(Finder(&mut id));
    if id.is_string() || id.is_number() { id } else { Value::Null }
}
