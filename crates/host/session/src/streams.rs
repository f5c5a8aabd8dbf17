//! Serves the streams that a guest opens.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use takeback_sandbox::network::Network;
use takeback_shared::lock;
use takeback_wire::{
    Header, Level, LogLine, MAX_STREAMS, Receiver, SetAsideFolder, Stream, StreamKind, set_aside,
};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::notes::Notes;

const MAX_LOG_LINES: u32 = 200;
const LOG_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Streams {
    sandbox: String,
    network: Option<Arc<Network>>,
    notes: Notes,
    /// Locked while copies arrive, so that a guest can keep only one thread busy.
    set_aside: tokio::sync::Mutex<SetAsideFolder>,
    /// When this period of the log began, and how many lines have come in it.
    logged: Mutex<(Instant, u32)>,
}

impl Streams {
    pub(crate) fn new(
        sandbox: String,
        network: Option<Arc<Network>>,
        notes: Notes,
        set_aside: SetAsideFolder,
    ) -> Arc<Self> {
        let logged = Mutex::new((Instant::now(), 0));
        Arc::new(Self { sandbox, network, notes, set_aside: set_aside.into(), logged })
    }

    pub(crate) async fn serve(self: Arc<Self>, mut streams: mpsc::UnboundedReceiver<Stream>) {
        // Dropped with the link, which closes every connection that the sandbox had.
        let mut serving = JoinSet::new();
        while let Some(stream) = streams.recv().await {
            while serving.try_join_next().is_some() {}
            if serving.len() < 2 * MAX_STREAMS {
                serving.spawn(self.clone().serve_one(stream));
            }
        }
    }

    async fn serve_one(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        let Header { kind, branch, cell } = Receiver(&mut stream).receive_small().await?;
        match kind {
            StreamKind::Network => {
                tracing::trace!(sandbox = self.sandbox, branch, cell, "A connection");
                if let Some(network) = &self.network {
                    network.serve(stream, |note| self.notes.add(branch, &note)).await;
                }
                Ok(())
            }
            StreamKind::SetAside => {
                let turn = self.set_aside.lock().await;
                let SetAsideFolder::Host(home) = turn.clone() else { return Ok(()) };
                let runtime = tokio::runtime::Handle::current();
                tokio::task::spawn_blocking(move || set_aside::receive(&runtime, stream, &home))
                    .await?
            }
            StreamKind::Log => loop {
                self.log(Receiver(&mut stream).receive_small().await?);
            },
        }
    }

    fn log(&self, LogLine { level, text }: LogLine) {
        let (began, count) = &mut *lock(&self.logged);
        if began.elapsed() > LOG_PERIOD {
            (*began, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        let sandbox = &self.sandbox;
        if *count == MAX_LOG_LINES + 1 {
            tracing::warn!("Sandbox {sandbox} logs too much, so some of its lines are left out");
        } else if *count <= MAX_LOG_LINES {
            let text = one_line(&text);
            match level {
                Level::Debug => tracing::debug!("Sandbox {sandbox}: {text}"),
                Level::Info => tracing::info!("Sandbox {sandbox}: {text}"),
                Level::Warning => tracing::warn!("Sandbox {sandbox}: {text}"),
            }
        }
    }
}

/// A line break must not let a guest forge a line of our log.
pub(crate) fn one_line(text: &str) -> String {
    let text = text.chars().take(LogLine::MAX_CHARACTERS);
    text.map(|each| if each.is_control() { ' ' } else { each }).collect()
}
