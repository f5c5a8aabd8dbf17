//! The tools that only read.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use takeback_notebook::KnownCells;
use takeback_wire::{Image, MAX_BYTES_OF_IMAGES, MAX_IMAGES};

use super::answer::{Answer, OUTPUT_CHARACTERS, output_of, shorten};
use super::open::{NotebookCall, OpenNotebook};
use super::runner::Runner;
use crate::tools::Reply;
use crate::tools::core::NoArguments;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Index {
    pub index: i64,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct TextOutput {
    index: i64,
    /// In characters.
    #[serde(default = "usual_length")]
    max_length: usize,
}

pub(super) async fn ping(mut call: NotebookCall, _: NoArguments) -> anyhow::Result<Answer> {
    if call.host().notebook.jupyter_url.is_none() {
        return Ok(Answer::success(json!({"message": "Ready. No Jupyter server is needed."})));
    }
    let open = call.notebook().await?;
    let (_, notes) = describe(open).await?;
    let message = format!("Connected to {} on the Jupyter server.", open.document.path());
    Ok(Answer::success(json!({"message": message})).with_notes(notes))
}

pub(super) async fn get_notebook_info(
    mut call: NotebookCall,
    _: NoArguments,
) -> anyhow::Result<Answer> {
    let (info, notes) = describe(call.notebook().await?).await?;
    Ok(Answer::success(json!({"notebook_info": info})).with_notes(notes))
}

pub(super) async fn get_cells_info(
    mut call: NotebookCall,
    _: NoArguments,
) -> anyhow::Result<Answer> {
    let open = call.notebook().await?;
    let cells = open.document.outline().await?;
    open.known = KnownCells::new(&cells);
    let cells = cells.into_iter().enumerate().map(|(position, cell)| {
        json!({"id": cell.id, "position": position, "content": cell.source, "type": cell.cell_type, "prompt_number": cell.execution_count})
    });
    Ok(Answer::success(json!({"cells": cells.collect::<Value>()})))
}

pub(super) async fn get_cell_text_output(
    mut call: NotebookCall,
    TextOutput { index, max_length }: TextOutput,
) -> anyhow::Result<Answer> {
    let limit = OUTPUT_CHARACTERS.max(call.host().max_output);
    let length = if max_length == 0 { limit } else { max_length.min(limit) };
    let cell = call.document().await?.cell(index).await?;
    Ok(Answer::success(json!({"index": index})).with(output_of(&cell, length)))
}

pub(super) async fn get_image_output(
    mut call: NotebookCall,
    Index { index }: Index,
) -> anyhow::Result<Reply> {
    let max_characters = call.host().max_output;
    let cell = call.document().await?.cell(index).await?;
    let all = cell.images();
    let (mut images, mut notes, mut room) = (Vec::new(), Vec::new(), MAX_BYTES_OF_IMAGES);
    for (number, image) in (1..).zip(all.iter().take(MAX_IMAGES)) {
        // Older notebooks break base64 into lines.
        let base64: String = image.data.split_ascii_whitespace().collect();
        if image.mime_type == "image/svg+xml" {
            let source = shorten(image.data, max_characters / all.len(), true);
            let source = source.as_deref().unwrap_or(image.data);
            notes.push(format!(
                "Image {number} is SVG, which models cannot view. Its source:\n{source}"
            ));
        } else if base64.len() > room {
            notes.push(format!("Image {number} is too large for a reply. It is in the notebook."));
        } else if BASE64_STANDARD.decode(&base64).is_err() {
            notes.push(format!("Image {number} is damaged: it is not base64."));
        } else {
            room -= base64.len();
            images.push(Image { mime_type: image.mime_type.to_owned(), base64, path: None });
        }
    }
    if all.len() > MAX_IMAGES {
        notes.push(format!("These are the first {MAX_IMAGES} of {} images.", all.len()));
    }
    Ok(Reply::images(images).with_notes(&notes))
}

/// The `notebook_info`, and what the agent should know about the kernel.
pub(super) async fn describe(open: &mut OpenNotebook) -> anyhow::Result<(Value, Vec<String>)> {
    let info = open.document.info().await?;
    let (kernel_name, notes) = match open.runner.try_lock() {
        Ok(mut runner) => {
            runner.follow(open.document.path());
            runner.describe(&info.metadata).await?
        }
        // It is running a cell, and the notebook names it too.
        Err(_) => Runner::Session.describe(&info.metadata).await?,
    };
    let path = open.document.path();
    let described = json!({
        "notebook_name": path.rsplit('/').next(),
        "notebook_path": path,
        "kernel_name": kernel_name,
        "cell_count": info.cell_count,
        "modified": info.modified,
        "trusted": info.trusted,
    });
    Ok((described, notes))
}

fn usual_length() -> usize {
    OUTPUT_CHARACTERS
}
