//! The tools that change a notebook and run nothing.

use anyhow::anyhow;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_notebook::{Change, Error, Intent, Outline, SlideType};

use super::answer::Answer;
use super::look::{Index, describe};
use super::open::NotebookCall;
use crate::tools::core::NoArguments;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Opening {
    /// Relative to /app, or to the Jupyter server's root when working live.
    pub path: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Move {
    index: i64,
    /// The cell's index afterwards; -1 is the end.
    position: i64,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Slide {
    index: i64,
    /// slide, subslide, fragment, skip or notes. "" removes it.
    #[serde(default)]
    slideshow_type: Option<String>,
}

pub(super) async fn open_notebook(
    mut call: NotebookCall,
    Opening { path }: Opening,
) -> anyhow::Result<Answer> {
    let (info, notes) = describe(call.switch_to(&path).await?).await?;
    Ok(Answer::success(json!({"notebook_path": info["notebook_path"], "notebook_info": info}))
        .with_notes(notes))
}

pub(super) async fn save_notebook(
    mut call: NotebookCall,
    _: NoArguments,
) -> anyhow::Result<Answer> {
    let document = call.document().await?;
    document.save().await?;
    Ok(Answer::success(json!({"notebook_path": document.path()})))
}

pub(super) async fn delete_cell(
    mut call: NotebookCall,
    Index { index }: Index,
) -> anyhow::Result<Answer> {
    let open = call.notebook().await?;
    let Outline { id, source, .. } = open.cell(index, Intent::DiscardSource).await?;
    open.change(index, Change::Remove { id: id.clone(), expected: source }).await?;
    let count = open.document.cell_count().await?;
    Ok(Answer::success(json!({"cell_id": id, "index": index, "cell_count": count})))
}

pub(super) async fn move_cell(
    mut call: NotebookCall,
    Move { index, position }: Move,
) -> anyhow::Result<Answer> {
    let open = call.notebook().await?;
    let id = open.cell(index, Intent::KeepSource).await?.id;
    let count = open.document.cell_count().await?;
    let position = place(position, count)?.min(count.saturating_sub(1));
    open.change(index, Change::Move { id: id.clone(), index: position }).await?;
    Ok(Answer::success(json!({"cell_id": id, "index": index, "position": position})))
}

pub(super) async fn set_slideshow_type(
    mut call: NotebookCall,
    Slide { index, slideshow_type }: Slide,
) -> anyhow::Result<Answer> {
    let slide_type = slide_type(slideshow_type.as_deref())?;
    let open = call.notebook().await?;
    let id = open.cell(index, Intent::KeepSource).await?.id;
    open.change(index, Change::Slide { id: id.clone(), slide_type }).await?;
    Ok(Answer::success(json!({"cell_id": id, "index": index, "slideshow_type": slide_type})))
}

/// The index that a `position` argument means among `count` cells. The end is `usize::MAX`, which
/// is still the end if someone else appends meanwhile.
pub(super) fn place(position: i64, count: usize) -> Result<usize, Error> {
    match usize::try_from(position) {
        Ok(index) if index <= count => Ok(index),
        // Clients of jupyter-notebook-mcp send 1 for an empty notebook too.
        _ if matches!(position, -1 | 1) => Ok(usize::MAX),
        _ => Err(Error::Position { position, last: count }),
    }
}

pub(super) fn slide_type(name: Option<&str>) -> anyhow::Result<Option<SlideType>> {
    match name.unwrap_or_default().trim().to_ascii_lowercase().as_str() {
        "" | "-" => Ok(None),
        name => serde_json::from_value(json!(name)).map_err(|_| {
            anyhow!("Unknown slideshow_type '{name:.50}'. Use slide, subslide, fragment, skip or notes, or \"\" for none.")
        }),
    }
}
