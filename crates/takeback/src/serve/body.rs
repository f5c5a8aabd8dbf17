//! A request's body, held to a size and a pace.

use std::time::Duration;

use axum::BoxError;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use takeback_wire::size;
use tower_http::timeout::{TimeoutBody, TimeoutError};

use super::refusal::Refusal;

/// The timeout is for this much, and not for any byte, so that a trickle cannot outlast it.
const BLOCK_BYTES: usize = 16 << 10;

pub(super) type Blocks = BoxStream<'static, Result<Bytes, Refusal>>;

#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub bytes: u64,
    /// What to do about a body that is too large.
    pub hint: &'static str,
    /// Only time spent waiting for the sender counts.
    pub timeout: Duration,
}

impl Limit {
    /// A body that announces too large a size is refused before any of it is read.
    pub(super) fn read(self, body: Body) -> Result<Blocks, Refusal> {
        self.check(body.size_hint().lower())?;
        let blocks =
            stream::try_unfold(StreamExt::fuse(body.into_data_stream()), |mut pieces| async {
                let mut block = Vec::new();
                while block.len() < BLOCK_BYTES
                    && let Some(piece) = pieces.try_next().await?
                {
                    block.extend_from_slice(&piece);
                }
                let frame = (!block.is_empty()).then(|| Frame::data(Bytes::from(block)));
                Ok::<_, axum::Error>(frame.map(|frame| (frame, pieces)))
            });
        let mut received = 0;
        let count = move |block: Result<Bytes, BoxError>| {
            let block = block.map_err(|error| self.explain(&error))?;
            received += block.len() as u64;
            self.check(received).map(|()| block)
        };
        let paced = TimeoutBody::new(self.timeout, StreamBody::new(blocks));
        Ok(paced.into_data_stream().map(count).boxed())
    }

    pub(super) fn check(&self, bytes: u64) -> Result<(), Refusal> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let message = format!("The data is over the limit of {}. {}", size(self.bytes), self.hint);
        Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message))
    }

    fn explain(&self, error: &BoxError) -> Refusal {
        if !error.is::<TimeoutError>() {
            return Refusal::bad_request(format!("The body broke off: {error}."));
        }
        let (block, timeout) = (size(BLOCK_BYTES as u64), self.timeout);
        let message =
            format!("The body came too slowly: under {block} in {timeout:?} (--read-timeout).");
        Refusal::new(StatusCode::REQUEST_TIMEOUT, message)
    }
}
