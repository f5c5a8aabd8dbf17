//! Answers Jupyter's requests from a session.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use takeback_notebook::Event;
use takeback_notebook::kernel::{Engine, Message, Publisher};
use takeback_session::Session;
use takeback_wire::{Call, Cell, OnError, Place, Point};
use tokio::sync::{Mutex, Notify, oneshot};

use super::history::History;
use super::{Extras, IMPLEMENTATION, REWIND_REQUEST, cells, checkpoints, language_info};
use crate::code::check_size;
use crate::magic::Magic;

/// A display of this type is an item of the reply's `payload`. See `takeback_jupyter/payloads.py`.
const PAYLOAD: &str = "application/vnd.takeback.payload+json";
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct SessionEngine {
    session: Session,
    interrupted: Notify,
    history: Mutex<History>,
    /// The notebook's folder is not the workspace, and no cell has said so yet.
    is_folder_withheld: AtomicBool,
}

#[derive(Deserialize)]
struct Execute {
    code: String,
    #[serde(default)]
    silent: bool,
    store_history: Option<bool>,
    user_expressions: Option<serde_json::Map<String, Value>>,
}

/// What a reply needs from a cell's events.
#[derive(Default)]
struct Seen {
    execution_count: Option<u64>,
    error: Option<Value>,
    payload: Vec<Value>,
    result: Option<String>,
}

impl SessionEngine {
    pub(crate) fn new(session: Session, is_folder_withheld: bool) -> Self {
        let is_folder_withheld = is_folder_withheld.into();
        Self { session, interrupted: Notify::new(), history: Mutex::default(), is_folder_withheld }
    }

    async fn kernel_info(&self) -> Value {
        // A first start may be installing packages, and front ends give up on a silent kernel.
        let started = tokio::time::timeout(Duration::from_secs(8), self.session.started()).await;
        let version = started
            .ok()
            .and_then(Result::ok)
            .map_or_else(|| "3".into(), |started| started.python_version);
        json!({
            "implementation": IMPLEMENTATION,
            "implementation_version": env!("CARGO_PKG_VERSION"),
            "language_info": language_info(&version),
            "banner": format!("Python {version} on takeback. A crash costs one cell, and %undo takes back the last one."),
            "help_links": [],
            "debugger": false,
        })
    }

    async fn execute(&self, request: &Message, publisher: &Publisher) -> anyhow::Result<Value> {
        let Execute { code, silent, store_history, user_expressions } =
            Execute::deserialize(&request.content)?;
        let store_history = !silent && store_history != Some(false);
        let mut seen = Seen::default();
        let mut emit = |event| {
            if let Some(event) = seen
                .see(event)
                .filter(|event| !silent || !matches!(event, Event::ExecuteInput { .. }))
            {
                publisher.emit(&event);
            }
        };
        let cell =
            Cell { code: code.clone(), rich: true, silent, store_history, ..Cell::default() };
        if !code.trim().is_empty()
            && let Err(error) = self.run(cell, &request.metadata, &mut emit).await
        {
            emit(Event::failure("KernelError", &format!("{error:#}")));
        }
        if store_history && !code.trim().is_empty() {
            self.history.lock().await.add(&code, seen.result);
        }
        let execution_count = match seen.execution_count {
            Some(number) => number,
            None if seen.error.is_some() => 0,
            None => self.session.history(false).await?.cells.into(),
        };
        let mut reply =
            match (seen.error, user_expressions.filter(|expressions| !expressions.is_empty())) {
                (Some(error), _) => error,
                (None, None) => json!({"user_expressions": {}}),
                (None, Some(expressions)) => {
                    let values = self.look("evaluate", json!({"expressions": expressions})).await;
                    json!({"user_expressions": values.unwrap_or_else(|_| json!({}))})
                }
            };
        reply["execution_count"] = json!(execution_count);
        reply["payload"] = json!(seen.payload);
        Ok(reply)
    }

