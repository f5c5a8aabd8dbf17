//! A tool's result.

use rmcp::model::{CallToolResult, ContentBlock};
use serde::Serialize;
use serde_json::{Value, json};
use takeback_session::Outcome;
use takeback_wire::{Cut, Image};

#[derive(Clone)]
pub(crate) struct Reply(pub CallToolResult, pub Files);

/// What the sandbox has saved of a reply, so that fitting it to a client saves nothing twice.
#[derive(Clone, Default)]
pub(crate) struct Files {
    pub cuts: Vec<Cut>,
    /// The path of each image, in order.
    pub originals: Vec<Option<String>>,
}

impl Reply {
    pub(crate) fn text(text: impl Into<String>) -> Self {
        Self(CallToolResult::success(vec![ContentBlock::text(text)]), Files::default())
    }

    pub(crate) fn error(text: impl Into<String>) -> Self {
        Self(CallToolResult::error(vec![ContentBlock::text(text)]), Files::default())
    }

    pub(crate) fn json(value: &impl Serialize) -> Self {
        Self::text(json!(value).to_string())
    }

    pub(crate) fn images(images: impl IntoIterator<Item = Image>) -> Self {
        Self(CallToolResult::success(Vec::new()), Files::default()).with_images(images)
    }

    /// The cell's text first, so that it is exactly what the cell wrote; then images; then notes.
    pub(crate) fn of_cell(outcome: Outcome) -> Self {
        let text = outcome.report();
        let structured = json!({"result": text});
        let mut reply =
            if outcome.failure.is_some() { Self::error(text) } else { Self::text(text) };
        reply.0.structured_content = Some(structured);
        reply.with_cut(outcome.cut).with_images(outcome.images).with_notes(&outcome.notes)
    }

    /// As for a cell that only printed `text`.
    pub(crate) fn of_magic(result: Result<String, String>) -> Self {
        let (Ok(text) | Err(text)) = &result;
        let structured = json!({"result": text});
        let mut reply = result.map_or_else(Self::error, Self::text);
        reply.0.structured_content = Some(structured);
        reply
    }

    pub(crate) fn is_error(&self) -> bool {
        self.0.is_error == Some(true)
    }

    pub(crate) fn with_cut(mut self, cut: Option<Cut>) -> Self {
        self.1.cuts.extend(cut);
        self
    }

    pub(crate) fn with_images(mut self, images: impl IntoIterator<Item = Image>) -> Self {
        for Image { mime_type, base64, path } in images {
            self.0.content.push(ContentBlock::image(base64, mime_type));
            self.1.originals.push(path);
        }
        self
    }

    /// A client may show the structured content alone, so the notes go there too.
    pub(crate) fn with_notes(mut self, notes: &[String]) -> Self {
        self.0.content.extend(notes.iter().map(|note| ContentBlock::text(format!("Note: {note}"))));
        if !notes.is_empty()
            && let Some(Value::Object(keys)) = &mut self.0.structured_content
            && keys.contains_key("result")
            && let Value::Array(known) = keys.entry("notes").or_insert_with(|| json!([]))
        {
            known.extend(notes.iter().map(|note| json!(note)));
        }
        self
    }
}
