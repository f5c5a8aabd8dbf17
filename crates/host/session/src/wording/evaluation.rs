//! What an expression came to inside a running cell.

use takeback_wire::{self as wire, Frame};

use super::refusal::Refusal;

pub struct Evaluation {
    /// A line on where the cell was, then what the expression printed, then its value or error.
    pub text: String,
    pub is_error: bool,
}

impl From<wire::Evaluation> for Evaluation {
    fn from(wire::Evaluation { frame, printed, value }: wire::Evaluation) -> Self {
        let place = frame.map_or("with no cell's code running".to_owned(), place);
        let (Ok(text) | Err(text)) = &value;
        let gap = if printed.is_empty() { "" } else { "\n" };
        Self { text: format!("Evaluated {place}:\n{printed}{gap}{text}"), is_error: value.is_err() }
    }
}

impl From<Refusal> for Evaluation {
    fn from(refusal: Refusal) -> Self {
        Self { text: format!("Not evaluated. {refusal}"), is_error: true }
    }
}

fn place(Frame { file, cell, line, function, .. }: Frame) -> String {
    let source = cell.map_or(format!("{file:.200}"), |cell| format!("cell {cell}"));
    match function.as_str() {
        "<module>" => format!("at line {line} of {source}"),
        _ => format!("at line {line} of {source}, in {function:.200}"),
    }
}
