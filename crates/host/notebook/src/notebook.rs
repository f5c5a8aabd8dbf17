//! A whole notebook, read from and written to the bytes of an `.ipynb` file.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::cell::new_id;
use crate::{Cell, Change, Error, Result, python_json};

/// A notebook of format 4. A clone shares its cells, so it is cheap.
#[derive(Debug, Clone)]
pub struct Notebook {
    cells: Vec<Arc<Entry>>,
    /// Every top-level field but `cells`.
    fields: Arc<Map<String, Value>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Info {
    pub cell_count: usize,
    pub metadata: Value,
    /// Whether there are changes that the file does not have yet.
    pub modified: bool,
    /// Whether a front end would show every output without asking.
    pub trusted: bool,
}

impl Default for Notebook {
    fn default() -> Self {
        let metadata = json!({
            "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
            "language_info": {"name": "python"},
        });
        let fields = [("metadata", metadata), ("nbformat", json!(4)), ("nbformat_minor", json!(5))];
        let fields = fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        Self { cells: Vec::new(), fields: Arc::new(fields) }
    }
}

impl Notebook {
    /// Reads a file's bytes, or says what is wrong with them.
    ///
    /// Cells with no id of their own, as before format 4.5, take those of their like in `earlier`.
    pub fn parse(bytes: &[u8], earlier: Option<&Self>) -> Result<Self, String> {
        let text = takeback_shared::text::decode(bytes).map_err(|error| error.to_string())?;
        let root = python_json::parse(&text).map_err(|error| why_not_json(&text, &error))?;
        let Value::Object(mut fields) = root else { return Err("it is not a JSON object".into()) };
        match fields.get("nbformat").and_then(Value::as_u64) {
            Some(4) => {}
            Some(old @ ..4) => {
                return Err(format!(
                    "it has the old format {old}; `jupyter nbconvert --to notebook` converts it to format 4"
                ));
            }
            Some(new) => return Err(format!("it has format {new}, and only format 4 is known")),
            None => return Err("it has no `nbformat` number".into()),
        }
        let Some(Value::Array(cells)) = fields.remove("cells") else {
            return Err("it has no list of `cells`".into());
        };
        let metadata = fields.entry("metadata").or_insert_with(|| json!({}));
        let metadata = metadata.as_object_mut().ok_or("its `metadata` is not an object")?;
        for transient in ["orig_nbformat", "orig_nbformat_minor", "signature"] {
            metadata.remove(transient);
        }
        fields.entry("nbformat_minor").or_insert(json!(0));

        let has_ids = has_ids(&fields);
        let mut read = Vec::with_capacity(cells.len());
        for (index, stored) in cells.into_iter().enumerate() {
            // Some editors give ids to the cells of older formats. Those are not ours to drop.
            let stores_id = has_ids || stored.get("id").is_some();
            let cell = Cell::from_json(stored).map_err(|fault| format!("cell {index} {fault}"))?;
            read.push(Entry { cell, stores_id, stored: OnceLock::new() });
        }
        assign_ids(&mut read, earlier.map_or(&[], |earlier| &earlier.cells));
        Ok(Self { cells: read.into_iter().map(Arc::new).collect(), fields: Arc::new(fields) })
    }

    /// The pieces of the file that Python's nbformat would write. Only changed cells are encoded.
    pub fn to_chunks(&self) -> Vec<Bytes> {
        let (mut head, mut tail) = (b"{".to_vec(), Vec::new());
        for (key, value) in python_json::sorted(&self.fields) {
            if key.as_str() < "cells" {
                python_json::write_field(&mut head, key, value, 1);
                head.push(b',');
            } else {
                tail.push(b',');
                python_json::write_field(&mut tail, key, value, 1);
            }
        }
        head.extend(b"\n \"cells\": [");
        tail.extend(b"\n}\n");

        let mut chunks = vec![Bytes::from(head)];
        for (index, entry) in self.cells.iter().enumerate() {
            chunks.push(entry.stored().slice(usize::from(index == 0)..));
        }
        chunks.push(Bytes::from_static(if self.cells.is_empty() { b"]" } else { b"\n ]" }));
        chunks.push(tail.into());
        chunks
    }

    pub fn cells(&self) -> impl ExactSizeIterator<Item = &Cell> {
        self.cells.iter().map(|entry| &entry.cell)
    }

    pub fn metadata(&self) -> &Value {
        &self.fields["metadata"]
    }

