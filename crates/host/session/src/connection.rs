//! The link to one guest: its version, its channels, and whether it still answers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use takeback_wire::{Channel, Event, Hello, Link, MAX_STREAMS, Request, VERSION, clock};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio_util::task::TaskTracker;

use crate::error::{Error, Result};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// A back end may still be fetching an image.
const HELLO_TIMEOUT: Duration = Duration::from_secs(1800);

pub(crate) struct Connection {
    link: Link,
    heartbeat_timeout: Duration,
    /// One at a time serves all who wait. It outlasts a cancelled call, or a client that gives up
    /// sooner than we do would never be rid of a stuck guest.
    heartbeat: Mutex<Option<BoxFuture<'static, io::Result<Event<()>>>>>,
    permits: Arc<Semaphore>,
    cancellations: TaskTracker,
}

impl Connection {
    /// Refuses a guest that speaks another version of the wire.
    pub(crate) async fn greet(link: Link, heartbeat_timeout: Duration) -> Result<Self> {
        let hello = async {
            let mut channel = ask(&link, &Request::Hello(Hello { version: VERSION })).await?;
            clock::timeout(HELLO_TIMEOUT, channel.receiver.receive_small::<Hello>()).await?
        };
        let guest = match hello.await {
            Ok(hello) => hello.version,
            // Version 0 closes a channel whose request it does not know, and keeps the link.
            Err(error)
                if error.kind() == io::ErrorKind::UnexpectedEof && link.open().await.is_ok() =>
            {
                0
            }
            Err(error) => return Err(Error::no_answer(&error)),
        };
        if guest != VERSION {
            return Err(Error::OtherVersion { guest });
        }
        let (permits, cancellations) = (Arc::new(Semaphore::new(MAX_STREAMS)), TaskTracker::new());
        // Only a closed tracker can be waited for, and it still takes tasks.
        cancellations.close();
        Ok(Self { link, heartbeat_timeout, heartbeat: Mutex::new(None), permits, cancellations })
    }

    /// Keep the permit for as long as the channel.
    pub(crate) async fn open(&self) -> io::Result<(Channel, OwnedSemaphorePermit)> {
        self.while_alive(async {
            // A call must not overtake the cancellation of the one before it.
            self.cancellations.wait().await;
            let permit = self.permits.clone().acquire_owned().await.map_err(io::Error::other)?;
            Ok((Channel::new(self.link.open().await?), permit))
        })
        .await
    }

    /// Waits for as long as it takes, provided that the guest answers heartbeats.
    pub(crate) async fn while_alive<T>(
        &self,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        tokio::select! {
            biased;
            done = work => done,
            () = self.falls_silent() => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    /// Runs in the background, ahead of any channel that is opened later.
    pub(crate) fn cancel(&self, work: impl Future<Output = io::Result<()>> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.cancellations.spawn_on(clock::timeout(self.heartbeat_timeout, work), &runtime);
        }
    }

    /// Whether a request is under way.
    pub(crate) fn is_busy(&self) -> bool {
        self.permits.available_permits() < MAX_STREAMS
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.link.is_closed()
    }

    pub(crate) fn close(&self) {
        self.permits.close();
    }

    async fn falls_silent(&self) {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            let Ok(mut pending) = self.heartbeat.try_lock() else { continue };
            let (link, limit) = (self.link.clone(), self.heartbeat_timeout);
            let heartbeat = async move {
                let answer =
                    async { ask(&link, &Request::Heartbeat).await?.receiver.receive_small().await };
                clock::timeout(limit, answer).await?
            };
            let answer = pending.get_or_insert_with(|| Box::pin(heartbeat)).await;
            *pending = None;
            // A link that has ended is for the waiting request to find.
            if answer.is_err() && !self.has_ended() {
                return;
            }
        }
    }
}

async fn ask(link: &Link, request: &Request) -> io::Result<Channel> {
    let mut channel = Channel::new(link.open().await?);
    channel.sender.send(request, &[]).await?;
    Ok(channel)
}
