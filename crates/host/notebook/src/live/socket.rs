use std::pin::Pin;

use futures::{FutureExt, SinkExt, StreamExt};
use reqwest::Upgraded;
use tokio::sync::{mpsc, watch};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

/// A websocket that is read all the time, so the server's pings are answered between tool calls.
/// Dropping it closes the connection.
pub(super) struct Socket {
    outgoing: mpsc::UnboundedSender<Message>,
    closed: watch::Receiver<Option<Closed>>,
}

#[derive(Debug, Clone)]
pub(super) struct Closed {
    pub(super) code: Option<u16>,
    pub(super) reason: String,
}

impl Socket {
    /// Passes each message's bytes to `receive`. An error from it closes the socket.
    pub(super) fn start<F>(
        stream: WebSocketStream<Upgraded>,
        mut receive: impl FnMut(bytes::Bytes) -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), String>> + Send,
    {
        let (outgoing, mut queue) = mpsc::unbounded_channel();
        let (report, closed) = watch::channel(None);
        let (mut sink, stream) = stream.split();
        let mut stream = stream.peekable();
        let acknowledge = outgoing.downgrade();
        let write = async move {
            while let Some(message) = queue.recv().await {
                // After a failure, the reader finds out why.
                let _ = sink.send(message).await;
            }
            let _ = sink.close().await;
        };
        let read = async move {
            let reason = loop {
                match stream.next().await {
                    Some(Ok(Message::Close(Some(frame)))) => {
                        return Closed {
                            code: Some(frame.code.into()),
                            reason: frame.reason.to_string(),
                        };
                    }
                    Some(Ok(message @ (Message::Binary(_) | Message::Text(_)))) => {
                        if let Err(reason) = receive(message.into_data()).await {
                            break reason;
                        }
                        // The server holds its next small message until TCP has acknowledged this
                        // one, which takes 40 ms unless something goes back with it.
                        if Pin::new(&mut stream).peek().now_or_never().is_none()
                            && let Some(outgoing) = acknowledge.upgrade()
                        {
                            let _ = outgoing.send(Message::Pong(bytes::Bytes::new()));
                        }
                    }
                    Some(Ok(Message::Close(None))) | None => break "the server closed it".into(),
                    Some(Ok(_)) => {}
                    Some(Err(error)) => break error.to_string(),
                }
            };
            Closed { code: None, reason }
        };
        tokio::spawn(async move {
            tokio::select! {
                () = write => {}
                closed = read => drop(report.send(Some(closed))),
            }
        });
        Self { outgoing, closed }
    }

    /// A message that cannot be sent is dropped, and [`Self::closed`] says why.
    pub(super) fn send(&self, message: impl Into<Message>) {
        let _ = self.outgoing.send(message.into());
    }

    pub(super) async fn closed(&self) -> Closed {
        let mut reports = self.closed.clone();
        let closed = reports.wait_for(Option::is_some).await.ok().and_then(|closed| closed.clone());
        closed.unwrap_or_else(|| Closed { code: None, reason: "its reader stopped".into() })
    }
}
