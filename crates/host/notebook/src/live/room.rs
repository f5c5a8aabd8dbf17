//! The connection to a notebook's shared document, which speaks y-sync.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use yrs::encoding::write::Write;
use yrs::sync::{Message, SyncMessage};
use yrs::updates::decoder::Decode;
use yrs::updates::encoder::Encode;

use super::Server;
use super::server::{SERVER_TIMEOUT, refusal};
use super::shared::Shared;
use super::socket::{Closed, Socket};
use crate::{Change, Error, Result};

const SYNC: u8 = 0;
/// Jupyter's own use of the tag that y-sync has for authentication.
const SAVE: u8 = 2;

/// A notebook on a Jupyter server. Only the server ever writes its file: a write from outside
/// makes it reload, which erases what a person has just typed.
pub struct Room {
    server: Server,
    path: String,
    link: Option<Link>,
}

impl Room {
    /// Joins the notebook at `path` under the server's root, creating it if there is none.
    pub async fn open(server: Server, path: &str) -> Result<Self> {
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.contains(&"..") {
            let reason = "the path must stay within the server's root folder".into();
            return Err(Error::Refused { action: format!("open {path}"), reason });
        }
        let path = parts.join("/");
        // Asked first, so that a server that we cannot work with is left with no new file.
        collaboration_session(&server, &path).await?;
        server.create_if_missing(&path).await?;
        let mut room = Self { server, path, link: None };
        room.current().await?;
        Ok(room)
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// The document with everything that the server has now, after reconnecting if need be.
    pub(crate) async fn current(&mut self) -> Result<&Shared> {
        Ok(&self.link().await?.shared)
    }

    /// Returns once the server has the changes.
    pub(crate) async fn apply(&mut self, changes: &[Change]) -> Result<()> {
        let mut retried = false;
        loop {
            let link = self.link().await?;
            let (update, outcome) = link.shared.apply(changes);
            link.socket.send(Message::Sync(SyncMessage::Update(update)).encode_v1());
            match link.synchronize(SERVER_TIMEOUT).await {
                Ok(_) => return outcome,
                Err(closed) if retried => return Err(Error::Dropped(closed.reason)),
                Err(_) => (self.link, retried) = (None, true),
            }
        }
    }

    pub(crate) async fn save(&mut self) -> Result<()> {
        let action = format!("save {}", self.path);
        for _ in 0..50 {
            let link = self.link().await?;
            let mut request = vec![SAVE];
            request.write_string("save");
            request.write_var(1_u32);
            link.socket.send(request);
            match link.synchronize(SERVER_TIMEOUT).await {
                Ok(Some(status)) if status == "success" => return Ok(()),
                // Another save is under way, and may lack our last change.
                Ok(Some(status)) if status == "skipped" => {
                    tokio::time::sleep(Duration::from_millis(100)).await
                }
                Ok(Some(_)) => break,
                Ok(None) => return Err(Error::NoSaveOnRequest),
                Err(closed) => {
                    self.link = None;
                    return Err(Error::Dropped(closed.reason));
                }
            }
        }
        Err(Error::Refused { action, reason: "its log says why".into() })
    }

    async fn link(&mut self) -> Result<&mut Link> {
        // A connection that died without a word, as when a laptop sleeps, shows only by silence.
        if let Some(mut link) = self.link.take()
            && link.synchronize(Duration::from_secs(10)).await.is_ok()
        {
            if let Some(renamed) = link.shared.path() {
                self.path = renamed;
            }
            return Ok(self.link.insert(link));
        }
        let link = Link::join(&self.server, &self.path).await?;
        Ok(self.link.insert(link))
    }
}

/// One connection. Each starts from an empty document, since merging the history of a restarted
/// server with an older one would double every cell.
struct Link {
    shared: Arc<Shared>,
    socket: Socket,
    answers: mpsc::UnboundedReceiver<Answer>,
}

enum Answer {
    Synchronized,
    Saved(Value),
}

impl Link {
    async fn join(server: &Server, path: &str) -> Result<Self> {
        let action = format!("open {path}");
        let missing = || Error::Refused {
            action: action.clone(),
            reason: "the file no longer exists".into(),
        };
        let (file, session) = collaboration_session(server, path).await?.ok_or_else(missing)?;
        let route = format!("api/collaboration/room/json:notebook:{file}");
        let stream = server.websocket(&action, &route, ("sessionId", &session)).await?;

        let shared = Arc::new(Shared::new());
        let (answer, answers) = mpsc::unbounded_channel();
        let receiving = shared.clone();
        let socket = Socket::start(stream, move |frame| {
            std::future::ready(receive(&receiving, &frame).map(|received| {
                let _ = received.map(|received| answer.send(received));
            }))
        });
        let mut link = Self { shared, socket, answers };
        match link.synchronize(SERVER_TIMEOUT).await {
            Ok(_) => Ok(link),
            Err(Closed { code: Some(4404), .. }) => Err(missing()),
            Err(Closed { code: Some(code @ (4400 | 4500 | 1003)), reason }) => {
                let details = serde_json::from_str::<Value>(&reason).unwrap_or_default();
                let damaged =
                    |reason: &str| Error::Damaged { path: path.into(), reason: reason.into() };
                Err(match (code, details["errorReason"].as_str()) {
                    (4400, _) => damaged("the Jupyter server finds it invalid"),
                    (_, Some(reason)) => damaged(reason),
                    _ => Error::Refused { action, reason },
                })
            }
            Err(closed) => Err(Error::Dropped(closed.reason)),
        }
    }

