//! `/files/{relpath}`.

use std::io;
use std::sync::OnceLock;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::Response;
use futures::{TryStreamExt, stream};
use serde_json::{Value, json};
use takeback_session::Session;
use takeback_wire::Uploaded;
use tokio_util::io::StreamReader;

use super::refusal::Refusal;
use super::transfer::{Transfer, attachment, bad_path};
use crate::tools::DELETE_FILE;

pub(super) async fn download(method: Method, transfer: Transfer) -> Result<Response, Refusal> {
    let path = transfer.relpath.as_str();
    let send = |session: Session| async move {
        let download = session.download(path, 0, (method == Method::HEAD).then_some(0)).await?;
        let size = download.info.size;
        let chunks = stream::try_unfold(download, |mut download| async {
            download.next().await.map(|bytes| bytes.map(|bytes| (bytes, download)))
        });
        let kind = mime_guess::from_path(path).first_raw().unwrap_or("application/octet-stream");
        let name = path.rsplit('/').next().unwrap_or(path);
        Ok(attachment(name, kind, size, Body::from_stream(chunks)))
    };
    dispatch("download_file", &transfer, send).await
}

pub(super) async fn upload(
    transfer: Transfer,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>, Refusal> {
    let (path, blocks) = (transfer.relpath.as_str(), transfer.read(&headers, body)?);
    let receive = |session: Session| async move {
        let senders_fault = OnceLock::new();
        let blocks = blocks.map_err(|refusal| {
            io::Error::other(senders_fault.get_or_init(|| refusal).message.clone())
        });
        let uploaded = session.upload(path, StreamReader::new(blocks)).await;
        if let Some(refusal) = senders_fault.into_inner() {
            return Err(refusal);
        }
        let Uploaded { info, set_aside } = uploaded?;
        let mut answer = json!({"relpath": path, "bytes": info.size});
        if let Some(copy) = set_aside {
            answer["set_aside"] = copy.to_string_lossy().into();
        }
        Ok(Json(answer))
    };
    dispatch("upload_file", &transfer, receive).await
}

pub(super) async fn remove(transfer: Transfer) -> Result<StatusCode, Refusal> {
    let path = transfer.relpath.as_str();
    let remove = |session: Session| async move {
        session.remove_file(path).await?;
        Ok(StatusCode::NO_CONTENT)
    };
    dispatch(DELETE_FILE, &transfer, remove).await
}

async fn dispatch<T, Work: Future<Output = Result<T, Refusal>>>(
    tool: &str,
    Transfer { dispatcher, relpath, handle, .. }: &Transfer,
    work: impl FnOnce(Session) -> Work,
) -> Result<T, Refusal> {
    if relpath.is_empty() {
        return Err(bad_path());
    }
    dispatcher.transfer(tool, relpath, None, handle, work).await
}
