//! A notebook as JupyterLab lays it out in a Yjs document.

use std::sync::Arc;

use serde_json::{Value, json};
use yrs::types::{AsPrelim, ToJson};
use yrs::updates::decoder::Decode;
use yrs::{
    Any, Array, ArrayPrelim, ArrayRef, Doc, GetString, In, Map, MapPrelim, MapRef, Number,
    OffsetKind, Options, Out, ReadTxn, StateVector, Text, TextPrelim, TextRef, Transact,
    TransactionMut, Update,
};

use crate::cell::with_slide_type;
use crate::{Cell, Change, Error, Info, Outline, Result, python_json};

pub(crate) struct Shared {
    document: Doc,
    cells: ArrayRef,
    meta: MapRef,
    state: MapRef,
}

impl Shared {
    pub(crate) fn cell_count(&self) -> usize {
        self.cells.len(&self.document.transact()) as usize
    }

    pub(crate) fn cell(&self, index: usize) -> Option<Cell> {
        let transaction = self.document.transact();
        let cell = self.cells.get(&transaction, index.try_into().ok()?)?;
        let Value::Object(mut fields) = to_value(&cell.to_json(&transaction)) else { return None };
        let id = fields.remove("id")?.as_str()?.to_owned();
        Some(Cell { id, fields })
    }

    pub(crate) fn outline(&self) -> Vec<Outline> {
        let transaction = self.document.transact();
        let outline = self.each_cell(&transaction).map(|cell| {
            let text =
                |key| field(&transaction, &cell, key).as_str().unwrap_or_default().to_owned();
            Outline {
                id: text("id"),
                cell_type: text("cell_type"),
                source: text("source"),
                execution_count: field(&transaction, &cell, "execution_count").as_u64(),
            }
        });
        outline.collect()
    }

    pub(crate) fn info(&self) -> Info {
        let transaction = self.document.transact();
        let trusted = self.each_cell(&transaction).all(|cell| {
            let outputs = child::<ArrayRef>(&transaction, &cell, "outputs");
            outputs.is_none_or(|outputs| outputs.len(&transaction) == 0)
                || field(&transaction, &cell, "metadata")["trusted"] == true
        });
        Info {
            cell_count: self.cells.len(&transaction) as usize,
            metadata: field(&transaction, &self.meta, "metadata"),
            modified: field(&transaction, &self.state, "dirty") == true,
            trusted,
        }
    }

    pub(super) fn new() -> Self {
        let document =
            Doc::with_options(Options { offset_kind: OffsetKind::Utf16, ..Options::default() });
        Self {
            cells: document.get_or_insert_array("cells"),
            meta: document.get_or_insert_map("meta"),
            state: document.get_or_insert_map("state"),
            document,
        }
    }

    /// The server changes this when the notebook is renamed.
    pub(super) fn path(&self) -> Option<String> {
        field(&self.document.transact(), &self.state, "path").as_str().map(Into::into)
    }

    pub(super) fn state(&self) -> StateVector {
        self.document.transact().state_vector()
    }

    pub(super) fn merge(&self, update: &[u8]) -> Result<(), String> {
        let update = Update::decode_v1(update).map_err(|error| error.to_string())?;
        self.document.transact_mut().apply_update(update).map_err(|error| error.to_string())
    }

    /// Makes the changes up to the first that fails. The update must be sent even then.
    pub(super) fn apply(&self, changes: &[Change]) -> (Vec<u8>, Result<()>) {
        let mut transaction = self.document.transact_mut();
        let outcome = changes.iter().try_for_each(|change| self.change(&mut transaction, change));
        (transaction.encode_update_v1(), outcome)
    }

