//! Sends the supervisor's tracing to the host's log.

use std::fmt::{Debug, Write};
use std::rc::Rc;

use takeback_wire::{Header, Level, LogLine, Sender, StreamKind};
use tokio::sync::mpsc;
use tracing::field::Field;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use crate::uplink::Uplink;

/// Lines that the host is too slow to take are dropped.
const MAX_WAITING_LINES: usize = 100;

pub(crate) fn start(uplink: Rc<Uplink>, debug: bool) {
    let (queue, mut lines) = mpsc::channel(MAX_WAITING_LINES);
    // Ours alone: the multiplexer would trace the sending of each line.
    let level = if debug { tracing::Level::DEBUG } else { tracing::Level::INFO };
    let ours = Targets::new().with_target("takeback", level);
    let subscriber = tracing_subscriber::registry().with(Queue(queue)).with(ours);
    let _ = tracing::subscriber::set_global_default(subscriber);
    tokio::task::spawn_local(async move {
        while let Some(mut line) = lines.recv().await {
            let Ok(stream) = uplink.open(Header::new(StreamKind::Log)).await else { continue };
            let mut sender = Sender::new(stream);
            while sender.send(&line, &[]).await.is_ok()
                && let Some(next) = lines.recv().await
            {
                line = next;
            }
        }
    });
}

struct Queue(mpsc::Sender<LogLine>);

impl<S: tracing::Subscriber> Layer<S> for Queue {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        text.truncate(text.floor_char_boundary(LogLine::MAX_CHARACTERS));
        let level = match *event.metadata().level() {
            tracing::Level::ERROR | tracing::Level::WARN => Level::Warning,
            tracing::Level::INFO => Level::Info,
            _ => Level::Debug,
        };
        let _ = self.0.try_send(LogLine { level, text });
    }
}
