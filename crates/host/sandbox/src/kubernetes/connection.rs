//! The byte stream to a pod's supervisor, over the API server's `exec` websocket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use takeback_wire::attach::{Greeting, Join};
use tokio::io::{
    AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, ReadHalf, WriteHalf,
};
use tokio::time::{interval, sleep, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::task::AbortOnDropHandle;

use super::api::{Api, Socket};
use super::pod::Pod;
use super::specification::KEY;
use crate::guest;

const INPUT: u8 = 0;
const OUTPUT: u8 = 1;
const CHUNK_BYTES: usize = 128 << 10;

/// Pings keep load balancers from closing a quiet connection, and show up a dead one.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(70);

pub(super) struct Connection {
    pub reader: BufReader<ReadHalf<DuplexStream>>,
    pub writer: WriteHalf<DuplexStream>,
    pub variables: BTreeMap<String, String>,
    /// Dropping it closes the connection. It returns the command's error output.
    pub relay: AbortOnDropHandle<String>,
}

impl Connection {
    pub(super) async fn open(
        api: &Arc<Api>,
        pod: &Pod,
        certificates: Option<String>,
    ) -> anyhow::Result<Self> {
        let socket = api.exec(pod.name(), [guest::PROGRAM, "attach"]).await?;
        let (near, far) = tokio::io::duplex(2 * CHUNK_BYTES);
        let relay = tokio::spawn(relay(socket, far, api.clone(), pod.clone()));
        let relay = AbortOnDropHandle::new(relay);
        let (reader, mut writer) = tokio::io::split(near);
        let mut reader = BufReader::new(reader);

        let mut line = String::new();
        if (&mut reader).take(1 << 20).read_line(&mut line).await? == 0 {
            bail!("cannot attach to the pod: {}", relay.await?);
        }
        let Greeting { variables } =
            serde_json::from_str(&line).context("the image was not made by `takeback build`")?;
        let join = Join { key: pod.annotation(KEY).to_owned(), certificates };
        writer.write_all(format!("{}\n", serde_json::to_string(&join)?).as_bytes()).await?;
        ensure!(reader.read_u8().await.ok() == Some(b'\n'), "the supervisor refused the pod's key");
        Ok(Self { reader, writer, variables, relay })
    }
}

async fn relay(socket: Socket, stream: DuplexStream, api: Arc<Api>, pod: Pod) -> String {
    let (sink, messages) = socket.split();
    let (reader, writer) = tokio::io::split(stream);
    let mut errors = Vec::new();
    tokio::select! {
        _ = send(reader, sink) => {}
        _ = receive(messages, writer, &mut errors) => {}
        // A deleted pod runs on for a while, and one on a dead node never closes its stream.
        () = end_of(&api, pod) => {}
    }
    String::from_utf8_lossy(&errors).trim().to_owned()
}

async fn send(
    mut reader: ReadHalf<DuplexStream>,
    mut sink: SplitSink<Socket, Message>,
) -> anyhow::Result<()> {
    let mut buffer = vec![INPUT; 1 + CHUNK_BYTES];
    let mut pings = interval(PING_INTERVAL);
    loop {
        let message = tokio::select! {
            _ = pings.tick() => {
                // A container runtime closes a stream that has carried no data for four hours.
                sink.feed(Message::binary(vec![INPUT])).await?;
                Message::Ping(Vec::new().into())
            }
            length = reader.read(&mut buffer[1..]) => match length? {
                0 => return Ok(()),
                length => Message::binary(buffer[..=length].to_vec()),
            },
        };
        sink.send(message).await?;
    }
}

async fn receive(
    mut messages: SplitStream<Socket>,
    mut writer: WriteHalf<DuplexStream>,
    errors: &mut Vec<u8>,
) -> anyhow::Result<()> {
    while let Some(message) = timeout(READ_TIMEOUT, messages.next()).await? {
        let Message::Binary(bytes) = message? else { continue };
        match bytes.split_first() {
            Some((&OUTPUT, data)) => writer.write_all(data).await?,
            Some((_, text)) => errors.extend(text.iter().take(1000 - errors.len())),
            None => {}
        }
    }
    Ok(())
}

async fn end_of(api: &Api, mut pod: Pod) {
    while !pod.is_over() {
        match api.next_state(&pod).await {
            Ok(Some(next)) => pod = next,
            Ok(None) => return,
            Err(_) => sleep(Duration::from_secs(5)).await,
        }
    }
}
