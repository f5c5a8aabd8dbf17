use serde_json::{Value, json};
use takeback_notebook::{Cell, CellType, Change, Displays, Event, Notebook, Recorder};

#[derive(Default)]
struct Sheet {
    notebook: Notebook,
    displays: Displays,
}

impl Sheet {
    fn run(&mut self, messages: impl IntoIterator<Item = (&'static str, Value)>) -> Cell {
        let cell = Cell::new(CellType::Code, "");
        let mut recorder = Recorder::new(cell.id(), std::mem::take(&mut self.displays));
        self.notebook.apply(&Change::Insert { index: usize::MAX, cell }).unwrap();
        for (message_type, content) in messages {
            recorder.record(Event::from_message(message_type, content).unwrap());
        }
        let (changes, cell) = recorder.finish(&mut self.displays);
        changes.iter().for_each(|change| self.notebook.apply(change).unwrap());
        cell
    }

    fn texts(&self) -> Vec<String> {
        let saved = Notebook::parse(&self.notebook.to_chunks().concat(), None).unwrap();
        saved.cells().map(Cell::output_text).collect()
    }
}

fn print(name: &str, text: &str) -> (&'static str, Value) {
    ("stream", json!({"name": name, "text": text}))
}

fn shown(text: &str, display_id: &str) -> Value {
    json!({"data": {"text/plain": text}, "metadata": null, "transient": {"display_id": display_id}})
}

#[test]
fn neighbouring_streams_of_one_name_are_one_output() {
    let cell = Sheet::default().run([
        print("stdout", "a"),
        print("stdout", "b\n"),
        print("stderr", "c"),
        print("stdout", "d"),
    ]);
    let texts: Vec<_> = cell.outputs().iter().map(|output| &output["text"]).collect();
    assert_eq!(texts, ["ab\n", "c", "d"]);
}

#[test]
fn a_clear_that_waits_happens_only_at_the_next_output() {
    let clear = |wait| ("clear_output", json!({"wait": wait}));
    let mut sheet = Sheet::default();
    sheet.run([print("stdout", "a"), clear(true)]);
    sheet.run([print("stdout", "a"), clear(true), print("stdout", "b")]);
    sheet.run([print("stdout", "a"), clear(false)]);
    assert_eq!(sheet.texts(), ["a", "b", ""]);
}

#[test]
fn an_update_reaches_every_cell_that_shows_the_display() {
    let mut sheet = Sheet::default();
    sheet.run([("display_data", shown("old", "x")), ("display_data", shown("other", "y"))]);
    let cell = sheet
        .run([("display_data", shown("newer", "x")), ("update_display_data", shown("new", "x"))]);
    assert_eq!(sheet.texts(), ["new\nother", "new"]);
    assert_eq!(
        cell.outputs(),
        [json!({"output_type": "display_data", "data": {"text/plain": "new"}, "metadata": {}})]
    );
}

#[test]
fn the_error_after_a_flood_of_outputs_is_kept() {
    let flood = (0..30_000).map(|index| print(["stdout", "stderr"][index % 2], "x"));
    let error = json!({"ename": "E", "evalue": "v", "traceback": ["\u{1b}[0;31mE\u{1b}[0m: v"]});
    let cell = Sheet::default().run(flood.chain([("error", error)]));
    assert_eq!(cell.outputs().len(), 10_002);
    assert!(cell.output_text().contains("x\nE: v\n[20000 outputs left out"));
}

#[test]
fn no_display_makes_the_notebook_unreadable() {
    let deep = (0..126).fold(json!(0), |inner, _| json!([inner]));
    let mut sheet = Sheet::default();
    sheet.run([("display_data", json!({"data": {"application/json": deep, "text/plain": 3}}))]);
    assert_eq!(sheet.texts(), ["3"]);
}
