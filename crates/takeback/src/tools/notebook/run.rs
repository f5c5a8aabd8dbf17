//! The tools that run cells.

use std::sync::{Arc, Mutex, PoisonError};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use takeback_notebook::{Cell, CellType, Change, Error, Event, Intent, Outline, Recorder};

use super::answer::{Answer, OUTPUT_CHARACTERS, output_of, shorten};
use super::edit::{place, slide_type};
use super::open::{NotebookCall, OpenNotebook};
use super::runner::{Context, Runner};
use crate::code::check_size;
use crate::jupyter::checkpoints::{self, CellKeys};
use crate::tools::Seconds;
use crate::tools::core::execute::OnError;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Insert {
    #[serde(default)]
    cell_type: CellType,
    /// The new cell's index, from 0. -1 appends.
    #[serde(default = "end")]
    position: i64,
    #[serde(default)]
    content: String,
    /// slide, subslide, fragment, skip or notes.
    #[serde(default)]
    slideshow_type: Option<String>,
    #[serde(default = "Seconds::of::<120>")]
    timeout: Seconds,
    #[serde(default)]
    on_error: OnError,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Run {
    index: i64,
    #[serde(default = "Seconds::of::<120>")]
    timeout: Seconds,
    #[serde(default)]
    on_error: OnError,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Edit {
    index: i64,
    content: String,
    #[serde(default = "yes")]
    execute: bool,
    #[serde(default = "Seconds::of::<120>")]
    timeout: Seconds,
    #[serde(default)]
    on_error: OnError,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RunAll {
    #[serde(default)]
    from_index: i64,
    /// Seconds for each cell.
    #[serde(default = "Seconds::of::<120>")]
    timeout: Seconds,
    #[serde(default)]
    on_error: OnError,
}

/// Writing text, or code that is not to run yet, need not wait for a cell that runs on.
pub(super) fn runs_a_cell(arguments: &serde_json::Map<String, Value>) -> bool {
    arguments.get("cell_type").is_none_or(|kind| kind == "code")
        && arguments.get("execute").is_none_or(|execute| execute != false)
}

pub(super) async fn insert_and_execute_cell(
    call: NotebookCall,
    arguments: Insert,
) -> anyhow::Result<Answer> {
    let Insert { cell_type, position, content, slideshow_type, timeout, on_error } = arguments;
    check_size(&content)?;
    let mut cell = Cell::new(cell_type, &content);
    cell.set_slide_type(slide_type(slideshow_type.as_deref())?);
    let mut work = Work::new(call, timeout, on_error).await?;
    let index = place(position, work.open().await?.document.cell_count().await?)?;
    let outline = cell.outline();
    work.prepare_for(&outline).await?;
    let change = Change::Insert { index, cell };
    work.open().await?.document.apply(std::slice::from_ref(&change)).await?;
    let above = work.cells_above(&outline).await?;
    work.open().await?.known.record(&change, above.len());
    Ok(work.run_one(&above, &outline).await.with(json!({"position": above.len()})))
}

pub(super) async fn run_cell(
    call: NotebookCall,
    Run { index, timeout, on_error }: Run,
) -> anyhow::Result<Answer> {
    let mut work = Work::new(call, timeout, on_error).await?;
    let cell = work.open().await?.cell(index, Intent::KeepSource).await?;
    work.prepare_for(&cell).await?;
    let above = work.cells_above(&cell).await?;
    Ok(work.run_one(&above, &cell).await.with(json!({"index": index})))
}

pub(super) async fn edit_cell_content(
    call: NotebookCall,
    arguments: Edit,
) -> anyhow::Result<Answer> {
    let Edit { index, content, execute, timeout, on_error } = arguments;
    check_size(&content)?;
    let mut work = Work::new(call, timeout, on_error).await?;
    let mut cell = work.open().await?.cell(index, Intent::DiscardSource).await?;
    if execute {
        work.prepare_for(&cell).await?;
    }
    let expected = std::mem::replace(&mut cell.source, content.clone());
    let change = Change::Source { id: cell.id.clone(), expected, source: content };
    work.open().await?.change(index, change).await?;
    let answer = if execute {
        let above = work.cells_above(&cell).await?;
        work.run_one(&above, &cell).await
    } else {
        not_run(&cell)
    };
    Ok(answer.with(json!({"index": index})))
}

pub(super) async fn run_all_cells(
    call: NotebookCall,
    RunAll { from_index, timeout, on_error }: RunAll,
) -> anyhow::Result<Answer> {
    let mut room = call.host().max_output;
    let mut work = Work::new(call, timeout, on_error).await?;
    let cells = work.open().await?.document.outline().await?;
    let wanted = usize::try_from(from_index).ok().filter(|&index| index < cells.len().max(1));
    let wanted = wanted.ok_or(Error::Index { index: from_index, count: cells.len() })?;
    work.prepare().await?;
    work.open().await?.known.forget_stale_indexes(&cells);
    let keys = checkpoints::keys(&cells);
    let start = work.rewind(&keys[..=wanted]).await?;

    let (mut reports, mut failure) = (Vec::new(), None);
    for (index, cell) in cells.iter().enumerate().skip(start).filter(|(_, cell)| cell.is_code()) {
        (work.context.call.report)(&format!("Running cell {index}"));
        let step = CellKeys { before: keys[index].clone(), after: keys[index + 1].clone() };
        let (ran, error) = work.run(&cell.id, &cell.source, step).await;
        // Together the outputs keep to the limit of one reply, but an error is always shown.
        let length = if error.is_some() { OUTPUT_CHARACTERS } else { room.min(OUTPUT_CHARACTERS) };
        let mut report = output_of(&ran, length);
        room = room.saturating_sub(report["output_text"].as_str().map_or(0, str::len));
        report["index"] = json!(index);
        report["status"] = json!(if error.is_some() { "error" } else { "success" });
        reports.push(report);
        if let Some(error) = error {
            failure =
                Some(stopped_at(index, &cells, &error).with(output_of(&ran, OUTPUT_CHARACTERS)));
            break;
        }
    }
    let answer = failure.unwrap_or_else(|| Answer::success(Value::Null));
    Ok(answer.with(json!({"from_index": start, "cells": reports})).with_notes(work.notes))
}

/// One call's running of cells.
struct Work {
    call: NotebookCall,
    runner: Arc<tokio::sync::Mutex<Runner>>,
    context: Context,
    notes: Vec<String>,
}

impl Work {
    async fn new(
        mut call: NotebookCall,
        timeout: Seconds,
        on_error: OnError,
    ) -> anyhow::Result<Self> {
        let context = Context {
            call: call.call.clone(),
            cancelled: call.cancelled.clone(),
            interrupted: call.call.session.interrupted(),
            timeout: timeout.0,
            new_timeouts: call.call.session.new_timeouts(),
            on_error: on_error.into(),
        };
        let runner = call.notebook().await?.runner.clone();
        Ok(Self { call, runner, context, notes: Vec::new() })
    }

    async fn open(&mut self) -> anyhow::Result<&mut OpenNotebook> {
        self.call.notebook().await
    }

    /// Comes before any change, so that nothing is changed unless a kernel is ready for the cell.
    async fn prepare_for(&mut self, cell: &Outline) -> anyhow::Result<()> {
        if cell.is_code() { self.prepare().await } else { Ok(()) }
    }

    async fn cells_above(&mut self, cell: &Outline) -> anyhow::Result<Vec<Outline>> {
        let mut cells = self.call.document().await?.outline().await?;
        let index = cells.iter().position(|other| other.id == cell.id);
        cells.truncate(index.ok_or_else(|| Error::CellGone(cell.id.clone()))?);
        Ok(cells)
    }

    async fn run_one(mut self, above: &[Outline], cell: &Outline) -> Answer {
        if !cell.is_code() {
            return not_run(cell);
        }
        let keys = CellKeys::below(above, &cell.source);
        let (ran, error) = self.run(&cell.id, &cell.source, keys).await;
        let answer =
            error.map_or_else(|| Answer::success(Value::Null), |error| Answer::error(&error));
        answer.with(output_of(&ran, OUTPUT_CHARACTERS)).with_notes(self.notes)
    }

    async fn prepare(&mut self) -> anyhow::Result<()> {
        let document = self.call.document().await?;
        let metadata = document.info().await?.metadata;
        let mut runner = self.runner.lock().await;
        runner.follow(document.path());
        let language_info = runner.prepare(&self.context, &metadata, &mut self.notes).await?;
        if language_info.is_object() && language_info != metadata["language_info"] {
            let change = Change::Metadata { key: "language_info".into(), value: language_info };
            document.apply(&[change]).await?;
        }
        Ok(())
    }

    /// Goes back to the state before the last of these cells, or as near as can be. Returns the index.
    async fn rewind(&mut self, keys: &[String]) -> anyhow::Result<usize> {
        let rewound = self.runner.lock().await.rewind(&self.context, keys).await?;
        let (wanted, start) = (keys.len() - 1, rewound.index.min(keys.len() - 1));
        if start < wanted {
            self.notes.push(format!("No snapshot matches the cells above cell {wanted} as they are now, so this started from cell {start}."));
        }
        self.notes.extend(rewound.notes);
        Ok(start)
    }

    /// Returns a cell with the outputs, and what went wrong, if anything did.
    async fn run(&mut self, id: &str, code: &str, step: CellKeys) -> (Cell, Option<String>) {
        let mut displays =
            self.open().await.map(|open| std::mem::take(&mut open.displays)).unwrap_or_default();
        let recorder = Mutex::new(Recorder::new(id, std::mem::take(&mut displays)));
        let record = |event| takeback_shared::lock(&recorder).record(event);
        let mut failure = None;
        // As in Jupyter, a blank cell loses its outputs and gets no number.
        if !code.trim().is_empty() {
            let mut runner = self.runner.lock().await;
            let run = runner.run(&self.context, code, step, &mut self.notes, record);
            failure = self.call.showing(&recorder, run).await.unwrap_or_else(|error| {
                record(Event::failure("KernelError", &format!("{error:#}")));
                Some(format!("{error:#}"))
            });
        }
        let (changes, ran) =
            recorder.into_inner().unwrap_or_else(PoisonError::into_inner).finish(&mut displays);
        if let Ok(open) = self.open().await {
            open.displays = displays;
        }
        if let Err(error) = self.call.apply(&changes).await {
            let unsaved = format!("The cell ran, but its output is not in the notebook. {error}");
            failure = Some(
                failure.map_or_else(|| unsaved.clone(), |failure| format!("{failure}\n{unsaved}")),
            );
        }
        (ran, failure.map(|failure| shorten(&failure, OUTPUT_CHARACTERS, true).unwrap_or(failure)))
    }
}

fn not_run(cell: &Outline) -> Answer {
    Answer::success(
        json!({"cell_id": cell.id, "output_text": "", "is_truncated": false, "has_images": false}),
    )
}

fn stopped_at(index: usize, cells: &[Outline], error: &str) -> Answer {
    let rest = match cells[index + 1..].iter().any(Outline::is_code) {
        true => "\nThe cells below it were not run, and keep their old outputs.",
        false => "",
    };
    Answer::error(&format!("Stopped at cell {index}. {error}{rest}")).with(json!({"index": index}))
}

fn end() -> i64 {
    -1
}

fn yes() -> bool {
    true
}
