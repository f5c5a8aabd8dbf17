//! One channel to a session's sandbox. A failure on it is the loss of that sandbox.

use std::io;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use takeback_wire::{Channel, Event, Request};
use tokio::sync::OwnedSemaphorePermit;

use crate::error::{Error, Result};
use crate::sandbox::Sandbox;
use crate::slot::Slot;

pub(crate) struct Exchange {
    pub sandbox: Arc<Sandbox>,
    /// None once it has been handed to a cancellation.
    channel: Option<(Channel, OwnedSemaphorePermit)>,
    slot: Arc<Slot>,
    /// Whether its errors are kept from the agent.
    is_background: bool,
}

impl Exchange {
    pub(crate) async fn open(
        slot: Arc<Slot>,
        sandbox: Arc<Sandbox>,
        is_background: bool,
    ) -> Result<Self> {
        match sandbox.connection.open().await {
            Ok(channel) => Ok(Self { sandbox, channel: Some(channel), slot, is_background }),
            Err(error) => Err(lose(&slot, &sandbox, &error, is_background).await),
        }
    }

    /// Holds a request back, to go in one write with the next.
    pub(crate) fn queue(&mut self, request: &Request) -> Result<()> {
        let (channel, _) = self.channel.as_mut().ok_or_else(Error::closed)?;
        channel.sender.queue(request).map_err(Error::too_large)
    }

    /// A guest that refuses stops reading, so after a failure here, read its answer.
    pub(crate) async fn send(&mut self, message: &impl Serialize, blob: &[u8]) -> io::Result<()> {
        let (channel, _) = self.channel.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        self.sandbox.connection.while_alive(channel.sender.send(message, blob)).await
    }

    pub(crate) async fn ask(&mut self, request: &Request) -> Result<()> {
        let sent = self.send(request, &[]).await;
        self.check(sent).await
    }

    /// For a request that has no answer. It returns once the guest has acted on it.
    pub(crate) async fn tell(mut self, request: &Request) -> Result<()> {
        let (channel, _) = self.channel.as_mut().ok_or_else(Error::closed)?;
        let told = self.sandbox.connection.while_alive(send_last(channel, request)).await;
        self.check(told).await.map_err(Error::beside_running_cell)
    }

    /// Not safe to cancel and call again.
    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        self.receive_or(std::future::pending).await
    }

    /// As [`Self::receive`], and sends each request that `meanwhile` gives.
    pub(crate) async fn receive_or<T: DeserializeOwned, F: Future<Output = Request>>(
        &mut self,
        meanwhile: impl Fn() -> F,
    ) -> Result<(T, Vec<u8>)> {
        let (Channel { sender, receiver }, _) = self.channel.as_mut().ok_or_else(Error::closed)?;
        let sending = async {
            while sender.send(&meanwhile().await, &[]).await.is_ok() {}
            std::future::pending().await
        };
        let receiving = async {
            tokio::select! {
                biased;
                message = receiver.receive() => message,
                never = sending => never,
            }
        };
        let received = self.sandbox.connection.while_alive(receiving).await;
        self.check(received).await
    }

    /// For a request that is no job.
    pub(crate) async fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.receive::<Event<T>>().await?.0 {
            Event::Answer(answer) => Ok(answer),
            Event::Refused(refusal) => Err(Error::Refused(refusal.into())),
            _ => {
                self.check(Err(io::Error::new(io::ErrorKind::InvalidData, "it is no answer"))).await
            }
        }
    }

    /// Closing wakes the guest, so it waits until the tasks that send the reply have had their turn.
    pub(crate) fn close_after_reply(&mut self) {
        let channel = self.channel.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                tokio::task::yield_now().await;
                drop(channel);
            });
        }
    }

    /// Sends a last request in the background, and waits there until the guest has acted on it.
    pub(crate) fn close_with(&mut self, request: Request) {
        let Some((mut channel, permit)) = self.channel.take() else { return };
        self.sandbox.connection.cancel(async move {
            let _permit = permit;
            send_last(&mut channel, &request).await
        });
    }

    async fn check<T>(&mut self, result: io::Result<T>) -> Result<T> {
        match result {
            Ok(value) => Ok(value),
            Err(error) => Err(lose(&self.slot, &self.sandbox, &error, self.is_background).await),
        }
    }
}

async fn send_last(channel: &mut Channel, request: &Request) -> io::Result<()> {
    channel.sender.send(request, &[]).await?;
    channel.sender.close().await?;
    channel.receiver.drain().await
}

async fn lose(slot: &Slot, sandbox: &Sandbox, cause: &io::Error, is_background: bool) -> Error {
    let error = slot.lose(sandbox, cause).await;
    if !is_background {
        // This call reports it, so the next one need not.
        let _ = slot.report_loss();
    }
    error
}
