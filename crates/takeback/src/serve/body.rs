//! A request's body, held to a size and a pace.

use std::time::Duration;

use futures::Stream;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Incoming};
use takeback_wire::size;
use tokio::time::{Instant, timeout};

use super::reply::Refusal;

/// A sender must deliver this much, or all that is left, before the patience runs out.
const STRIDE: u64 = 16 << 10;

#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub bytes: u64,
    /// What to do about a body that is too large.
    pub hint: &'static str,
    /// Only time spent waiting for the sender counts.
    pub patience: Duration,
}

/// A body that announces too large a size is refused before any of it is read.
pub(super) fn pieces(
    body: Incoming,
    limit: Limit,
) -> Result<impl Stream<Item = Result<Bytes, Refusal>>, Refusal> {
    limit.check(body.size_hint().lower())?;
    let reader = Reader { body, limit, received: 0, waited: Duration::ZERO };
    Ok(futures::stream::try_unfold(reader, |mut reader| async {
        Ok(reader.next().await?.map(|bytes| (bytes, reader)))
    }))
}

struct Reader {
    body: Incoming,
    limit: Limit,
    received: u64,
    /// Since the last whole stride.
    waited: Duration,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        let (began, patience) = (Instant::now(), self.limit.patience);
        let frame = timeout(patience.saturating_sub(self.waited), self.body.frame()).await;
        let frame = frame.map_err(|_| {
            let message = format!(
                "The body came too slowly: under {} in {patience:?} (--read-timeout).",
                size(STRIDE)
            );
            Refusal::new(StatusCode::REQUEST_TIMEOUT, message)
        })?;
        let frame = frame.transpose().map_err(|error| {
            Refusal::new(StatusCode::BAD_REQUEST, format!("The body broke off: {error}."))
        })?;
        let Some(bytes) = frame.and_then(|frame| frame.into_data().ok()) else { return Ok(None) };

        let strides = self.received / STRIDE;
        self.received += bytes.len() as u64;
        self.limit.check(self.received)?;
        let has_advanced = self.received / STRIDE > strides;
        self.waited = if has_advanced { Duration::ZERO } else { self.waited + began.elapsed() };
        Ok(Some(bytes))
    }
}

impl Limit {
    fn check(&self, bytes: u64) -> Result<(), Refusal> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let message = format!("The body is over the limit of {}. {}", size(self.bytes), self.hint);
        Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message))
    }
}