    fn change(&self, transaction: &mut TransactionMut, change: &Change) -> Result<()> {
        change.check(|id| {
            let (index, cell) = self.find(transaction, id).ok()?;
            Some((index as usize, field(transaction, &cell, "source").as_str()?.to_owned()))
        })?;
        match change {
            Change::Insert { index, cell } => {
                if self.find(transaction, &cell.id).is_err() {
                    self.insert(transaction, *index, new_cell(cell));
                }
            }
            Change::Remove { id, .. } => {
                if let Ok((index, _)) = self.find(transaction, id) {
                    self.cells.remove(transaction, index);
                }
            }
            Change::Move { id, index } => {
                // Yjs cannot move an item, so JupyterLab too removes the cell and adds a copy.
                let (from, cell) = self.find(transaction, id)?;
                if from as usize != *index {
                    let copy = cell.as_prelim(transaction);
                    self.cells.remove(transaction, from);
                    self.insert(transaction, *index, copy);
                }
            }
            Change::Source { id, source, .. } => {
                let (_, cell) = self.find(transaction, id)?;
                match child(transaction, &cell, "source") {
                    Some(text) => edit_text(transaction, &text, source),
                    None => drop(cell.insert(transaction, "source", TextPrelim::new(source))),
                }
            }
            Change::Slide { id, slide_type } => {
                let metadata: MapRef =
                    self.find(transaction, id)?.1.get_or_init(transaction, "metadata");
                match with_slide_type(Some(field(transaction, &metadata, "slideshow")), *slide_type)
                {
                    Some(slideshow) => set(transaction, &metadata, "slideshow", &slideshow),
                    None => drop(metadata.remove(transaction, "slideshow")),
                }
            }
            Change::Outputs { id, outputs, execution_count, running } => {
                let (_, cell) = self.find(transaction, id)?;
                if let Some(shown) = child(transaction, &cell, "outputs") {
                    // Or the server would sign the agent's outputs as ones that the person trusts.
                    if let Some(metadata) = child::<MapRef>(transaction, &cell, "metadata") {
                        set(transaction, &metadata, "trusted", &json!(false));
                    }
                    show_outputs(transaction, &shown, outputs);
                    // JupyterLab takes a count to mean that the cell has finished.
                    let count = execution_count.filter(|_| !running);
                    set(transaction, &cell, "execution_count", &json!(count));
                    let state = if *running { "running" } else { "idle" };
                    set(transaction, &cell, "execution_state", &json!(state));
                }
            }
            Change::Display { id, execution_count, index, output } => {
                if let Ok((_, cell)) = self.find(transaction, id)
                    && field(transaction, &cell, "execution_count").as_u64() == *execution_count
                    && let Some(shown) = child::<ArrayRef>(transaction, &cell, "outputs")
                    && *index < shown.len(transaction) as usize
                {
                    show_output(transaction, &shown, *index as u32, output);
                }
            }
            Change::Metadata { key, value } => {
                let metadata: MapRef = self.meta.get_or_init(transaction, "metadata");
                set(transaction, &metadata, key, value);
            }
        }
        Ok(())
    }

    fn insert(&self, transaction: &mut TransactionMut, index: usize, cell: MapPrelim) {
        let index = index.min(self.cells.len(transaction) as usize);
        self.cells.insert(transaction, index as u32, cell);
    }

    /// Looked up each time, since a move or a reload replaces a cell's shared object.
    fn find(&self, transaction: &impl ReadTxn, id: &str) -> Result<(u32, MapRef)> {
        let has_id = |cell: &MapRef| matches!(cell.get(transaction, "id"), Some(Out::Any(Any::String(found))) if *found == *id);
        (0..)
            .zip(self.each_cell(transaction))
            .find(|(_, cell)| has_id(cell))
            .ok_or_else(|| Error::CellGone(id.into()))
    }

    fn each_cell<'a>(&self, transaction: &'a impl ReadTxn) -> impl Iterator<Item = MapRef> + 'a {
        self.cells.iter(transaction).filter_map(|cell| cell.cast().ok())
    }
}

