//! A session against guests that no release of ours would be.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde_json::{Value, json};
use takeback_sandbox::{Backend, Guest, LaunchRequest, Launched};
use takeback_session::{Pool, Registry, Spec};
use takeback_wire::{Cell, Channel, Event, Link, Outcome, Request, SetAsideFolder, Side, VERSION};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);

#[tokio::test]
async fn a_guest_of_another_version_is_refused_naming_both() {
    // The first release had no versions, and closes the channel of a request that it does not know.
    for (version, named) in [(Some(VERSION + 1), VERSION + 1), (None, 0)] {
        let error = run_a_cell(Fake { version, ..Fake::default() }).await.unwrap_err();
        let both = format!(
            "The sandbox speaks version {named} of takeback's wire protocol, and this server speaks version {VERSION}, so nothing was run."
        );
        assert!(error.starts_with(&both), "{error}");
    }
}

#[tokio::test]
async fn a_job_may_take_any_time_while_its_guest_answers_heartbeats() {
    let slow = Fake { delay: 3 * HEARTBEAT_TIMEOUT, ..Fake::default() };
    assert_eq!(run_a_cell(slow).await.unwrap().text, "done");
}

#[tokio::test]
async fn a_guest_that_answers_nothing_is_ended() {
    let silent = Fake { delay: Duration::from_secs(3600), has_heartbeat: false, ..Fake::default() };
    let error = run_a_cell(silent).await.unwrap_err();
    assert!(error.contains("stopped answering for longer than --heartbeat-timeout"), "{error}");
}

#[tokio::test]
async fn a_message_that_makes_no_sense_ends_the_sandbox_and_gives_the_cause() {
    let events = vec![json!({"Nonsense": "x".repeat(1 << 20)})];
    let error = run_a_cell(Fake { events, ..Fake::default() }).await.unwrap_err();
    assert!(error.contains("makes no sense: unknown variant `Nonsense`"), "{error}");
    assert!(error.len() < 1000);
}

#[tokio::test]
async fn a_flood_of_notes_is_not_kept() {
    let note = |number| {
        let name = format!("{number}{}", "x".repeat(100_000));
        json!({"Note": {"kind": "cancelled", "result": {"Saved": name}}})
    };
    let flood = Fake { events: (0..50).map(note).collect(), ..Fake::default() };
    let notes = run_a_cell(flood).await.unwrap().notes;
    assert_eq!(notes.len(), 10);
    assert!(notes.iter().all(|note| note.len() <= 32 << 10));
}

async fn run_a_cell(guest: Fake) -> Result<takeback_session::Outcome, String> {
    let spec = Spec {
        workspace: None,
        binds: Vec::new(),
        network: None,
        modules: Default::default(),
        preload: Vec::new(),
        preload_timeout: Duration::MAX,
        heartbeat_timeout: HEARTBEAT_TIMEOUT,
        snapshots: true,
        limits: serde_json::from_value(json!({
            "memory_bytes": 1 << 30, "processes": 100, "output_characters": 1000,
            "undo_steps": 5, "file_history_bytes": 0,
        }))
        .unwrap(),
    };
    let registry = Registry::new(Pool::new(Arc::new(guest), None), spec.into(), 1, None, None);
    let session = registry.session("", Arc::new(|_| ())).unwrap();
    session.execute(Cell::default()).await.map_err(|error| error.to_string())
}

/// Answers each job with `events`, and after `delay` with an outcome.
#[derive(Clone)]
struct Fake {
    version: Option<u32>,
    has_heartbeat: bool,
    events: Vec<Value>,
    delay: Duration,
}

impl Default for Fake {
    fn default() -> Self {
        let version = Some(VERSION);
        Self { version, has_heartbeat: true, events: Vec::new(), delay: Duration::ZERO }
    }
}

impl Backend for Fake {
    fn launch(&self, _: LaunchRequest) -> BoxFuture<'_, anyhow::Result<Launched>> {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let ((reader, writer), guest) = (tokio::io::split(theirs), self.clone());
        let (link, mut streams) = Link::start(reader, writer, Side::Guest);
        tokio::spawn(async move {
            while let Some(stream) = streams.recv().await {
                tokio::spawn(guest.clone().answer(Channel::new(stream)));
            }
        });
        let (reader, writer) = tokio::io::split(ours);
        Box::pin(std::future::ready(Ok(Launched {
            reader: Box::new(reader),
            writer: Box::new(writer),
            guest: Guest {
                home: "/nowhere".into(),
                python: "python".into(),
                workspace: "/app".into(),
                set_aside: SetAsideFolder::Pod("/aside".into()),
                environment: Default::default(),
            },
            host_workspace: None,
            environment: None,
            guard: Box::new(link),
        })))
    }
}

impl Fake {
    async fn answer(self, Channel { mut sender, mut receiver }: Channel) -> std::io::Result<()> {
        match receiver.receive().await?.0 {
            Request::Hello(_) if self.version.is_none() => return Ok(()),
            Request::Hello(_) => sender.send(&json!({"version": self.version}), &[]).await?,
            Request::Heartbeat if self.has_heartbeat => sender.answer(Ok(())).await,
            Request::Boot(_) => {
                sender.answer(Ok(json!({"python_version": "3", "failed_preloads": []}))).await
            }
            Request::Start { .. } => {
                for event in &self.events {
                    sender.send(event, &[]).await?;
                }
                tokio::time::sleep(self.delay).await;
                let outcome = Outcome { text: "done".to_owned(), ..Outcome::default() };
                sender.send(&Event::Answer(outcome), &[]).await?;
            }
            _ => {}
        }
        receiver.drain().await
    }
}