    pub fn apply(&mut self, change: &Change) -> Result<()> {
        change.check(|id| {
            let index = self.position(id).ok()?;
            Some((index, self.cells[index].cell.source().to_owned()))
        })?;
        match change {
            Change::Insert { index, cell } => {
                if self.position(&cell.id).is_err() {
                    let stores_id = has_ids(&self.fields);
                    let entry = Entry { cell: cell.clone(), stores_id, stored: OnceLock::new() };
                    self.cells.insert(self.cells.len().min(*index), Arc::new(entry));
                }
            }
            Change::Remove { id, .. } => self.cells.retain(|entry| entry.cell.id != *id),
            Change::Move { id, index } => {
                let entry = self.cells.remove(self.position(id)?);
                self.cells.insert(self.cells.len().min(*index), entry);
            }
            Change::Source { id, source, .. } => {
                self.cell_mut(id)?.fields.insert("source".into(), source.as_str().into());
            }
            Change::Slide { id, slide_type } => self.cell_mut(id)?.set_slide_type(*slide_type),
            Change::Outputs { id, outputs, execution_count, running: _ } => {
                let cell = self.cell_mut(id)?;
                if cell.is_code() {
                    cell.fields.insert("outputs".into(), outputs.as_slice().into());
                    cell.fields.insert("execution_count".into(), json!(execution_count));
                }
            }
            Change::Display { id, execution_count, index, output } => {
                if let Ok(cell) = self.cell_mut(id)
                    && cell.execution_count() == *execution_count
                    && *index < cell.outputs().len()
                {
                    cell.fields["outputs"][*index] = output.clone();
                }
            }
            Change::Metadata { key, value } => {
                Arc::make_mut(&mut self.fields)["metadata"][key] = value.clone();
            }
        }
        Ok(())
    }

    /// Whether a clone still equals its original. Only the cells that they no longer share are compared.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let mut pairs = self.cells.iter().zip(&other.cells);
        Arc::ptr_eq(&self.fields, &other.fields)
            && self.cells.len() == other.cells.len()
            && pairs.all(|(ours, theirs)| Arc::ptr_eq(ours, theirs) || ours.cell == theirs.cell)
    }

    fn position(&self, id: &str) -> Result<usize> {
        self.cells
            .iter()
            .rposition(|entry| entry.cell.id == id)
            .ok_or_else(|| Error::CellGone(id.into()))
    }

    fn cell_mut(&mut self, id: &str) -> Result<&mut Cell> {
        let position = self.position(id)?;
        let entry = Arc::make_mut(&mut self.cells[position]);
        entry.stored.take();
        Ok(&mut entry.cell)
    }
}

#[derive(Debug, Clone)]
struct Entry {
    cell: Cell,
    stores_id: bool,
    stored: OnceLock<Bytes>,
}

impl Entry {
    /// The cell's part of the file, starting with the comma that parts it from the one before.
    fn stored(&self) -> &Bytes {
        self.stored.get_or_init(|| {
            let mut out = b",\n  ".to_vec();
            python_json::write(&mut out, &self.cell.to_json(self.stores_id), 2);
            out.into_boxed_slice().into()
        })
    }
}

fn has_ids(fields: &Map<String, Value>) -> bool {
    fields["nbformat_minor"].as_u64() >= Some(5)
}

/// Gives each cell that lacks a unique id the id of an earlier cell with the same source, or else
/// of the one that stood in its place if no cell came or went, or else a new one.
fn assign_ids(cells: &mut [Entry], earlier: &[Arc<Entry>]) {
    let mut taken = HashSet::new();
    let mut lacking = Vec::new();
    for (index, Entry { cell, .. }) in cells.iter().enumerate() {
        if cell.id.is_empty() || !taken.insert(cell.id.clone()) {
            lacking.push(index);
        }
    }
    let mut by_source: HashMap<&str, VecDeque<&String>> = HashMap::new();
    for entry in earlier.iter().filter(|entry| !taken.contains(&entry.cell.id)) {
        by_source.entry(entry.cell.source()).or_default().push_back(&entry.cell.id);
    }
    lacking.retain(|&index| {
        let cell = &mut cells[index].cell;
        let Some(id) = by_source.get_mut(cell.source()).and_then(VecDeque::pop_front) else {
            return true;
        };
        taken.insert(id.clone());
        cell.id = id.clone();
        false
    });
    for index in lacking {
        let in_place = earlier
            .get(index)
            .filter(|entry| earlier.len() == cells.len() && !taken.contains(&entry.cell.id));
        cells[index].cell.id = in_place.map_or_else(new_id, |entry| entry.cell.id.clone());
    }
}

fn why_not_json(text: &str, error: &serde_json::Error) -> String {
    if let Some(line) = text.lines().position(|line| line.starts_with("<<<<<<< ")) {
        format!("it has an unresolved merge conflict at line {}", line + 1)
    } else if text.starts_with("version https://git-lfs") {
        "it is a Git LFS pointer; run `git lfs pull`".into()
    } else if error.is_eof() {
        format!("it is cut short at line {}", error.line())
    } else {
        format!("it is not valid JSON ({error})")
    }
}