fn new_cell(cell: &Cell) -> MapPrelim {
    let fields = cell.fields.iter().map(|(key, value)| {
        let shared: In = match (key.as_str(), value) {
            ("source", _) => TextPrelim::new(cell.source()).into(),
            ("metadata", Value::Object(metadata)) => metadata
                .iter()
                .map(|(key, value)| (key.as_str(), to_any(value)))
                .collect::<MapPrelim>()
                .into(),
            ("outputs", _) => cell.outputs().iter().map(new_output).collect::<ArrayPrelim>().into(),
            _ => to_any(value).into(),
        };
        (key.as_str(), shared)
    });
    let state = cell.is_code().then(|| ("execution_state", "idle".into()));
    fields.chain([("id", cell.id().into())]).chain(state).collect()
}

fn new_output(output: &Value) -> MapPrelim {
    let fields =
        output.as_object().into_iter().flatten().map(|(key, value)| match (key.as_str(), value) {
            ("text", Value::String(text)) => ("text", In::from(TextPrelim::new(text))),
            (key, value) => (key, to_any(value).into()),
        });
    fields.collect()
}

/// Sends only what differs from the outputs that are shown.
fn show_outputs(transaction: &mut TransactionMut, shown: &ArrayRef, outputs: &[Value]) {
    let old: Vec<_> = shown.iter(transaction).collect();
    let is_same = |(old, new): &(&Out, &Value)| old.to_json(transaction) == to_any(new);
    let mut kept = old.iter().zip(outputs).take_while(is_same).count();
    // JupyterLab applies an edit of a stream's text to the cell's last output, whichever that is.
    if kept + 1 == old.len()
        && let (Out::YMap(last), Some(output)) = (&old[kept], outputs.get(kept))
        && field(transaction, last, "name") == output["name"]
        && let Some(text) = child::<TextRef>(transaction, last, "text")
        && let Some(added) =
            output["text"].as_str().and_then(|new| new.strip_prefix(&text.get_string(transaction)))
    {
        text.push(transaction, added);
        kept += 1;
    }
    if kept < old.len() {
        shown.remove_range(transaction, kept as u32, (old.len() - kept) as u32);
    }
    for output in &outputs[kept..] {
        shown.push_back(transaction, new_output(output));
    }
}

fn show_output(transaction: &mut TransactionMut, shown: &ArrayRef, index: u32, output: &Value) {
    let mut outputs: Vec<_> =
        shown.iter(transaction).map(|old| to_value(&old.to_json(transaction))).collect();
    outputs[index as usize] = output.clone();
    show_outputs(transaction, shown, &outputs);
}

/// Replaces only the part that differs, so that typing elsewhere in the text is kept.
fn edit_text(transaction: &mut TransactionMut, text: &TextRef, new: &str) {
    let old = text.get_string(transaction);
    let start = common_bytes(old.chars(), new.chars());
    let end = common_bytes(old[start..].chars().rev(), new[start..].chars().rev());
    let units = |text: &str| text.encode_utf16().count() as u32;
    let (removed, added) = (&old[start..old.len() - end], &new[start..new.len() - end]);
    if !removed.is_empty() {
        text.remove_range(transaction, units(&old[..start]), units(removed));
    }
    text.insert(transaction, units(&old[..start]), added);
}

fn common_bytes(left: impl Iterator<Item = char>, right: impl Iterator<Item = char>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).map(|(same, _)| same.len_utf8()).sum()
}

fn child<T: TryFrom<Out>>(transaction: &impl ReadTxn, map: &MapRef, key: &str) -> Option<T> {
    map.get(transaction, key)?.try_into().ok()
}

fn field(transaction: &impl ReadTxn, map: &MapRef, key: &str) -> Value {
    map.get(transaction, key).map_or(Value::Null, |value| to_value(&value.to_json(transaction)))
}

fn set(transaction: &mut TransactionMut, map: &MapRef, key: &str, value: &Value) {
    if field(transaction, map, key) != *value {
        map.insert(transaction, key, to_any(value));
    }
}

