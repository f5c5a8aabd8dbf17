//! What the routes for files and for folders share.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::header::{
    CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE,
};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, RequestPartsExt};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::body::{Blocks, Limit};
use super::refusal::Refusal;
use super::site::{Grant, Site};
use crate::dispatcher::Dispatcher;

/// A request for `{relpath}?session=…`.
pub(super) struct Transfer {
    pub dispatcher: Arc<Dispatcher>,
    /// Empty for `/app` itself.
    pub relpath: String,
    pub handle: String,
    pub limit: Limit,
}

impl FromRequestParts<Arc<Site>> for Transfer {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Result<Self, Refusal> {
        let path = parts.extract::<Option<Path<String>>>().await.map_err(|_| bad_path())?;
        let relpath = path.map(|Path(path)| path).unwrap_or_default();
        if relpath.len() > 4096 || relpath.contains('\0') {
            return Err(bad_path());
        }
        let query = Query::<Vec<(String, String)>>::try_from_uri(&parts.uri);
        let mut handle = None;
        // A misspelt name must not send the request to the default session.
        for (name, value) in query.map_err(Refusal::bad_request)?.0 {
            if name != "session" || handle.replace(value).is_some() {
                let message = format!("Unexpected `{name:.200}` in the query. Give one `session`.");
                return Err(Refusal::bad_request(message));
            }
        }
        let grant = parts.extract::<Extension<Arc<Grant>>>().await.map_err(Refusal::internal)?;
        let (bytes, timeout) = (site.options.max_upload, site.options.read_timeout);
        Ok(Self {
            dispatcher: grant.dispatcher.clone(),
            relpath,
            handle: handle.unwrap_or_default(),
            limit: Limit { bytes, hint: "--max-upload sets it.", timeout },
        })
    }
}

impl Transfer {
    pub(super) fn read(&self, headers: &HeaderMap, body: Body) -> Result<Blocks, Refusal> {
        let kind = headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
        if kind.to_ascii_lowercase().starts_with(b"multipart/form-data") {
            let message =
                "Send the file itself as the body, not a form: `curl --data-binary @FILE`.";
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        self.limit.read(body)
    }
}

pub(super) fn bad_path() -> Refusal {
    Refusal::bad_request(
        "After the route, give a path in /app: up to 4096 bytes of UTF-8, percent-encoded.",
    )
}

/// An error in `body` cuts the connection short of `size`, which every client notices.
pub(super) fn attachment(name: &str, media_type: &str, size: u64, body: Body) -> Response {
    // As in RFC 6266: a plain name for all, and the true one beside it if they differ.
    let is_plain = |each: char| matches!(each, ' '..='~') && !"\"\\%;".contains(each);
    let plain = name.replace(|each| !is_plain(each), "_");
    let mut disposition = format!("attachment; filename=\"{plain}\"");
    if plain != name {
        disposition += &format!("; filename*=UTF-8''{}", percent_encode(name));
    }
    let headers = [
        (CONTENT_TYPE, media_type.to_owned()),
        (CONTENT_LENGTH, size.to_string()),
        (CONTENT_DISPOSITION, disposition),
        (CONTENT_SECURITY_POLICY, "sandbox".to_owned()),
    ];
    (headers, body).into_response()
}

pub(super) fn percent_encode(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    utf8_percent_encode(name, ESCAPED).to_string()
}