    async fn run(
        &self,
        mut cell: Cell,
        metadata: &Value,
        mut emit: impl FnMut(Event),
    ) -> anyhow::Result<()> {
        check_size(&cell.code)?;
        let Extras { rollback, step } =
            Extras::deserialize(&metadata[IMPLEMENTATION]).unwrap_or_default();
        if let Some(magic) = Magic::parse(&cell.code) {
            cells::run_magic(&self.session, &cell.code, &magic, step, emit).await?;
            return Ok(());
        }
        cell.on_error = if rollback { OnError::Rollback } else { OnError::Keep };
        let is_seen = cell.store_history;
        let (hand_over, interrupter) = oneshot::channel();
        // Made first, so that an interrupt counts even while the sandbox is starting.
        let mut interrupted = Box::pin(self.interrupted.notified());
        let pass_on_interrupts = async {
            if let Ok::<takeback_session::Interrupter, _>(interrupter) = interrupter.await {
                loop {
                    interrupted.await;
                    interrupted = Box::pin(self.interrupted.notified());
                    interrupter.interrupt();
                }
            }
            std::future::pending::<std::convert::Infallible>().await
        };
        let outcome = tokio::select! {
            outcome = cells::run(&self.session, cell, step, |interrupter| drop(hand_over.send(interrupter)), &mut emit) => outcome?,
            never = pass_on_interrupts => match never {},
        };
        let mut notes = outcome.notes;
        if is_seen && self.is_folder_withheld.swap(false, Ordering::Relaxed) {
            let workspace = self.session.host_workspace().await?.unwrap_or_else(|| "/app".into());
            notes.push(format!(
                "This notebook's folder is or holds your home folder, which is not shared with cells. \
                 They work in {}. To give them the files beside the notebook, move it to a folder below.",
                workspace.display()
            ));
        }
        notes.iter().for_each(|note| {
            emit(Event::Stream { name: "stderr".into(), text: format!("Note: {note}\n") })
        });
        Ok(())
    }

    /// In a throw-away copy, so that a slow or crashing property costs nothing.
    async fn look(&self, function: &str, arguments: Value) -> anyhow::Result<Value> {
        let call = Call {
            function: format!("takeback_jupyter.{function}"),
            arguments,
            timeout: LOOK_TIMEOUT,
            place: Place::Look(Point::Present),
        };
        let value = self.session.call(call).await?.0.into_value()?;
        anyhow::ensure!(value.is_object(), "the sandbox's answer makes no sense");
        Ok(value)
    }

    async fn rewind(&self, content: &Value) -> anyhow::Result<Value> {
        Ok(json!(checkpoints::rewind(&self.session, &Vec::deserialize(&content["keys"])?).await?))
    }
}

impl Engine for SessionEngine {
    async fn answer(&self, request: &Message, publisher: &Publisher) -> Option<Value> {
        let content = &request.content;
        let at_cursor = || json!({"code": content["code"], "cursor": content["cursor_pos"]});
        let reply = match request.message_type.as_str() {
            "kernel_info_request" => Ok(self.kernel_info().await),
            "execute_request" => self.execute(request, publisher).await,
            "complete_request" => self.look("complete", at_cursor()).await,
            "inspect_request" => {
                let mut arguments = at_cursor();
                arguments["detail"] = json!(u8::from(content["detail_level"] == 1));
                self.look("inspect", arguments).await
            }
            "is_complete_request" => {
                let verdict = self.look("is_complete", json!({"code": content["code"]})).await;
                Ok(verdict.unwrap_or_else(|_| json!({"status": "unknown"})))
            }
            "history_request" => match Deserialize::deserialize(content) {
                Ok(query) => Ok(json!({"history": self.history.lock().await.answer(&query)})),
                Err(error) => Err(error.into()),
            },
            REWIND_REQUEST => self.rewind(content).await,
            _ => return None,
        };
        let mut reply = reply.unwrap_or_else(|error| {
            json!({"status": "error", "ename": "KernelError", "evalue": format!("{error:#}"), "traceback": []})
        });
        if reply.get("status").is_none() {
            reply["status"] = json!("ok");
        }
        Some(reply)
    }

    fn interrupt(&self) {
        self.interrupted.notify_waiters();
    }
}

impl Seen {
    /// Gives the event back, unless it is not one for front ends.
    fn see(&mut self, event: Event) -> Option<Event> {
        match &event {
            Event::ExecuteInput { execution_count, .. } => self.execution_count = *execution_count,
            Event::ExecuteResult { bundle, .. } => {
                self.result = bundle
                    .data
                    .get("text/plain")
                    .and_then(Value::as_str)
                    .map(|text| format!("{text:.1000}"));
            }
            Event::Error { ename, evalue, traceback } => {
                self.error = Some(
                    json!({"status": "error", "ename": ename, "evalue": evalue, "traceback": traceback}),
                );
            }
            Event::DisplayData(bundle) => {
                if let Some(item) = bundle.data.get(PAYLOAD) {
                    self.payload.retain(|other| other["source"] != item["source"]);
                    self.payload.extend(
                        matches!(item["source"].as_str(), Some("page" | "set_next_input"))
                            .then(|| item.clone()),
                    );
                    return None;
                }
            }
            _ => {}
        }
        Some(event)
    }
}
