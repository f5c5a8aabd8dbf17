//! The server's end of one request.

use serde::Serialize;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_local};

use super::output::Collector;
use takeback_wire::{Channel, Event, Interrupt, Refusal, Sender};

pub(super) struct Caller {
    sender: Sender,
    interrupts: mpsc::Receiver<Interrupt>,
    listener: JoinHandle<()>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Wish {
    Interrupt,
    Cancel,
}

impl Caller {
    pub(super) fn new(Channel { sender, mut receiver }: Channel) -> Self {
        let (forward, interrupts) = mpsc::channel(1);
        let listener = spawn_local(async move {
            while let Ok((interrupt, _)) = receiver.receive().await {
                let _ = forward.try_send(interrupt);
            }
        });
        Self { sender, interrupts, listener }
    }

    pub(super) async fn wish(&mut self) -> Wish {
        self.interrupts.recv().await.map_or(Wish::Cancel, |_| Wish::Interrupt)
    }

    pub(super) fn has_left(&self) -> bool {
        self.interrupts.is_closed()
    }

    /// A caller that has left is noticed through [`Self::wish`].
    pub(super) async fn tell(&mut self, event: Event<()>) {
        let _ = self.sender.send(&event, &[]).await;
    }

    pub(super) async fn forward(&mut self, collector: &Collector) {
        for output in collector.take_queued() {
            self.tell(Event::Output(output)).await;
        }
    }

    pub(super) async fn refuse(mut self, refusal: Refusal) {
        self.tell(Event::Refused(refusal)).await;
    }

    pub(super) async fn answer(self, result: Result<impl Serialize, Refusal>) {
        self.answer_with_blob(result.map(|answer| (answer, Vec::new()))).await;
    }

    pub(super) async fn answer_with_blob(
        mut self,
        result: Result<(impl Serialize, Vec<u8>), Refusal>,
    ) {
        let sent = match result {
            Ok((answer, blob)) => self.sender.send(&Event::Answer(answer), &blob).await,
            Err(refusal) => return self.refuse(refusal).await,
        };
        if let Err(error) = sent {
            self.refuse(Refusal::other(format!("The answer could not be sent: {error}."))).await;
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.listener.abort();
    }
}
