//! Where a notebook's code runs: in the caller's session, or on a Jupyter server's kernel.

use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures::FutureExt;
use serde_json::{Value, json};
use takeback_notebook::Event;
use takeback_notebook::live::{Ending, KernelInfo, RemoteKernel};
use takeback_policy::Outcome;
use takeback_wire::{Cell, OnError};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::sandbox_tools::{Python, note_cell};
use crate::jupyter::checkpoints::{self, CellKeys, Rewound};
use crate::jupyter::{self, Extras, IMPLEMENTATION, REWIND_REQUEST, cells};
use crate::magic::Magic;
use crate::tools::Call;

pub(super) enum Runner {
    Session,
    Remote(Box<Remote>),
}

pub(super) struct Remote {
    kernel: RemoteKernel,
    spec: Option<String>,
    is_takeback: bool,
    /// It was found free, and nothing has been sent to it since.
    is_ready: bool,
}

/// What one tool call brings to its cells.
pub(super) struct Context {
    pub call: Call,
    pub cancelled: CancellationToken,
    /// By `interrupt_cell`. A session's cell hears of this and of `new_timeouts` by itself.
    pub interrupted: CancellationToken,
    pub timeout: Duration,
    pub new_timeouts: watch::Receiver<Duration>,
    pub on_error: OnError,
}

impl Runner {
    pub(super) fn remote(kernel: RemoteKernel) -> Self {
        Self::Remote(Box::new(Remote { kernel, spec: None, is_takeback: false, is_ready: false }))
    }

    /// Keeps to the same kernel when a person renames the notebook.
    pub(super) fn follow(&mut self, path: &str) {
        if let Self::Remote(remote) = self {
            remote.kernel.follow(path);
        }
    }

    /// The kernel's name, and a note if it is not ours. This starts no kernel.
    pub(super) async fn describe(&self, metadata: &Value) -> anyhow::Result<(String, Vec<String>)> {
        let Self::Remote(remote) = self else {
            return Ok((spec_name(metadata).unwrap_or("python3").to_owned(), Vec::new()));
        };
        let (name, spec) = remote.kernel.spec(spec_name(metadata)).await?;
        let is_foreign = spec["metadata"].get(IMPLEMENTATION).is_none();
        let notes = is_foreign.then(|| foreign_kernel(&name)).into_iter().collect();
        Ok((name, notes))
    }

    /// Waits until the kernel can run this notebook's code, and returns its `language_info`.
    pub(super) async fn prepare(
        &mut self,
        context: &Context,
        metadata: &Value,
        notes: &mut Vec<String>,
    ) -> anyhow::Result<Value> {
        let Self::Remote(remote) = self else {
            let named = [&metadata["kernelspec"]["language"], &metadata["language_info"]["name"]];
            let mut named = named.into_iter().filter_map(Value::as_str);
            let language = named.find(|name| !name.is_empty()).unwrap_or("python");
            ensure!(
                language.to_lowercase().contains("python"),
                "This notebook's language is {language:.50}, and the sandbox runs Python. With --jupyter-url it runs on its own kernel."
            );
            let started = context.unless_cancelled(context.call.session.started()).await??;
            return Ok(jupyter::language_info(&started.python_version));
        };
        ensure!(
            context.on_error != OnError::RollbackFiles,
            "Files cannot be taken back on a Jupyter server. Nothing was run: use on_error=\"rollback\"."
        );
        remote.spec = spec_name(metadata).map(Into::into);
        let info = remote.ready(context, notes).await?;
        if !remote.is_takeback {
            let note = foreign_kernel(&info.name);
            ensure!(
                context.on_error == OnError::Keep,
                "{note} Nothing was run: leave out on_error=\"rollback\"."
            );
            notes.push(note);
        }
        Ok(info.language_info)
    }

    pub(super) async fn rewind(
        &mut self,
        context: &Context,
        keys: &[String],
    ) -> anyhow::Result<Rewound> {
        match self {
            Self::Session => Ok(checkpoints::rewind(&context.call.session, keys).await?),
            Self::Remote(remote) if remote.is_takeback => {
                let reply = remote.kernel.ask(REWIND_REQUEST, json!({"keys": keys})).await?;
                Ok(serde_json::from_value(reply.clone())
                    .with_context(|| format!("The kernel did not go back: {}", reply["evalue"]))?)
            }
            Self::Remote(remote) => {
                remote.is_ready = false;
                remote.kernel.restart().await?;
                Ok(Rewound { index: checkpoints::last_at_top(keys), notes: Vec::new() })
            }
        }
    }

