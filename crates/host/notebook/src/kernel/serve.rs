use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use super::message::{Codec, PROTOCOL_VERSION};
use super::{Connection, Message};
use crate::{Error, Event, Result};

/// What a kernel does. Requests come one at a time, but an interrupt may come during one.
pub trait Engine: Sync {
    /// The content of the reply to a shell request, or nothing if its type is unknown.
    fn answer(
        &self,
        request: &Message,
        publisher: &Publisher,
    ) -> impl Future<Output = Option<Value>> + Send;

    fn interrupt(&self);
}

/// Tells every front end what happens on behalf of one request.
#[derive(Clone)]
pub struct Publisher {
    codec: Arc<Codec>,
    queue: mpsc::UnboundedSender<ZmqMessage>,
    parent: Bytes,
}

impl Publisher {
    pub fn emit(&self, event: &Event) {
        let message = json!(event);
        self.publish(message["msg_type"].as_str().unwrap_or_default(), &message["content"]);
    }

    fn publish(&self, message_type: &str, content: &Value) {
        let topic = Bytes::from(message_type.to_owned());
        let _ = self.queue.send(self.codec.encode(&[topic], message_type, &self.parent, content));
    }

    fn status(&self, state: &str) {
        self.publish("status", &json!({"execution_state": state}));
    }

    /// Announces that the kernel is busy with `request`.
    fn begin(&self, request: &Message) -> Self {
        let publisher = Self { parent: request.header.clone(), ..self.clone() };
        publisher.status("busy");
        publisher
    }

    async fn finish(self, socket: &mut impl SocketSend, request: &Message, reply: Option<Value>) {
        if let Some(content) = reply {
            let message_type = request.message_type.replace("_request", "_reply");
            let message =
                self.codec.encode(&request.identities, &message_type, &request.header, &content);
            if let Err(error) = socket.send(message).await {
                tracing::debug!("a front end left before its {message_type}: {error}");
            }
        }
        self.status("idle");
    }
}

/// Serves Jupyter's front ends until one of them asks for a shutdown.
pub async fn serve(connection: &Connection, engine: &impl Engine) -> Result<()> {
    let mut iopub: PubSocket = bind(connection, connection.iopub_port).await?;
    let mut heartbeat: RouterSocket = bind(connection, connection.hb_port).await?;
    let _stdin: RouterSocket = bind(connection, connection.stdin_port).await?;
    let control = bind(connection, connection.control_port).await?;
    let shell = bind(connection, connection.shell_port).await?;

    let (queue, mut queued) = mpsc::unbounded_channel();
    let publisher =
        Publisher { codec: Arc::new(Codec::new(&connection.key)), queue, parent: "{}".into() };
    publisher.status("starting");
    let publish = async {
        while let Some(message) = queued.recv().await {
            let _ = iopub.send(message).await;
        }
    };
    let echo = async {
        while let Ok(ping) = heartbeat.recv().await {
            let _ = heartbeat.send(ping).await;
        }
    };
    tokio::select! {
        () = publish => {}
        () = echo => {}
        () = serve_shell(shell, engine, &publisher) => {}
        () = serve_control(control, engine, &publisher) => {}
    }
    Ok(())
}

async fn serve_shell(socket: RouterSocket, engine: &impl Engine, publisher: &Publisher) {
    let (mut replies, mut requests) = socket.split();
    // Read ahead, to know which requests were already waiting when a cell failed.
    let (enqueue, mut queue) = mpsc::unbounded_channel();
    let read = async {
        while let Some(request) = next_request(&mut requests, &publisher.codec).await {
            let _ = enqueue.send(request);
        }
    };
    let answer = async {
        let mut to_abort = 0_usize;
        while let Some(request) = queue.recv().await {
            let is_aborted = to_abort > 0;
            to_abort = to_abort.saturating_sub(1);
            let publisher = publisher.begin(&request);
            let reply = match request.message_type.as_str() {
                "shutdown_request" => return shut_down(&mut replies, &request, publisher).await,
                "execute_request" if is_aborted => Some(json!({"status": "aborted"})),
                _ => reply_to(&request, engine, &publisher).await,
            };
            if stops_the_queue(&request, reply.as_ref()) {
                to_abort = queue.len();
            }
            publisher.finish(&mut replies, &request, reply).await;
        }
    };
    tokio::select! {
        () = read => {}
        () = answer => {}
    }
}

