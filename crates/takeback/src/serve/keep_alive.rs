//! Starts the response to a slow tool call before it has an answer.
//!
//! Clients and proxies give up on a response that has not begun. Without a protocol session, rmcp
//! sends nothing until the call's first message, and with no progress token that is its last.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt, stream};

/// A quicker answer goes as plain JSON, with a status of its own.
const PATIENCE: Duration = Duration::from_millis(500);
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(5);
const EVENT_STREAM: &str = "text/event-stream";

/// Dropping the response drops `answer`, which cancels the call.
pub(super) async fn begin_early(
    answer: impl Future<Output = Response> + Send + 'static,
) -> Response {
    let mut answer = answer.boxed();
    if let Ok(response) = tokio::time::timeout(PATIENCE, &mut answer).await {
        return response;
    }
    let comment = || Body::from(":\n\n");
    let parts = stream::unfold(Some(answer), move |answer| async move {
        let mut answer = answer?;
        Some(match tokio::time::timeout(KEEP_ALIVE_EVERY, &mut answer).await {
            Ok(response) => (as_events(response), None),
            Err(_) => (comment(), Some(answer)),
        })
    });
    let parts = stream::iter([comment()]).chain(parts).flat_map(Body::into_data_stream);
    // The second header keeps nginx from holding the stream back.
    let headers = [("content-type", EVENT_STREAM), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(parts)).into_response()
}

/// rmcp writes JSON on one line, so it makes one event as it is.
fn as_events(response: Response) -> Body {
    if response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == EVENT_STREAM) {
        return response.into_body();
    }
    let text = |text: &'static str| stream::iter([Ok(Bytes::from(text))]);
    let json = response.into_body().into_data_stream();
    Body::from_stream(text("data: ").chain(json).chain(text("\n\n")))
}
