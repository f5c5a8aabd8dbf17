//! Many streams over one, each with flow control of its own.

use std::collections::VecDeque;
use std::io;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncWrite, BufReader, BufWriter};
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

pub type Stream = Compat<yamux::Stream>;

/// How many streams each side may have open. More than both together end the link.
pub const MAX_STREAMS: usize = 250;

#[derive(Clone, Copy)]
pub enum Side {
    Host,
    Guest,
}

/// Opens streams. The link ends when its byte stream does, or when every clone is dropped.
#[derive(Clone)]
pub struct Link(mpsc::UnboundedSender<oneshot::Sender<Stream>>);

impl Link {
    /// Also returns the streams that the other side opens.
    pub fn start(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
        side: Side,
    ) -> (Self, mpsc::UnboundedReceiver<Stream>) {
        let mut config = yamux::Config::default();
        // No window grows past its first size, so a peer can make us hold only this much.
        let streams = 4 * MAX_STREAMS;
        config.set_max_num_streams(streams).set_split_send_size(128 << 10);
        config.set_max_connection_receive_window(Some(streams * yamux::DEFAULT_CREDIT as usize));
        let mode = match side {
            Side::Host => yamux::Mode::Client,
            Side::Guest => yamux::Mode::Server,
        };
        let transport = tokio::io::join(BufReader::new(reader), BufWriter::new(writer)).compat();
        let mut connection = yamux::Connection::new(transport, config, mode);

        let (open, mut requests) = mpsc::unbounded_channel::<oneshot::Sender<Stream>>();
        let (accept, accepted) = mpsc::unbounded_channel();
        let mut waiting = VecDeque::new();
        tokio::spawn(std::future::poll_fn(move |context| {
            while let Poll::Ready(request) = requests.poll_recv(context) {
                let Some(request) = request else { return Poll::Ready(()) };
                waiting.push_back(request);
            }
            while !waiting.is_empty()
                && let Poll::Ready(opened) = connection.poll_new_outbound(context)
            {
                let (Ok(stream), Some(request)) = (opened, waiting.pop_front()) else {
                    return Poll::Ready(());
                };
                let _ = request.send(stream.compat());
            }
            while let Poll::Ready(next) = connection.poll_next_inbound(context) {
                let Some(Ok(stream)) = next else { return Poll::Ready(()) };
                let _ = accept.send(stream.compat());
            }
            Poll::Pending
        }));
        (Self(open), accepted)
    }

    pub async fn open(&self) -> io::Result<Stream> {
        let (request, stream) = oneshot::channel();
        let _ = self.0.send(request);
        stream.await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}
