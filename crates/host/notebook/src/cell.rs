//! One cell. It is held as JSON, so that fields unknown to us are kept.

use anstream::adapter::strip_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::python_json;

/// A cell whose multi-line strings are joined, as in nbformat's in-memory form.
#[derive(Debug, Clone, PartialEq)]
pub struct Cell {
    pub(crate) id: String,
    pub(crate) fields: Map<String, Value>,
}

/// A cell without its outputs.
#[derive(Debug, Clone, PartialEq)]
pub struct Outline {
    pub id: String,
    pub cell_type: String,
    pub source: String,
    pub execution_count: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CellType {
    #[default]
    Code,
    Markdown,
    Raw,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SlideType {
    Slide,
    Subslide,
    Fragment,
    Skip,
    Notes,
}

/// A picture among a cell's outputs: SVG as text, any other kind as base64.
#[derive(Debug, PartialEq, Eq)]
pub struct Image<'a> {
    pub mime_type: &'static str,
    pub data: &'a str,
}

impl Outline {
    pub fn is_code(&self) -> bool {
        self.cell_type == "code"
    }
}

impl Cell {
    pub fn new(cell_type: CellType, source: &str) -> Self {
        let fields = json!({"cell_type": cell_type, "source": source});
        let cell = Self::from_json(fields).expect("a new cell is valid");
        Self { id: new_id(), ..cell }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn cell_type(&self) -> &str {
        self.text("cell_type")
    }

    pub fn is_code(&self) -> bool {
        self.cell_type() == "code"
    }

    pub fn source(&self) -> &str {
        self.text("source")
    }

    pub fn execution_count(&self) -> Option<u64> {
        self.fields.get("execution_count")?.as_u64()
    }

    pub fn outputs(&self) -> &[Value] {
        self.fields.get("outputs").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn outline(&self) -> Outline {
        Outline {
            id: self.id.clone(),
            cell_type: self.cell_type().to_owned(),
            source: self.source().to_owned(),
            execution_count: self.execution_count(),
        }
    }

    /// Sets or removes the slide type, and keeps the rest of the slideshow metadata.
    pub fn set_slide_type(&mut self, slide_type: Option<SlideType>) {
        let Some(Value::Object(metadata)) = self.fields.get_mut("metadata") else { return };
        if let Some(slideshow) = with_slide_type(metadata.remove("slideshow"), slide_type) {
            metadata.insert("slideshow".into(), slideshow);
        }
    }

    /// The outputs as plain text, errors included, with no colour codes.
    pub fn output_text(&self) -> String {
        let mut text = String::new();
        let mut after_stream = false;
        for output in self.outputs() {
            let is_stream = output["output_type"] == "stream";
            let part = output_text(output);
            let continues = (is_stream && after_stream) || text.is_empty() || text.ends_with('\n');
            if !continues && !part.is_empty() {
                text.push('\n');
            }
            text.push_str(&part);
            after_stream = is_stream;
        }
        text
    }

    /// One picture for each output that has any, in the most widely understood format it offers.
    pub fn images(&self) -> Vec<Image<'_>> {
        const TYPES: [&str; 5] =
            ["image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml"];
        let outputs = self.outputs().iter();
        outputs
            .filter_map(|output| {
                TYPES.into_iter().find_map(|mime_type| {
                    Some(Image { mime_type, data: output["data"][mime_type].as_str()? })
                })
            })
            .collect()
    }

    /// Reads a cell as stored. Its id is left empty if it has no valid one.
    pub(crate) fn from_json(cell: Value) -> Result<Self, String> {
        let Value::Object(mut fields) = cell else { return Err("is not an object".into()) };
        let id = match fields.remove("id") {
            Some(Value::String(id)) if is_valid_id(&id) => id,
            _ => String::new(),
        };
        let cell_type =
            fields.get("cell_type").and_then(Value::as_str).ok_or("has no cell_type")?;
        let (is_code, is_text) = (cell_type == "code", matches!(cell_type, "markdown" | "raw"));
        let metadata = fields.entry("metadata").or_insert_with(|| json!({}));
        metadata.as_object_mut().ok_or("has metadata that is not an object")?.remove("trusted");
        if is_code {
            fields.entry("execution_count").or_insert(Value::Null);
            let outputs = fields.entry("outputs").or_insert_with(|| json!([]));
            let outputs = outputs.as_array().ok_or("has outputs that are not a list")?;
            if !outputs.iter().all(|output| output["output_type"].is_string()) {
                return Err("has an output with no output_type".into());
            }
        }
        for_each_text(&mut fields, |value, _| join_lines(value));
        if (is_code || is_text) && !fields.get("source").is_some_and(Value::is_string) {
            return Err("has no source text".into());
        }
        Ok(Self { id, fields })
    }

    /// The cell as stored, with long texts as lists of lines.
    pub(crate) fn to_json(&self, with_id: bool) -> Value {
        let mut fields = self.fields.clone();
        for_each_text(&mut fields, |value, is_split| {
            if let (Value::String(text), true) = (&*value, is_split) {
                *value = python_json::split_lines(text).into();
            }
        });
        if with_id {
            fields.insert("id".into(), self.id.clone().into());
        }
        fields.into()
    }

    fn text(&self, key: &str) -> &str {
        self.fields.get(key).and_then(Value::as_str).unwrap_or_default()
    }
}

pub(crate) fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()[..12].to_owned()
}

pub(crate) fn is_json_mime_type(mime_type: &str) -> bool {
    mime_type == "application/json"
        || (mime_type.starts_with("application/") && mime_type.ends_with("+json"))
}

/// The `slideshow` metadata after a change of slide type, or nothing if it is left empty.
pub(crate) fn with_slide_type(
    slideshow: Option<Value>,
    slide_type: Option<SlideType>,
) -> Option<Value> {
    let mut slideshow = match slideshow {
        Some(Value::Object(slideshow)) => slideshow,
        _ => Map::new(),
    };
    match slide_type {
        Some(slide_type) => slideshow.insert("slide_type".into(), json!(slide_type)),
        None => slideshow.remove("slide_type"),
    };
    (!slideshow.is_empty()).then(|| slideshow.into())
}

pub(crate) fn join_lines(value: &mut Value) {
    let lines = value
        .as_array()
        .and_then(|lines| lines.iter().map(Value::as_str).collect::<Option<String>>());
    if let Some(text) = lines {
        *value = text.into();
    }
}

fn is_valid_id(id: &str) -> bool {
    (1..=64).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Visits each value that may be stored as a list of lines, saying whether nbformat stores it so.
fn for_each_text(fields: &mut Map<String, Value>, visit: impl Fn(&mut Value, bool)) {
    let visit_bundle = |bundle: &mut Value| {
        for (mime_type, value) in bundle.as_object_mut().into_iter().flatten() {
            if !is_json_mime_type(mime_type) {
                let is_split = mime_type.starts_with("text/")
                    || matches!(mime_type.as_str(), "application/javascript" | "image/svg+xml");
                visit(value, is_split);
            }
        }
    };
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("source", source) => visit(source, true),
            ("attachments", Value::Object(attachments)) => {
                attachments.values_mut().for_each(visit_bundle)
            }
            ("outputs", Value::Array(outputs)) => {
                for output in outputs {
                    match output["output_type"].as_str() {
                        Some("stream") => output.get_mut("text").map(|text| visit(text, true)),
                        Some("display_data" | "execute_result") => {
                            output.get_mut("data").map(visit_bundle)
                        }
                        _ => None,
                    };
                }
            }
            _ => {}
        }
    }
}

fn output_text(output: &Value) -> String {
    let text = |value: &Value| strip_str(value.as_str().unwrap_or_default()).to_string();
    match output["output_type"].as_str() {
        Some("stream") => text(&output["text"]),
        Some("error") => {
            let lines: Vec<_> =
                output["traceback"].as_array().into_iter().flatten().map(text).collect();
            let (traceback, name) = (lines.join("\n"), text(&output["ename"]));
            if traceback.is_empty() {
                format!("{name}: {}", text(&output["evalue"]))
            } else if traceback.contains(&name) {
                traceback
            } else {
                format!("{name}: {}\n{traceback}", text(&output["evalue"]))
            }
        }
        _ => {
            // Markdown, HTML and the like have only a placeholder as their plain text.
            let data = &output["data"];
            let plain = text(&data["text/plain"]);
            let is_placeholder = plain.is_empty() || plain.starts_with("<IPython.core.display.");
            let rich = ["text/markdown", "text/latex", "text/html"]
                .into_iter()
                .find_map(|kind| data.get(kind));
            match (is_placeholder, rich, data.get("application/json")) {
                (true, Some(rich), _) => text(rich),
                (true, None, Some(json)) => python_json::to_string(json),
                _ => plain,
            }
        }
    }
}
