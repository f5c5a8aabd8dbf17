//! Turns a running cell's events into the outputs that Jupyter would store.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::cell::{is_json_mime_type, join_lines};
use crate::stream_text::StreamText;
use crate::{Bundle, Cell, CellType, Change, Event, python_json};

const MAX_OUTPUTS: usize = 10_000;
const MAX_CELL_BYTES: usize = 128 << 20;
/// Leaves room for the notebook around an output, within the 128 levels that we read.
const MAX_DEPTH: usize = 100;

/// Where each display id was shown, so that a later cell can update it.
#[derive(Debug, Default)]
pub struct Displays(HashMap<String, Vec<Place>>);

/// The outputs of one run of one cell.
#[derive(Debug, Default)]
pub struct Recorder {
    id: String,
    execution_count: Option<u64>,
    outputs: Vec<Output>,
    size: usize,
    left_out: usize,
    clear_on_next_output: bool,
    displays: Displays,
    updates_elsewhere: HashMap<String, Bundle>,
    changed: bool,
}

impl Recorder {
    /// Starts on the cell with this id. [`Self::finish`] gives `displays` back.
    pub fn new(id: &str, mut displays: Displays) -> Self {
        displays.0.retain(|_, places| {
            places.retain(|place| place.id != id);
            !places.is_empty()
        });
        Self { id: id.into(), displays, changed: true, ..Self::default() }
    }

    pub fn record(&mut self, event: Event) {
        self.changed = true;
        match event {
            Event::ExecuteInput { execution_count, .. } => self.execution_count = execution_count,
            Event::ClearOutput { wait: true } => self.clear_on_next_output = true,
            Event::ClearOutput { wait: false } => self.clear(),
            Event::Stream { name, text } => self.stream(name, &text),
            Event::UpdateDisplayData(bundle) => self.update(&storable(bundle)),
            Event::DisplayData(bundle) => self.display(bundle, Kind::Display),
            Event::ExecuteResult { bundle, execution_count } => {
                self.display(bundle, Kind::Result(execution_count))
            }
            Event::Error { ename, evalue, traceback } => {
                let error = json!({"output_type": "error", "ename": ename, "evalue": evalue, "traceback": traceback});
                self.push(Output::Error(error));
            }
        }
    }

    /// What brings the notebook up to date while the cell runs, if there is any news.
    pub fn progress(&mut self) -> Option<Vec<Change>> {
        std::mem::take(&mut self.changed).then(|| self.changes(true))
    }

    /// The last changes, and a cell that holds the outputs alone.
    pub fn finish(mut self, displays: &mut Displays) -> (Vec<Change>, Cell) {
        let changes = self.changes(false);
        let mut cell = Cell { id: self.id.clone(), ..Cell::new(CellType::Code, "") };
        cell.fields["outputs"] = self.stored_outputs().into();
        cell.fields["execution_count"] = json!(self.execution_count);
        for (index, output) in self.outputs.iter().enumerate() {
            if let Output::Rich(bundle, kind) = output
                && let Some(display_id) = bundle.display_id()
            {
                let (id, execution_count) = (self.id.clone(), self.execution_count);
                let place = Place { id, execution_count, index, kind: *kind };
                self.displays.0.entry(display_id.into()).or_default().push(place);
            }
        }
        *displays = self.displays;
        (changes, cell)
    }

    fn changes(&self, running: bool) -> Vec<Change> {
        let (id, execution_count) = (self.id.clone(), self.execution_count);
        let mut changes =
            vec![Change::Outputs { id, outputs: self.stored_outputs(), execution_count, running }];
        for (display_id, bundle) in &self.updates_elsewhere {
            changes.extend(self.displays.0[display_id].iter().map(|place| Change::Display {
                id: place.id.clone(),
                execution_count: place.execution_count,
                index: place.index,
                output: place.kind.output(bundle),
            }));
        }
        changes
    }

    fn stored_outputs(&self) -> Vec<Value> {
        let stream =
            |name: &str, text: String| json!({"output_type": "stream", "name": name, "text": text});
        let stored = self.outputs.iter().map(|output| match output {
            Output::Stream(name, text) => stream(name, text.text()),
            Output::Rich(bundle, kind) => kind.output(bundle),
            Output::Error(error) => error.clone(),
        });
        let notice = (self.left_out > 0).then(|| {
            let limits = format!("{MAX_OUTPUTS} outputs and {} MiB", MAX_CELL_BYTES >> 20);
            let text = format!("[{} outputs left out: a cell keeps {limits}]\n", self.left_out);
            stream("stderr", text)
        });
        stored.chain(notice).collect()
    }

