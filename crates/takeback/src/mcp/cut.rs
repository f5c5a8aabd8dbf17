//! Cuts a reply's text before the client would, and names the file with the rest at its very end.

use std::ops::Range;

use rmcp::model::ContentBlock;
use serde_json::Value;
use takeback_session::Session;
use takeback_wire::{Cut, Omitted, OutputPath};

use super::clients::Cap;
use crate::tools::Reply;

/// For the line that marks a cut, and for the note that names its file.
const ROOM_FOR_A_CUT: usize = 400;

pub(super) async fn fit(mut reply: Reply, cap: Cap, session: Option<&Session>) -> Reply {
    let room = if reply.is_error() { cap.error } else { cap.success };
    // A client joins the blocks with a line break or two.
    let sizes: Vec<usize> = texts(&reply).map(|text| measure(text, cap.measure) + 2).collect();
    let room = room.saturating_sub(ROOM_FOR_A_CUT / 2 * reply.1.cuts.len());
    let share = fair_share(sizes.clone(), room);
    let blocks = reply.0.content.iter_mut().filter_map(|block| match block {
        ContentBlock::Text(block) => Some(&mut block.text),
        _ => None,
    });
    let mut notes = Vec::new();
    for (text, size) in blocks.zip(sizes) {
        let marked = |cut: &Cut| Some((cut.clone(), position(text, &cut.to_string())?));
        let earlier = reply.1.cuts.iter().find_map(marked);
        if size <= share {
            notes.extend(earlier.map(|(cut, _)| note(&cut)));
            continue;
        }
        let gap = middle(text, share.saturating_sub(ROOM_FOR_A_CUT) / 2, cap.measure);
        let (gap, cut) = save(text, gap, earlier, session).await;
        let shorter = format!("{}\n{cut}\n{}", &text[..gap.start], &text[gap.end..]);
        if let Some(structured) = &mut reply.0.structured_content {
            replace(structured, text, &shorter);
        }
        *text = shorter;
        notes.push(note(&cut));
    }
    reply.with_notes(&notes)
}

/// Of the message, with the copy that structured content holds.
pub(super) fn bytes_of_text(reply: &Reply) -> usize {
    let structured = reply.0.structured_content.as_ref().map_or(0, |it| it.to_string().len());
    structured + texts(reply).map(|text| measure(text, bytes_in_json)).sum::<usize>()
}

pub(super) fn bytes_in_json(character: char) -> usize {
    match character {
        '"' | '\\' | '\n' | '\r' | '\t' => 2,
        ..' ' => 6,
        _ => character.len_utf8(),
    }
}

/// The size to which the largest must shrink for all to fit in `room`. Smaller ones stay as they are.
pub(super) fn fair_share(mut sizes: Vec<usize>, mut room: usize) -> usize {
    sizes.sort_unstable();
    for (done, &size) in sizes.iter().enumerate() {
        let share = room / (sizes.len() - done);
        if size > share {
            return share;
        }
        room -= size;
    }
    usize::MAX
}

pub(super) async fn save_in(
    session: Option<&Session>,
    omitted: Omitted,
    bytes: &[u8],
) -> OutputPath {
    let not_saved = |error: String| OutputPath::NotSaved { error: format!("{error:.100}") };
    let Some(session) = session else { return not_saved("the session is not open".to_owned()) };
    session.save_output(omitted, bytes).await.unwrap_or_else(|error| not_saved(error.to_string()))
}

/// Makes sure that a file holds the `gap`. If the sandbox has cut this text already, at `earlier`,
/// that cut widens and keeps its file.
async fn save(
    text: &str,
    gap: Range<usize>,
    earlier: Option<(Cut, Range<usize>)>,
    session: Option<&Session>,
) -> (Range<usize>, Cut) {
    let count = |range: Range<usize>| text[range].chars().count();
    let Some((cut, line)) = earlier else {
        let file = save_in(session, Omitted::Text, text.as_bytes()).await;
        return (gap.clone(), Cut { characters: count(gap), kept: 0, file });
    };
    // The line has a line break on each side.
    let marker = text.floor_char_boundary(line.start.saturating_sub(1))
        ..text.ceil_char_boundary((line.end + 1).min(text.len()));
    let gap = gap.start.min(marker.start)..gap.end.max(marker.end);
    // The file has the output alone, and not what stands around it here, such as a traceback.
    let before = text[..marker.start].char_indices().rev().take(cut.kept).last();
    let after = text[marker.end..].char_indices().nth(cut.kept);
    let start = before.map_or(marker.start, |(at, _)| at);
    let end = after.map_or(text.len(), |(at, _)| marker.end + at);
    let missing = [(gap.start < start, &text[..start]), (gap.end > end, &text[end..])];
    let missing: String = missing.iter().filter(|part| part.0).map(|part| part.1).collect();
    let mut file = cut.file;
    if let Some(path) = file.path().filter(|_| !missing.is_empty()) {
        let more = Omitted::MoreText { path: path.to_owned() };
        let lines = format!("\n{}", missing.trim_matches('\n'));
        let added = save_in(session, more, lines.as_bytes()).await;
        if added.path().is_none() {
            file = added;
        }
    }
    let characters = cut.characters.saturating_add(count(gap.clone()) - count(marker));
    (gap, Cut { characters, kept: 0, file })
}

/// What lies between a head and a tail that each measure at most `half`.
fn middle(text: &str, half: usize, measure: fn(char) -> usize) -> Range<usize> {
    let is_past = || {
        let mut used = 0;
        move |&(_, character): &(usize, char)| {
            used += measure(character);
            used > half
        }
    };
    let start = text.char_indices().find(is_past()).map_or(text.len(), |(at, _)| at);
    let end = text.char_indices().rfind(is_past()).map_or(0, |(at, last)| at + last.len_utf8());
    start..end.max(start)
}

fn note(cut: &Cut) -> String {
    format!("{} characters were cut. {}", cut.characters, cut.file)
}

/// Keeps the structured content the same as the blocks.
fn replace(value: &mut Value, old: &str, new: &str) {
    match value {
        Value::String(text) if text == old => *text = new.to_owned(),
        Value::String(text) if old.strip_prefix("Note: ") == Some(text.as_str()) => {
            *text = new.strip_prefix("Note: ").unwrap_or(new).to_owned();
        }
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, old, new)),
        Value::Object(keys) => keys.values_mut().for_each(|item| replace(item, old, new)),
        _ => {}
    }
}

fn position(text: &str, part: &str) -> Option<Range<usize>> {
    text.find(part).map(|start| start..start + part.len())
}

fn texts(reply: &Reply) -> impl Iterator<Item = &str> {
    reply.0.content.iter().filter_map(|block| Some(block.as_text()?.text.as_str()))
}

fn measure(text: &str, measure: fn(char) -> usize) -> usize {
    text.chars().map(measure).sum()
}