async fn serve_control(mut socket: RouterSocket, engine: &impl Engine, publisher: &Publisher) {
    while let Some(request) = next_request(&mut socket, &publisher.codec).await {
        // A status here would show the kernel as idle in the middle of a cell.
        let quiet = Publisher { queue: mpsc::unbounded_channel().0, ..publisher.clone() };
        match request.message_type.as_str() {
            "shutdown_request" => {
                return shut_down(&mut socket, &request, publisher.begin(&request)).await;
            }
            "interrupt_request" => {
                engine.interrupt();
                quiet.finish(&mut socket, &request, Some(json!({"status": "ok"}))).await;
            }
            // Jupyter's server waits for the status messages of this one when a client connects.
            "kernel_info_request" => {
                let publisher = publisher.begin(&request);
                let reply = reply_to(&request, engine, &publisher).await;
                publisher.finish(&mut socket, &request, reply).await;
            }
            _ => quiet.finish(&mut socket, &request, unsupported(&request)).await,
        }
    }
}

async fn reply_to(request: &Message, engine: &impl Engine, publisher: &Publisher) -> Option<Value> {
    match request.message_type.as_str() {
        "comm_info_request" => Some(json!({"status": "ok", "comms": {}})),
        "comm_open" => {
            publisher
                .publish("comm_close", &json!({"comm_id": request.content["comm_id"], "data": {}}));
            None
        }
        "kernel_info_request" => {
            let mut info = engine.answer(request, publisher).await?;
            info["protocol_version"] = PROTOCOL_VERSION.into();
            Some(info)
        }
        _ => engine.answer(request, publisher).await.or_else(|| unsupported(request)),
    }
}

fn unsupported(request: &Message) -> Option<Value> {
    let evalue = format!("this kernel does not handle {}", request.message_type);
    let reply = json!({"status": "error", "ename": "NotImplementedError", "evalue": evalue, "traceback": []});
    request.message_type.ends_with("_request").then_some(reply)
}

fn stops_the_queue(request: &Message, reply: Option<&Value>) -> bool {
    request.message_type == "execute_request"
        && request.content["stop_on_error"] != false
        && request.content["silent"] != true
        && reply.is_some_and(|reply| reply["status"] == "error")
}

async fn shut_down(socket: &mut impl SocketSend, request: &Message, publisher: Publisher) {
    let reply = json!({"status": "ok", "restart": request.content["restart"] == true});
    publisher.publish("shutdown_reply", &reply);
    publisher.finish(socket, request, Some(reply)).await;
    // The sockets write from tasks of their own, and have no way to be flushed.
    tokio::time::sleep(Duration::from_millis(50)).await;
}

async fn next_request(socket: &mut impl SocketRecv, codec: &Codec) -> Option<Message> {
    loop {
        match codec.decode(socket.recv().await.ok()?) {
            Ok(request) => return Some(request),
            Err(reason) => tracing::warn!("ignored a message, because {reason}"),
        }
    }
}

async fn bind<S: Socket>(connection: &Connection, port: u16) -> Result<S> {
    let (mut socket, endpoint) = (S::new(), connection.endpoint(port));
    // A restarted kernel finds the socket files of the one before it.
    if let Some(path) = endpoint.strip_prefix("ipc://") {
        let _ = std::fs::remove_file(path);
    }
    socket
        .bind(&endpoint)
        .await
        .map_err(|error| Error::Kernel(format!("{endpoint} cannot be bound ({error})")))?;
    Ok(socket)
}
