//! The JSON that notebook tools reply with.

use serde_json::{Value, json};
use takeback_notebook::Cell;
use takeback_wire::Part;

use crate::tools::Reply;

pub(super) const OUTPUT_CHARACTERS: usize = 1500;

pub(super) struct Answer(Value);

impl Answer {
    pub(super) fn success(fields: Value) -> Self {
        Self(json!({"status": "success"})).with(fields)
    }

    pub(super) fn error(message: &str) -> Self {
        Self(json!({"status": "error", "message": message}))
    }

    /// With the output since the last reply. The notebook has all of it.
    pub(super) fn running(Part { text, images, .. }: &Part) -> Self {
        let shortened = shorten(text, OUTPUT_CHARACTERS, true);
        Self(json!({
            "status": "running",
            "output_text": shortened.as_ref().unwrap_or(text),
            "is_truncated": shortened.is_some(),
            "has_images": !images.is_empty(),
        }))
    }

    pub(super) fn with(mut self, fields: Value) -> Self {
        if let (Value::Object(own), Value::Object(fields)) = (&mut self.0, fields) {
            own.extend(fields);
        }
        self
    }

    pub(super) fn with_notes(self, notes: Vec<String>) -> Self {
        if notes.is_empty() { self } else { self.with(json!({"notes": notes})) }
    }
}

impl From<Answer> for Reply {
    fn from(Answer(value): Answer) -> Self {
        if value["status"] == "error" { Self::error(value.to_string()) } else { Self::json(&value) }
    }
}

/// The keys that describe a cell's output.
pub(super) fn output_of(cell: &Cell, max_characters: usize) -> Value {
    let has_error = cell.outputs().iter().any(|output| output["output_type"] == "error");
    let text = cell.output_text();
    let shortened = shorten(&text, max_characters, has_error);
    json!({
        "cell_id": cell.id(),
        "output_text": shortened.as_ref().unwrap_or(&text),
        "is_truncated": shortened.is_some(),
        "has_images": !cell.images().is_empty(),
    })
}

/// None if the text fits. An error is at the end, so its text is cut in the middle.
pub(super) fn shorten(text: &str, max_characters: usize, keep_end: bool) -> Option<String> {
    const GAP: &str = "\n...\n";
    let offset = |characters| text.char_indices().nth(characters).map(|(offset, _)| offset);
    let end = offset(max_characters)?;
    if !keep_end || max_characters < 4 * GAP.len() {
        return Some(text[..end].to_owned());
    }
    let head = max_characters / 4;
    let (tail_start, _) = text.char_indices().nth_back(max_characters - head - GAP.len() - 1)?;
    Some([&text[..offset(head)?], GAP, &text[tail_start..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_by_characters() {
        assert_eq!(shorten("ééé", 3, false), None);
        assert_eq!(shorten("éééé", 3, false).unwrap(), "ééé");
        let cut = shorten(&format!("start{}end", "é".repeat(100)), 40, true).unwrap();
        assert!(cut.starts_with("start") && cut.ends_with("end"));
        assert_eq!(cut.chars().count(), 40);
    }
}
