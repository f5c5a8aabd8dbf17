//! A refusal, and the status for each cause.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{HeaderName, HeaderValue, RETRY_AFTER};
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde_json::{Value, json};
use takeback_policy::Denial;
use takeback_session::{Error, Reason};

#[derive(Clone)]
pub(super) struct Refusal {
    pub status: StatusCode,
    pub message: String,
    header: Option<(HeaderName, HeaderValue)>,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), header: None }
    }

    pub(super) fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn internal(error: impl Into<anyhow::Error>) -> Self {
        let message = format!("{:#}", error.into());
        tracing::error!("Cannot answer a request: {message}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub(super) fn with(self, name: HeaderName, value: &'static str) -> Self {
        Self { header: Some((name, HeaderValue::from_static(value))), ..self }
    }

    pub(super) fn retry_after(self, seconds: u64) -> Self {
        Self { header: Some((RETRY_AFTER, seconds.into())), ..self }
    }

    /// Shaped as a JSON-RPC error on every route, since MCP clients show the message of those.
    pub(super) fn body(&self) -> Value {
        json!({"jsonrpc": "2.0", "id": null, "error": {"code": -32000, "message": self.message}})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let body = Json(self.body());
        (self.status, AppendHeaders(self.header), body).into_response()
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        match denial.wait {
            Some(seconds) => Self::new(StatusCode::TOO_MANY_REQUESTS, denial).retry_after(seconds),
            None => Self::new(StatusCode::FORBIDDEN, denial),
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match (&error, error.reason()) {
            (Error::UnknownSession { .. }, _) | (_, Some(Reason::FileNotFound)) => {
                StatusCode::NOT_FOUND
            }
            (
                Error::Lost(_) | Error::Expired { .. } | Error::SaveGone | Error::BranchLost(_),
                _,
            ) => StatusCode::GONE,
            (_, Some(Reason::NotAFile)) => StatusCode::BAD_REQUEST,
            (_, Some(Reason::OutsideWorkspace)) => StatusCode::FORBIDDEN,
            (_, Some(Reason::Limit)) => StatusCode::SERVICE_UNAVAILABLE,
            (_, Some(_)) => StatusCode::CONFLICT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}