    /// The server answers in order, so its answer also shows that it has dealt with all we sent
    /// before. Returns the status of a save among that, unless the server ignored it.
    async fn synchronize(&mut self, limit: Duration) -> Result<Option<Value>, Closed> {
        self.socket.send(Message::Sync(SyncMessage::SyncStep1(self.shared.state())).encode_v1());
        let mut saved = None;
        loop {
            match tokio::time::timeout(limit, self.answers.recv()).await {
                Ok(Some(Answer::Saved(status))) => saved = Some(status),
                Ok(Some(Answer::Synchronized)) => return Ok(saved),
                Ok(None) => return Err(self.socket.closed().await),
                Err(_) => {
                    let reason = format!("no answer in {} s", limit.as_secs());
                    return Err(Closed { code: None, reason });
                }
            }
        }
    }
}

fn receive(shared: &Shared, frame: &[u8]) -> Result<Option<Answer>, String> {
    if !matches!(frame.first(), Some(&(SYNC | SAVE))) {
        return Ok(None);
    }
    if let [SAVE, text @ ..] = frame {
        let mut cursor = yrs::encoding::read::Cursor::new(text);
        let text = yrs::encoding::read::Read::read_buf(&mut cursor).unwrap_or_default();
        let reply: Value = serde_json::from_slice(text).unwrap_or_default();
        return Ok((reply["type"] == "save").then(|| Answer::Saved(reply["status"].clone())));
    }
    match Message::decode_v1(frame).map_err(|error| error.to_string())? {
        Message::Sync(SyncMessage::Update(update)) => shared.merge(&update).map(|()| None),
        Message::Sync(SyncMessage::SyncStep2(update)) => {
            shared.merge(&update).map(|()| Some(Answer::Synchronized))
        }
        // The server's own first step needs no answer: a fresh document has nothing to offer.
        _ => Ok(None),
    }
}

/// The file's id and the server's session id, or nothing if the server finds no such file.
async fn collaboration_session(server: &Server, path: &str) -> Result<Option<(String, String)>> {
    let route = format!("api/collaboration/session/{path}");
    let body = json!({"format": "json", "type": "notebook"});
    let (status, answer) = server.request(Method::PUT, &route, Some(body)).await?;
    let text = |key: &str| answer[key].as_str().unwrap_or_default().to_owned();
    match status {
        StatusCode::OK | StatusCode::CREATED => Ok(Some((text("fileId"), text("sessionId")))),
        StatusCode::NOT_FOUND if text("message").contains("does not exist") => Ok(None),
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => {
            Err(Error::NoCollaboration(server.url()))
        }
        _ => Err(refusal(&format!("open {path}"), status, &answer)),
    }
}
