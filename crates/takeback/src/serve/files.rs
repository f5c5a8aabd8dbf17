//! `GET`, `POST` and `DELETE /files/{relpath}?session=…`.

use std::io;
use std::pin::pin;
use std::sync::OnceLock;

use futures::{TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{
    ALLOW, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue,
};
use hyper::{Method, Request, StatusCode, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;
use takeback_policy::Denial;
use takeback_session::{Error, Reason, Session};
use tokio_util::io::StreamReader;

use super::body::{self, Limit};
use super::reply::{self, Refusal, Response};
use crate::dispatcher::Dispatcher;
use crate::tools::DELETE_FILE;

pub(super) const PREFIX: &str = "/files/";

/// A transfer does not wait for its session's turn, so it works while a cell runs.
pub(super) async fn answer(
    dispatcher: &Dispatcher,
    request: Request<Incoming>,
    limit: Limit,
) -> Result<Response, Refusal> {
    let method = request.method().clone();
    let tool = match method {
        Method::GET | Method::HEAD => "download_file",
        Method::POST | Method::PUT => "upload_file",
        Method::DELETE => DELETE_FILE,
        _ => {
            let allowed = "GET, HEAD, POST, PUT, DELETE";
            let refusal = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("Use {allowed}."));
            return Err(refusal.with(ALLOW, allowed));
        }
    };
    let (path, handle) = target(request.uri())?;
    let relpath = path.clone();
    let transfer = |session: Session| async move {
        match method {
            Method::GET => download(&session, &path, None).await,
            Method::HEAD => download(&session, &path, Some(0)).await,
            Method::DELETE => {
                session.remove_file(&path).await?;
                Ok(reply::json(&json!({"relpath": path, "deleted": true})))
            }
            _ => upload(&session, &path, request, limit).await,
        }
    };
    dispatcher.transfer(tool, &relpath, &handle, transfer).await
}

/// The path and the session's handle.
fn target(uri: &Uri) -> Result<(String, String), Refusal> {
    let bad = |message: String| Refusal::new(StatusCode::BAD_REQUEST, message);
    let path = percent_decode_str(&uri.path()[PREFIX.len()..]).decode_utf8().ok();
    let path = path.filter(|path| !path.is_empty() && path.len() <= 4096 && !path.contains('\0'));
    let path = path.ok_or_else(|| {
        bad("After /files/, give a path in /app: up to 4096 bytes of UTF-8, percent-encoded."
            .into())
    })?;
    let mut handle = None;
    // A misspelt name must not send the request to the default session.
    for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        if name != "session" || handle.replace(value).is_some() {
            return Err(bad(format!("Unexpected `{name:.200}` in the query. Give one `session`.")));
        }
    }
    Ok((path.into_owned(), handle.unwrap_or_default().into_owned()))
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        match denial.wait {
            Some(seconds) => Self::new(StatusCode::TOO_MANY_REQUESTS, denial).retry_after(seconds),
            None => Self::new(StatusCode::FORBIDDEN, denial),
        }
    }
}

async fn upload(
    session: &Session,
    path: &str,
    request: Request<Incoming>,
    limit: Limit,
) -> Result<Response, Refusal> {
    let media_type = request.headers().get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    if media_type.is_some_and(|it| it.to_ascii_lowercase().starts_with(b"multipart/form-data")) {
        let message = "Send the file itself as the body, not a form: `curl --data-binary @FILE`.";
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let senders_fault = OnceLock::new();
    let pieces = body::pieces(request.into_body(), limit)?
        .map_err(|refusal| io::Error::other(senders_fault.get_or_init(|| refusal).message.clone()));
    let uploaded = session.upload(path, StreamReader::new(pin!(pieces))).await;
    match senders_fault.get() {
        Some(refusal) => Err(refusal.clone()),
        None => Ok(reply::json(&json!({"relpath": path, "bytes": uploaded?}))),
    }
}

async fn download(session: &Session, path: &str, length: Option<u64>) -> Result<Response, Refusal> {
    let download = session.download(path, 0, length).await?;
    let size = download.info.size;
    // An error cuts the connection short of the announced length, which every client notices.
    let frames = stream::try_unfold(download, |mut download| async {
        let bytes = download.next().await.map_err(io::Error::other)?;
        Ok(bytes.map(|bytes| (Frame::data(Bytes::from(bytes)), download)))
    });
    let media_type = mime_guess::from_path(path).first_raw().unwrap_or("application/octet-stream");
    hyper::Response::builder()
        .header(CONTENT_TYPE, media_type)
        .header(CONTENT_LENGTH, size)
        .header(CONTENT_DISPOSITION, attachment(path))
        .header(CONTENT_SECURITY_POLICY, "sandbox")
        .body(StreamBody::new(frames).boxed_unsync())
        .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}

/// As in RFC 6266: a plain name for all, and the true one beside it if they differ.
fn attachment(path: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    let name = path.rsplit('/').next().unwrap_or(path);
    let is_plain = |each: char| matches!(each, ' '..='~') && !"\"\\%;".contains(each);
    let plain = name.replace(|each| !is_plain(each), "_");
    if plain == name {
        return format!("attachment; filename=\"{name}\"");
    }
    let exact = utf8_percent_encode(name, ESCAPED);
    format!("attachment; filename=\"{plain}\"; filename*=UTF-8''{exact}")
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match (&error, error.reason()) {
            (Error::UnknownSession { .. }, _) | (_, Some(Reason::FileNotFound)) => {
                StatusCode::NOT_FOUND
            }
            (Error::Lost(_) | Error::Expired { .. } | Error::BranchLost(_), _) => StatusCode::GONE,
            (_, Some(Reason::NotAFile)) => StatusCode::BAD_REQUEST,
            (_, Some(Reason::OutsideWorkspace)) => StatusCode::FORBIDDEN,
            (_, Some(Reason::Limit)) => StatusCode::SERVICE_UNAVAILABLE,
            (_, Some(_)) => StatusCode::CONFLICT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}
