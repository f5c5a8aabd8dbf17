//! Responses, and refusals with their cause.

use std::io;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER};
use serde_json::{Value, json};

pub(super) type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

#[derive(Clone)]
pub(super) struct Refusal {
    status: StatusCode,
    pub message: String,
    header: Option<(HeaderName, HeaderValue)>,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), header: None }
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

    pub(super) fn into_response(self) -> Response {
        let mut response = json(&self.body());
        *response.status_mut() = self.status;
        response.headers_mut().extend(self.header);
        response
    }
}

pub(super) fn json(value: &Value) -> Response {
    text("application/json", format!("{value}\n"))
}

pub(super) fn text(media_type: &'static str, text: String) -> Response {
    let body = Full::new(Bytes::from(text)).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}