    fn clear(&mut self) {
        self.outputs.clear();
        (self.size, self.left_out, self.clear_on_next_output) = (0, 0, false);
    }

    fn stream(&mut self, name: String, text: &str) {
        if !self.clear_on_next_output
            && self.left_out == 0
            && let Some(Output::Stream(last_name, stream)) = self.outputs.last_mut()
            && *last_name == name
        {
            self.size -= stream.size();
            stream.push(text);
            self.size += stream.size();
        } else if !text.is_empty() {
            let mut stream = StreamText::default();
            stream.push(text);
            self.push(Output::Stream(name, stream));
        }
    }

    fn display(&mut self, bundle: Bundle, kind: Kind) {
        let bundle = storable(bundle);
        self.update(&bundle);
        self.push(Output::Rich(bundle, kind));
    }

    fn update(&mut self, bundle: &Bundle) {
        let Some(display_id) = bundle.display_id() else { return };
        let size = bundle_size(bundle);
        for output in &mut self.outputs {
            if let Output::Rich(shown, _) = output
                && shown.display_id() == Some(display_id)
            {
                match self.size - bundle_size(shown) + size {
                    total @ ..=MAX_CELL_BYTES => (self.size, *shown) = (total, bundle.clone()),
                    _ => self.left_out += 1,
                }
            }
        }
        if self.displays.0.contains_key(display_id) {
            self.updates_elsewhere.insert(display_id.into(), bundle.clone());
        }
    }

    fn push(&mut self, output: Output) {
        if self.clear_on_next_output {
            self.clear();
        }
        // The error that ends a flood is kept, as it matters most.
        let (size, slack) = match &output {
            Output::Stream(_, text) => (text.size(), 1),
            Output::Rich(bundle, _) => (bundle_size(bundle), 1),
            Output::Error(error) => (size_of(error), 2),
        };
        if self.outputs.len() < MAX_OUTPUTS * slack && self.size + size <= MAX_CELL_BYTES * slack {
            self.size += size;
            self.outputs.push(output);
        } else {
            self.left_out += 1;
        }
    }
}

#[derive(Debug)]
enum Output {
    Stream(String, StreamText),
    Rich(Bundle, Kind),
    Error(Value),
}

#[derive(Debug, Clone, Copy)]
enum Kind {
    Display,
    Result(Option<u64>),
}

impl Kind {
    fn output(self, bundle: &Bundle) -> Value {
        let mut output = json!({"output_type": "display_data", "data": bundle.data, "metadata": bundle.metadata});
        if let Self::Result(execution_count) = self {
            output["output_type"] = json!("execute_result");
            output["execution_count"] = json!(execution_count);
        }
        output
    }
}

#[derive(Debug)]
struct Place {
    id: String,
    execution_count: Option<u64>,
    index: usize,
    kind: Kind,
}

/// Code can display anything at all, and the notebook must stay valid and readable.
fn storable(mut bundle: Bundle) -> Bundle {
    bundle.metadata.retain(|_, value| depth_of(value) <= MAX_DEPTH);
    bundle.data.retain(|_, value| depth_of(value) <= MAX_DEPTH);
    for (_, value) in bundle.data.iter_mut().filter(|(mime_type, _)| !is_json_mime_type(mime_type))
    {
        join_lines(value);
        if !value.is_string() {
            *value = python_json::to_string(value).into();
        }
    }
    bundle
}

fn depth_of(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth_of).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth_of).max().unwrap_or(0),
        _ => 0,
    }
}

fn bundle_size(bundle: &Bundle) -> usize {
    fields_size(&bundle.data) + fields_size(&bundle.metadata) + fields_size(&bundle.transient)
}

fn fields_size(fields: &Map<String, Value>) -> usize {
    fields.iter().map(|(key, value)| key.len() + size_of(value)).sum()
}

/// Roughly the bytes that a value takes in the file.
fn size_of(value: &Value) -> usize {
    16 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size_of).sum(),
        Value::Object(fields) => fields_size(fields),
        _ => 0,
    }
}
