//! The replies of the tools that run a cell, wait for one and interrupt one.

use std::time::Duration;

use rmcp::model::ContentBlock;
use serde_json::{Value, json};
use takeback_session::Outcome;
use takeback_wire::Part;

use super::reply::Reply;

pub(crate) fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "result": {"type": "string"},
            "notes": {"type": "array", "items": {"type": "string"}},
            "status": {"enum": ["ok", "error", "running"]},
            "cell": {"type": ["integer", "null"]},
            "seconds": {"type": "number"},
            "error": {"type": "object"},
        },
        "required": ["result"],
    })
}

pub(crate) fn ended(outcome: Outcome) -> Reply {
    let error = outcome.failure.as_ref().map(|failure| {
        let error = &failure.error;
        json!({"type": error.name, "message": format!("{:.500}", error.message), "line": error.line})
    });
    let (cell, duration) = (outcome.cell, outcome.duration);
    let mut reply = structured(Reply::of_cell(outcome));
    set_cell(&mut reply, cell, duration);
    if let Some(error) = error {
        set(&mut reply, "error", error);
    }
    reply
}

pub(crate) fn running(part: Part) -> Reply {
    let Part { text, images, cut, status } = part;
    let mut reply = structured(Reply::text(text).with_cut(cut).with_images(images));
    set_cell(&mut reply, status.number, status.elapsed);
    set(&mut reply, "status", "running".into());
    reply
}

/// For a call that failed, and not its cell.
pub(crate) fn failed(message: String) -> Reply {
    structured(Reply::error(message))
}

/// Gives any tool's reply the keys that it lacks.
pub(crate) fn structured(mut reply: Reply) -> Reply {
    let status = if reply.is_error() { "error" } else { "ok" };
    let content = reply.0.structured_content.get_or_insert_with(|| json!({}));
    if let Value::Object(keys) = content {
        let text = || texts(&reply.0.content).next().unwrap_or_default().into();
        keys.entry("result").or_insert_with(text);
        keys.entry("status").or_insert(status.into());
        keys.entry("cell").or_insert(Value::Null);
        keys.entry("seconds").or_insert(0.into());
    }
    reply
}

/// Passes on the reply of a cell that ended while nobody was waiting for it.
pub(crate) fn with_unread(reply: Reply, unread: &Reply) -> Reply {
    let cell = takeback_session::wording::running::name(number(unread));
    let how = if unread.is_error() { "with an error" } else { "without an error" };
    let said = texts(&unread.0.content).filter(|text| !text.is_empty());
    let lines: String = said.map(|text| format!("\n{text}")).collect();
    let rest = if lines.is_empty() { "" } else { " The rest of its reply:" };
    let mut reply = reply.with_notes(&[format!("{cell} had ended, {how}.{rest}{lines}")]);
    let images = unread.0.content.iter().filter(|block| block.as_text().is_none());
    reply.0.content.extend(images.cloned());
    reply.1.cuts.extend(unread.1.cuts.iter().cloned());
    reply.1.originals.extend(unread.1.originals.iter().cloned());
    reply
}

/// Adds what `evaluate` gave, in the block after the output.
pub(crate) fn with_value(mut reply: Reply, value: String) -> Reply {
    set(&mut reply, "evaluated", value.as_str().into());
    let at = reply.0.content.len().min(1);
    reply.0.content.insert(at, ContentBlock::text(value));
    reply
}

/// A copy that is cheap to keep. Its text names the files of the images.
pub(crate) fn without_images(reply: &Reply) -> Reply {
    let mut copy = if reply.is_error() { Reply::error("") } else { Reply::text("") };
    copy.0.content = texts(&reply.0.content).map(ContentBlock::text).collect();
    copy.0.structured_content.clone_from(&reply.0.structured_content);
    copy.1.cuts.clone_from(&reply.1.cuts);
    copy
}

pub(crate) fn number(reply: &Reply) -> Option<u32> {
    reply.0.structured_content.as_ref()?["cell"].as_u64()?.try_into().ok()
}

pub(crate) fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

pub(crate) fn set_cell(reply: &mut Reply, number: Option<u32>, time: Duration) {
    set(reply, "cell", number.into());
    set(reply, "seconds", seconds(time).into());
}

pub(crate) fn set(reply: &mut Reply, key: &str, value: Value) {
    if let Some(Value::Object(keys)) = &mut reply.0.structured_content {
        keys.insert(key.to_owned(), value);
    }
}

fn texts(content: &[ContentBlock]) -> impl Iterator<Item = &str> {
    content.iter().filter_map(|block| Some(block.as_text()?.text.as_str()))
}