    /// Runs one cell, and says what went wrong with it, if anything did.
    pub(super) async fn run(
        &mut self,
        context: &Context,
        code: &str,
        step: CellKeys,
        notes: &mut Vec<String>,
        mut record: impl FnMut(Event),
    ) -> anyhow::Result<Option<String>> {
        if let Some(magic) = Magic::parse(code) {
            let ticket = context.unless_cancelled(context.call.admit(&magic)).await??;
            let ran = match self {
                Self::Remote(remote) => remote.run(context, code, step, notes, record).await,
                Self::Session => {
                    cells::run_magic(&context.call.session, code, &magic, Some(step), record)
                        .await
                        .map_err(Into::into)
                }
            };
            ticket.finish(if matches!(ran, Ok(None)) { Outcome::Ok } else { Outcome::Error });
            return ran;
        }
        if let Self::Remote(remote) = self {
            return remote.run(context, code, step, notes, record).await;
        }
        let (timeout, on_error) = (Some(context.timeout), context.on_error);
        let cell = Cell { code: code.into(), timeout, on_error, rich: true, ..Cell::default() };
        let run = cells::run(&context.call.session, cell, Some(step), drop, &mut record);
        let Some(outcome) = context.cancelled.run_until_cancelled(run).await.transpose()? else {
            record(Event::failure("Cancelled", "the cell was stopped"));
            return Ok(Some("Cancelled.".into()));
        };
        notes.extend(outcome.notes.iter().cloned());
        Ok(cells::what_went_wrong(&outcome))
    }
}

impl Remote {
    async fn ready(
        &mut self,
        context: &Context,
        notes: &mut Vec<String>,
    ) -> anyhow::Result<KernelInfo> {
        let info = context
            .unless_cancelled(self.kernel.ready(self.spec.as_deref(), context.timeout))
            .await??;
        if info.is_replaced {
            notes.push("The kernel was restarted or changed since your last cell, so earlier variables are gone.".into());
        }
        (self.is_takeback, self.is_ready) = (info.implementation == IMPLEMENTATION, true);
        Ok(info)
    }

    async fn run(
        &mut self,
        context: &Context,
        code: &str,
        step: CellKeys,
        notes: &mut Vec<String>,
        mut record: impl FnMut(Event),
    ) -> anyhow::Result<Option<String>> {
        // The person may have started a cell, or changed kernels, since the last one of this call.
        if !self.is_ready {
            self.ready(context, notes).await?;
        }
        self.is_ready = false;
        note_cell(&context.call.session, Python::Notebook);
        let extras = Extras { rollback: context.on_error == OnError::Rollback, step: Some(step) };
        let metadata = if self.is_takeback { json!({IMPLEMENTATION: extras}) } else { json!({}) };
        let mut raised = None;
        let watch = |event: Event| {
            match &event {
                Event::Stream { text, .. } => {
                    let last_line = text.trim_end().rsplit(['\n', '\r']).next().unwrap_or_default();
                    (context.call.report)(&format!("{last_line:.200}"));
                }
                Event::Error { ename, evalue, .. } => raised = Some(format!("{ename}: {evalue}")),
                _ => {}
            }
            record(event);
        };
        let (timeout, new_timeouts) = (context.timeout, context.new_timeouts.clone());
        let stopped = context.unless_cancelled(std::future::pending::<()>()).map(drop);
        let ran =
            self.kernel.execute(code, metadata, timeout, new_timeouts, stopped, watch).await?;
        if ran.reconnected {
            notes.push("The connection dropped and was restored while the cell ran, so some output may be missing.".into());
        }
        let why = if context.cancelled.is_cancelled() {
            "Cancelled".to_owned()
        } else if context.interrupted.is_cancelled() {
            "interrupt_cell was called".to_owned()
        } else if context.new_timeouts.has_changed().unwrap_or(false) {
            "The new timeout passed".to_owned()
        } else {
            format!("Timed out after {} s", timeout.as_secs_f64())
        };
        let (name, message) = match ran.ending {
            Ending::Succeeded => return Ok(None),
            Ending::Raised => return Ok(Some(raised.unwrap_or_else(|| "The cell failed.".into()))),
            Ending::Interrupted => return Ok(Some(format!("{why}, so the cell was interrupted."))),
            Ending::WouldNotStop => ("Timeout", format!("{why}. The cell ignored the interrupt and is still running. Restart the kernel in JupyterLab.")),
            Ending::KernelDied => ("DeadKernel", "The kernel died or was restarted, so all its variables are lost.".into()),
            Ending::Unseen => ("Disconnected", "The cell ended while the connection was down, so its result is unknown. It was not run again.".into()),
        };
        record(Event::failure(name, &message));
        Ok(Some(message))
    }
}

impl Context {
    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        let work = self.cancelled.run_until_cancelled(self.interrupted.run_until_cancelled(work));
        let done = work.await.context("Cancelled before the cell ran.")?;
        done.context("Not run: interrupt_cell stopped the cell before it began.")
    }
}

fn spec_name(metadata: &Value) -> Option<&str> {
    metadata["kernelspec"]["name"].as_str().filter(|name| !name.is_empty())
}

fn foreign_kernel(name: &str) -> String {
    format!(
        "The notebook's kernel ({name:.100}) is not takeback's, so it has no sandbox and no undo."
    )
}
