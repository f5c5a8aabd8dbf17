//! `/mcp` for one grant. Each grant has its own, so a protocol session's id is no use to another.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use futures::TryStreamExt;
use rmcp::model::{ClientCapabilities, Implementation, InitializeRequestParams, ProtocolVersion};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::session::{
    SessionState, SessionStore, SessionStoreError,
};
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use takeback_shared::lock;

use super::body::Limit;
use super::keep_alive;
use super::refusal::Refusal;
use crate::mcp::{MAX_MESSAGE_BYTES, Server};
use crate::policy::asking::is_stateless;

/// Protocol sessions, which revisions up to 2025-11-25 have. They hold no Python state.
const MAX_OPEN: usize = 2048;
const MAX_REMEMBERED: usize = 4 * MAX_OPEN;

pub(super) struct Endpoint {
    service: StreamableHttpService<Server, LocalSessionManager>,
    manager: Arc<LocalSessionManager>,
}

/// rmcp closes a protocol session after five idle minutes, and most clients do not recover from
/// that. With its handshake kept here, it is opened again when its client comes back.
struct Handshakes {
    /// The latest is last. None is a session that its client ended.
    known: Mutex<VecDeque<(String, Option<SessionState>)>>,
    /// Whether to serve a session that was opened with another replica, or before a restart.
    adopts: bool,
}

impl Endpoint {
    pub(super) fn new(server: Server) -> Self {
        // Host and Origin are checked for all routes alike, before this.
        let mut config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_json_response(true)
            .with_max_request_body_bytes(MAX_MESSAGE_BYTES);
        let adopts = server.0.app.keeps_sessions();
        config.session_store = Some(Arc::new(Handshakes { known: Mutex::default(), adopts }));
        let manager = Arc::new(LocalSessionManager::default());
        let service =
            StreamableHttpService::new(move || Ok(server.clone()), manager.clone(), config);
        Self { service, manager }
    }

    pub(super) async fn answer(
        &self,
        request: Request,
        timeout: Duration,
    ) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let version = head.headers.get("mcp-protocol-version").and_then(|it| it.to_str().ok());
        let opens_session = head.method == Method::POST
            && !head.headers.contains_key("mcp-session-id")
            && !version.is_some_and(is_stateless);
        let is_stateless_call = version.is_some_and(is_stateless)
            && head.headers.get("mcp-method").is_some_and(|method| method == "tools/call");
        if opens_session && self.manager.sessions.read().await.len() >= MAX_OPEN {
            let message = format!("This grant has {MAX_OPEN} MCP clients, which is the limit.");
            return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, message).retry_after(60));
        }
        let limit =
            Limit { bytes: MAX_MESSAGE_BYTES as u64, hint: "Send large data to /files.", timeout };
        let blocks: Vec<Bytes> = limit.read(body)?.try_collect().await?;
        let ends_session = head.method == Method::DELETE;
        let request = Request::from_parts(head, Body::from(blocks.concat()));
        if is_stateless_call {
            let service = self.service.clone();
            let answer = async move { service.handle(request).await.map(Body::new) };
            return Ok(keep_alive::begin_early(answer).await);
        }
        let mut response = self.service.handle(request).await.map(Body::new);
        // The official client logs rmcp's 202 as a failure.
        if ends_session && response.status() == StatusCode::ACCEPTED {
            *response.status_mut() = StatusCode::NO_CONTENT;
        }
        Ok(response)
    }
}

#[async_trait::async_trait]
impl SessionStore for Handshakes {
    async fn load(&self, id: &str) -> Result<Option<SessionState>, SessionStoreError> {
        let found = lock(&self.known).iter().find(|(known, _)| known == id).cloned();
        Ok(match found {
            Some((_, state)) => state,
            None => (self.adopts && id.parse::<uuid::Uuid>().is_ok()).then(plain_handshake),
        })
    }

    async fn store(&self, id: &str, state: &SessionState) -> Result<(), SessionStoreError> {
        // What a client says of itself may be megabytes long. Only this much of it is ever read.
        let given = &state.initialize_params;
        let mut kept = plain_handshake();
        if ProtocolVersion::KNOWN_VERSIONS.contains(&given.protocol_version) {
            kept.initialize_params.protocol_version = given.protocol_version.clone();
        }
        kept.initialize_params.capabilities.elicitation = given.capabilities.elicitation.clone();
        let Implementation { name, version, .. } = &given.client_info;
        kept.initialize_params.client_info =
            Implementation::new(format!("{name:.100}"), format!("{version:.100}"));
        self.set(id, Some(kept));
        Ok(())
    }

    async fn delete(&self, id: &str) -> Result<(), SessionStoreError> {
        if id.parse::<uuid::Uuid>().is_ok() {
            self.set(id, None);
        }
        Ok(())
    }
}

impl Handshakes {
    fn set(&self, id: &str, state: Option<SessionState>) {
        let mut known = lock(&self.known);
        known.retain(|(known, _)| known != id);
        if known.len() >= MAX_REMEMBERED {
            let ended = known.iter().position(|(_, state)| state.is_none());
            known.remove(ended.unwrap_or(0));
        }
        known.push_back((id.to_owned(), state));
    }
}

/// Of a client that can do nothing optional.
fn plain_handshake() -> SessionState {
    let client = Implementation::new("unknown", "");
    let mut handshake = InitializeRequestParams::new(ClientCapabilities::default(), client);
    handshake.protocol_version = ProtocolVersion::V_2025_11_25;
    SessionState::new(handshake)
}
