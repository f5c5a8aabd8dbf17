//! The kernel that a Jupyter server runs for a notebook, which the person at that notebook shares.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use reqwest::Method;
use serde_json::{Value, json};
use takeback_shared::lock;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Server;
use super::server::SERVER_TIMEOUT;
use super::socket::Socket;
use crate::kernel::header;
use crate::{Error, Event, Result};

/// How long an interrupted cell has to stop.
const GRACE: Duration = Duration::from_secs(5);

pub struct RemoteKernel {
    server: Server,
    path: String,
    channels: Option<Channels>,
    /// The id in the messages of the kernel last used, which is new after each of its restarts.
    kernel_session: Option<Value>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct KernelInfo {
    /// The name of its kernel spec, such as `python3`.
    pub name: String,
    /// What it says it is, such as `ipython`.
    pub implementation: String,
    pub language_info: Value,
    /// Someone else has restarted or replaced it since it was last used.
    pub is_replaced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ran {
    pub ending: Ending,
    /// The connection dropped during the cell, so some output may be missing.
    pub reconnected: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Succeeded,
    Raised,
    /// It ran out of time or was cancelled, and stopped when interrupted.
    Interrupted,
    /// It was interrupted, and is running still.
    WouldNotStop,
    KernelDied,
    /// It ended while the connection was down.
    Unseen,
}

impl RemoteKernel {
    pub fn new(server: Server, path: &str) -> Self {
        Self { server, path: path.into(), channels: None, kernel_session: None }
    }

    /// Keeps up with a notebook that has been renamed.
    pub fn follow(&mut self, path: &str) {
        self.path = path.into();
    }

    /// The name and kernel spec of the notebook's kernel or, if none is running, of `wanted`.
    pub async fn spec(&self, wanted: Option<&str>) -> Result<(String, Value)> {
        let running = self.find().await?.map(|(_, name)| name);
        self.server.kernel_spec(running.as_deref().or(wanted)).await
    }

    /// Finds the notebook's kernel or starts `spec`, and waits until it is free.
    ///
    /// Code is only sent to a free kernel. Queued behind a person's cell, it could not be
    /// withdrawn, and an interrupt would hit that cell.
    pub async fn ready(&mut self, spec: Option<&str>, limit: Duration) -> Result<KernelInfo> {
        let (id, name) = self.find_or_start(spec).await?;
        let limit = if self.kernel_session.is_some() { limit } else { limit.max(SERVER_TIMEOUT) };
        let asking = self.ask_kernel(&id, "kernel_info_request", json!({}));
        let Ok(reply) = timeout(limit, asking).await else {
            // The silence may be that of a dead connection.
            self.channels = None;
            return Err(Error::KernelBusy(limit.as_secs()));
        };
        let reply = reply?;
        let (info, kernel_session) = (&reply["content"], &reply["header"]["session"]);
        let last = self.kernel_session.replace(kernel_session.clone());
        Ok(KernelInfo {
            name,
            implementation: info["implementation"].as_str().unwrap_or_default().into(),
            language_info: info["language_info"].clone(),
            is_replaced: last.is_some_and(|last| last != *kernel_session),
        })
    }

    /// Sends a request that is safe to repeat to the kernel that is [`Self::ready`].
    pub async fn ask(&mut self, message_type: &str, content: Value) -> Result<Value> {
        let id = self.kernel_id()?;
        let answer = timeout(SERVER_TIMEOUT, self.ask_kernel(&id, message_type, content)).await;
        Ok(answer.map_err(|_| Error::KernelBusy(SERVER_TIMEOUT.as_secs()))??["content"].take())
    }

    /// Restarts the notebook's kernel, if it has one.
    pub async fn restart(&mut self) -> Result<()> {
        (self.channels, self.kernel_session) = (None, None);
        match self.find().await? {
            Some((id, _)) => self.command(&id, "restart").await,
            None => Ok(()),
        }
    }

    /// Runs code on the kernel that is [`Self::ready`]. It is sent once, whatever happens.
    /// Kernels ignore the `metadata` that they do not know.
    pub async fn execute(
        &mut self,
        code: &str,
        metadata: Value,
        limit: Duration,
        mut new_limits: tokio::sync::watch::Receiver<Duration>,
        cancelled: impl Future<Output = ()>,
        mut emit: impl FnMut(Event),
    ) -> Result<Ran> {
        let id = self.kernel_id()?;
        let channels = self.channels(&id).await?;
        let mut inbox = channels.listen();
        let content = json!({
            "code": code, "silent": false, "store_history": true,
            "user_expressions": {}, "allow_stdin": false, "stop_on_error": false,
        });
        let request = channels.send("execute_request", content, metadata);
        let mut watch = Watch { request, ..Watch::default() };
        let mut deadline = Instant::now() + limit;
        let mut cancelled = pin!(cancelled.fuse());
        let (mut interrupted, mut reconnected) = (false, false);
        let ending = loop {
            let channels = self.channels(&id).await?;
            tokio::select! {
                biased;
                () = &mut cancelled, if !interrupted => deadline = Instant::now(),
                Ok(()) = new_limits.changed(), if !interrupted => {
                    deadline = Instant::now() + *new_limits.borrow();
                }
                () = sleep_until(deadline) => {
                    if interrupted {
                        break Ending::WouldNotStop;
                    }
                    self.command(&id, "interrupt").await?;
                    (interrupted, deadline) = (true, Instant::now() + GRACE);
                }
                Some(message) = inbox.recv() => match watch.see(message, &mut emit) {
                    Some(Ending::Raised | Ending::Unseen) if interrupted => break Ending::Interrupted,
                    Some(ending) => break ending,
                    None => {}
                },
                _ = channels.socket.closed() => {
                    reconnected = true;
                    let Some(channels) = self.reconnect(&id, deadline).await? else { break Ending::KernelDied };
                    inbox = channels.listen();
                    watch.marker = Some(channels.send("kernel_info_request", json!({}), json!({})));
                }
            }
        };
        if ending == Ending::KernelDied {
            (self.channels, self.kernel_session) = (None, None);
        }
        Ok(Ran { ending, reconnected })
    }

    fn kernel_id(&self) -> Result<String> {
        let id = self.channels.as_ref().map(|channels| channels.kernel_id.clone());
        id.ok_or_else(|| Error::Dropped("no kernel is connected".into()))
    }

    async fn ask_kernel(&mut self, id: &str, message_type: &str, content: Value) -> Result<Value> {
        let mut reason = String::new();
        for _ in 0..3 {
            let channels = self.channels(id).await?;
            let mut inbox = channels.listen();
            let request = channels.send(message_type, content.clone(), json!({}));
            reason = loop {
                tokio::select! {
                    biased;
                    Some(message) = inbox.recv() => {
                        if message["channel"] == "shell" && message["parent_header"]["msg_id"] == *request {
                            return Ok(message);
                        } else if is_death(&message) {
                            break "the kernel keeps dying".into();
                        }
                    }
                    closed = channels.socket.closed() => break closed.reason,
                }
            };
            self.channels = None;
        }
        Err(Error::Dropped(reason))
    }

    /// New channels to the same kernel, or nothing if the server no longer has it.
    async fn reconnect(&mut self, id: &str, deadline: Instant) -> Result<Option<&Channels>> {
        let deadline = deadline.min(Instant::now() + SERVER_TIMEOUT);
        // With the same session id, the server replays what it has kept for us.
        let session = self.channels.take().map(|channels| channels.session);
        loop {
            sleep(Duration::from_millis(200)).await;
            let opened =
                match self.server.request(Method::GET, &format!("api/kernels/{id}"), None).await {
                    Ok((reqwest::StatusCode::NOT_FOUND, _)) => return Ok(None),
                    Ok(_) => Channels::open(&self.server, id, session.clone()).await,
                    Err(error) => Err(error),
                };
            match opened {
                Ok(channels) => return Ok(Some(self.channels.insert(channels))),
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => {}
            }
        }
    }

    async fn channels(&mut self, id: &str) -> Result<&Channels> {
        let channels = match self.channels.take() {
            Some(channels) if channels.kernel_id == id => channels,
            _ => Channels::open(&self.server, id, None).await?,
        };
        Ok(self.channels.insert(channels))
    }

    async fn command(&self, id: &str, command: &str) -> Result<()> {
        let route = format!("api/kernels/{id}/{command}");
        let action = format!("{command} the kernel");
        self.server.call(&action, Method::POST, &route, Some(json!({}))).await.map(drop)
    }

    /// Asked for each cell, because the person may have changed kernels.
    async fn find(&self) -> Result<Option<(String, String)>> {
        let sessions =
            self.server.call("list its sessions", Method::GET, "api/sessions", None).await?;
        let is_ours = |session: &&Value| {
            // jupyter-collaboration before version 4 gives paths this prefix.
            session["path"]
                .as_str()
                .is_some_and(|path| path.trim_start_matches("RTC:") == self.path)
        };
        Ok(sessions.as_array().into_iter().flatten().filter(is_ours).find_map(kernel_of))
    }

    async fn find_or_start(&self, spec: Option<&str>) -> Result<(String, String)> {
        if let Some(kernel) = self.find().await? {
            return Ok(kernel);
        }
        let (spec, _) = self.server.kernel_spec(spec).await?;
        let action = format!("start the kernel {spec}");
        let name = self.path.rsplit('/').next();
        let body =
            json!({"path": self.path, "name": name, "type": "notebook", "kernel": {"name": spec}});
        let session = self.server.call(&action, Method::POST, "api/sessions", Some(body)).await?;
        kernel_of(&session)
            .ok_or(Error::Refused { action, reason: "the session has no kernel".into() })
    }
}

/// One websocket that carries all of a kernel's channels.
struct Channels {
    kernel_id: String,
    session: String,
    socket: Socket,
    listener: Arc<Mutex<Option<mpsc::Sender<Value>>>>,
    /// Holds what the server replays before anyone has had the chance to listen.
    first_inbox: Mutex<Option<mpsc::Receiver<Value>>>,
}

impl Channels {
    async fn open(server: &Server, kernel_id: &str, session: Option<String>) -> Result<Self> {
        let session = session.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let route = format!("api/kernels/{kernel_id}/channels");
        let stream =
            server.websocket("connect to the kernel", &route, ("session_id", &session)).await?;
        let (sender, inbox) = mpsc::channel(64);
        let listener = Arc::new(Mutex::new(Some(sender)));
        let current = listener.clone();
        let socket = Socket::start(stream, move |frame| {
            let listener = lock(&current).clone();
            async move {
                // What is not JSON text is a widget's message with binary buffers.
                if let Some(listener) = listener.filter(|listener| !listener.is_closed())
                    && let Ok(Ok(message)) =
                        std::str::from_utf8(&frame).map(crate::python_json::parse)
                {
                    let _ = listener.send(message).await;
                }
                Ok(())
            }
        });
        let first_inbox = Mutex::new(Some(inbox));
        Ok(Self { kernel_id: kernel_id.into(), session, socket, listener, first_inbox })
    }

    /// The messages from now on. While nobody listens, they are dropped.
    fn listen(&self) -> mpsc::Receiver<Value> {
        lock(&self.first_inbox).take().unwrap_or_else(|| {
            let (sender, inbox) = mpsc::channel(64);
            *lock(&self.listener) = Some(sender);
            inbox
        })
    }

    /// Sends a shell request, and gives its id.
    fn send(&self, message_type: &str, content: Value, metadata: Value) -> String {
        let header = header(message_type, &self.session);
        let message = json!({"channel": "shell", "header": header, "parent_header": {}, "metadata": metadata, "content": content});
        self.socket.send(message.to_string());
        header["msg_id"].as_str().unwrap_or_default().into()
    }
}

/// Follows one execution through everything that the kernel says.
#[derive(Default)]
struct Watch {
    request: String,
    /// A request sent after a reconnection. Its answer shows that the execution has ended.
    marker: Option<String>,
    reply: Option<Ending>,
    is_idle: bool,
    has_raised: bool,
}

impl Watch {
    fn see(&mut self, mut message: Value, emit: &mut impl FnMut(Event)) -> Option<Ending> {
        if is_death(&message) {
            return Some(Ending::KernelDied);
        }
        let content = message.get_mut("content")?.take();
        let parent = message["parent_header"]["msg_id"].as_str()?;
        let message_type = message["header"]["msg_type"].as_str()?;
        if self.marker.as_deref() == Some(parent) && content["execution_state"] == "idle" {
            let seen = if self.is_idle { Ending::Succeeded } else { Ending::Unseen };
            return Some(self.reply.unwrap_or(if self.has_raised { Ending::Raised } else { seen }));
        }
        if parent != self.request {
            return None;
        }
        match message_type {
            "status" => self.is_idle = content["execution_state"] == "idle",
            "execute_reply" => {
                let is_ok = content["status"] == "ok";
                self.reply = Some(if is_ok { Ending::Succeeded } else { Ending::Raised });
                if content["status"] == "aborted" {
                    emit(Event::failure(
                        "Aborted",
                        "the kernel skipped this cell after another cell failed",
                    ));
                }
                for item in content["payload"].as_array().into_iter().flatten() {
                    if item["source"] == "page" {
                        Event::from_message("display_data", item.clone()).map(&mut *emit);
                    }
                }
            }
            _ => {
                self.has_raised |= message_type == "error";
                Event::from_message(message_type, content).map(emit);
            }
        }
        self.reply.filter(|_| self.is_idle)
    }
}

fn is_death(message: &Value) -> bool {
    match message["header"]["msg_type"].as_str() {
        Some("status") => {
            matches!(message["content"]["execution_state"].as_str(), Some("restarting" | "dead"))
        }
        kind => kind == Some("shutdown_reply"),
    }
}

fn kernel_of(session: &Value) -> Option<(String, String)> {
    Some((session["kernel"]["id"].as_str()?.into(), session["kernel"]["name"].as_str()?.into()))
}
