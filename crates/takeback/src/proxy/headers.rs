//! The HTTP headers that MCP derives from earlier messages and from a request's own body.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use super::message::{self, CALL, INITIALIZE, LIST};

pub(super) const SESSION: &str = "mcp-session-id";

#[derive(Default)]
pub(super) struct Headers {
    pub session: Option<HeaderValue>,
    version: Option<String>,
    /// Each tool's input schema, which marks the arguments that are repeated in headers.
    schemas: HashMap<String, Value>,
}

impl Headers {
    pub(super) fn learn(&mut self, request: &Value, response: &[u8]) {
        let result =
            || serde_json::from_slice::<Value>(response).unwrap_or_default()["result"].take();
        if request["method"] == INITIALIZE {
            self.version = result()["protocolVersion"].as_str().map(str::to_owned);
        } else if request["method"] == LIST {
            for tool in result()["tools"].as_array().into_iter().flatten() {
                let name = tool["name"].as_str().unwrap_or_default();
                self.schemas.insert(name.to_owned(), tool["inputSchema"].clone());
            }
        }
    }

    pub(super) fn of(&self, request: &Value) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if request["method"] == INITIALIZE && message::version(request).is_none() {
            return headers;
        }
        if let Some(session) = &self.session {
            headers.insert(SESSION, session.clone());
        }
        let stated = message::version(request);
        set(&mut headers, "mcp-protocol-version", stated.or(self.version.as_deref()));
        if stated.is_none() {
            return headers;
        }
        let (method, params) = (request["method"].as_str(), &request["params"]);
        let subject = match method {
            Some(CALL | "prompts/get") => params["name"].as_str(),
            Some("resources/read") => params["uri"].as_str(),
            Some(method) if method.starts_with("tasks/") => params["taskId"].as_str(),
            _ => None,
        };
        set(&mut headers, "mcp-method", method);
        set(&mut headers, "mcp-name", subject);
        if let Some(schema) =
            subject.filter(|_| method == Some(CALL)).and_then(|tool| self.schemas.get(tool))
        {
            mirror(&mut headers, schema, &params["arguments"]);
        }
        headers
    }
}

fn mirror(headers: &mut HeaderMap, schema: &Value, value: &Value) {
    if let Some(name) = schema["x-mcp-header"].as_str() {
        let text = match value {
            Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
            _ => value.as_str().map(str::to_owned),
        };
        set(headers, &format!("mcp-param-{name}"), text.as_deref());
    }
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        mirror(headers, property, &value[key]);
    }
}

/// Text that a header cannot carry as it is goes in MCP's Base64 wrapping.
fn set(headers: &mut HeaderMap, name: &str, text: Option<&str>) {
    let Some(text) = text else { return };
    let is_plain = text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        && text == text.trim()
        && !(text.starts_with("=?base64?") && text.ends_with("?="));
    let text =
        if is_plain { text.into() } else { format!("=?base64?{}?=", BASE64_STANDARD.encode(text)) };
    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(text)) {
        headers.insert(name, value);
    }
}