fn to_any(value: &Value) -> Any {
    convert(value, false)
}

/// Every number must be a float, since the browser's JSON cannot hold a BigInt. An integer that
/// would be rounded stays whole as text where a person reads it, and a number where a chart does.
fn convert(value: &Value, is_shown_as_data: bool) -> Any {
    let number = |digits: &str| match digits.parse::<f64>() {
        Ok(float) if float.is_finite() && !is_shown_as_data => Any::Number(float.into()),
        _ => digits.into(),
    };
    match value {
        Value::Null => Any::Null,
        Value::Bool(flag) => Any::Bool(*flag),
        Value::Number(exact) => match Number::try_i64(exact.as_f64().unwrap_or_default()) {
            Number::Float(_) if !exact.is_f64() => number(&exact.to_string()),
            safe => Any::Number(safe),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => {
            Any::Array(items.iter().map(|item| convert(item, is_shown_as_data)).collect())
        }
        Value::Object(fields) => match python_json::verbatim_number(fields) {
            Some(digits) => number(digits),
            None => {
                let fields = fields.iter().map(|(key, value)| {
                    (key.clone(), convert(value, is_shown_as_data || key == "application/json"))
                });
                Any::Map(Arc::new(fields.collect()))
            }
        },
    }
}

fn to_value(any: &Any) -> Value {
    match any {
        Any::Null | Any::Undefined | Any::Buffer(_) => Value::Null,
        Any::Bool(flag) => json!(flag),
        // Yjs has one kind of number, so a count may come as a float.
        Any::Number(number) => number.as_i64().map_or_else(|| json!(number.as_f64()), Value::from),
        Any::String(text) => json!(**text),
        Any::Array(items) => items.iter().map(to_value).collect(),
        Any::Map(fields) => {
            fields.iter().map(|(key, value)| (key.as_str(), to_value(value))).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CellType;

    fn sent(from: &Shared, change: Change) -> Vec<u8> {
        let (update, outcome) = from.apply(&[change]);
        outcome.unwrap();
        update
    }

    fn two_sides(source: &str) -> (Shared, Shared, String) {
        let (agent, person, cell) =
            (Shared::new(), Shared::new(), Cell::new(CellType::Code, source));
        let id = cell.id.clone();
        person.merge(&sent(&agent, Change::Insert { index: 0, cell })).unwrap();
        (agent, person, id)
    }

    #[test]
    fn edits_made_at_once_to_one_cell_are_both_kept() {
        let (agent, person, id) = two_sides("😀 = 1\nb = 2");
        let edit = |side, source: &str| {
            let expected = "😀 = 1\nb = 2".into();
            sent(side, Change::Source { id: id.clone(), expected, source: source.into() })
        };
        let (from_agent, from_person) =
            (edit(&agent, "😁é = 1\nb = 2"), edit(&person, "😀 = 1\nb = 2  # typed"));
        agent.merge(&from_person).unwrap();
        person.merge(&from_agent).unwrap();
        assert_eq!(agent.outline()[0].source, "😁é = 1\nb = 2  # typed");
        assert_eq!(agent.outline(), person.outline());
    }

    #[test]
    fn a_growing_stream_sends_only_its_new_text() {
        let (agent, person, id) = two_sides("");
        let show = |text: &str| {
            let outputs = vec![json!({"output_type": "stream", "name": "stdout", "text": text})];
            let update = sent(
                &agent,
                Change::Outputs { id: id.clone(), outputs, execution_count: None, running: true },
            );
            person.merge(&update).unwrap();
            assert_eq!(person.cell(0).unwrap().output_text(), text);
            update.len()
        };
        let long = "é".repeat(1000);
        assert!(show(&long) > 2000);
        assert!(show(&(long + "more")) < 100);
        show("overwritten");
    }
}
