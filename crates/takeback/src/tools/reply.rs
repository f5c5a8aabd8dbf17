//! A tool's result.

use rmcp::model::{CallToolResult, ContentBlock};
use serde::Serialize;
use serde_json::json;
use takeback_session::Outcome;
use takeback_wire::Image;

#[derive(Clone)]
pub(crate) struct Reply(pub CallToolResult);

impl Reply {
    pub(crate) fn text(text: impl Into<String>) -> Self {
        Self(CallToolResult::success(vec![ContentBlock::text(text)]))
    }

    pub(crate) fn error(text: impl Into<String>) -> Self {
        Self(CallToolResult::error(vec![ContentBlock::text(text)]))
    }

    pub(crate) fn json(value: &impl Serialize) -> Self {
        Self::text(json!(value).to_string())
    }

    pub(crate) fn images(images: impl IntoIterator<Item = Image>) -> Self {
        Self(CallToolResult::success(Vec::new())).with_images(images)
    }

    /// The cell's text first, so that it is exactly what the cell wrote; then images; then notes.
    pub(crate) fn of_cell(outcome: Outcome) -> Self {
        let text = outcome.report();
        let mut structured = json!({"result": text});
        if !outcome.notes.is_empty() {
            structured["notes"] = json!(outcome.notes);
        }
        let mut reply =
            if outcome.failure.is_some() { Self::error(text) } else { Self::text(text) };
        reply.0.structured_content = Some(structured);
        reply.with_images(outcome.images).with_notes(&outcome.notes)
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

    pub(crate) fn with_images(mut self, images: impl IntoIterator<Item = Image>) -> Self {
        self.0.content.extend(
            images.into_iter().map(|image| ContentBlock::image(image.base64, image.mime_type)),
        );
        self
    }

    pub(crate) fn with_notes(mut self, notes: &[String]) -> Self {
        self.0.content.extend(notes.iter().map(|note| ContentBlock::text(format!("Note: {note}"))));
        self
    }
}
