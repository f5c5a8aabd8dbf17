//! The tools that change a notebook and run nothing.

use anyhow::anyhow;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_notebook::{Change, Error, SlideType};

use super::answer::Answer;
use super::look::{Index, describe};
use super::open::NotebookCall;
use crate::tools::core::NoArguments;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Opening {
    /// Relative to /app, or to the Jupyter server's root when working live.
    path: String,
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
    let document = call.document().await?;
    let cell = document.cell(index).await?;
    document.apply(&[Change::Remove { id: cell.id().into() }]).await?;
    Ok(Answer::success(
        json!({"cell_id": cell.id(), "index": index, "cell_count": document.cell_count().await?}),
    ))
}

pub(super) async fn move_cell(
    mut call: NotebookCall,
    Move { index, position }: Move,
) -> anyhow::Result<Answer> {
    let document = call.document().await?;
    let cell = document.cell(index).await?;
    let count = document.cell_count().await?;
    let position = place(position, count)?.min(count.saturating_sub(1));
    document.apply(&[Change::Move { id: cell.id().into(), index: position }]).await?;
    Ok(Answer::success(json!({"cell_id": cell.id(), "index": index, "position": position})))
}

pub(super) async fn set_slideshow_type(
    mut call: NotebookCall,
    Slide { index, slideshow_type }: Slide,
) -> anyhow::Result<Answer> {
    let slide_type = slide_type(slideshow_type.as_deref())?;
    let document = call.document().await?;
    let cell = document.cell(index).await?;
    document.apply(&[Change::Slide { id: cell.id().into(), slide_type }]).await?;
    Ok(Answer::success(json!({"cell_id": cell.id(), "index": index, "slideshow_type": slide_type})))
}

/// The index that a `position` argument means among `count` cells.
pub(super) fn place(position: i64, count: usize) -> Result<usize, Error> {
    match usize::try_from(position) {
        Ok(index) if index <= count => Ok(index),
        // 1 is the default, so it must work in an empty notebook too.
        _ if matches!(position, -1 | 1) => Ok(count),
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
