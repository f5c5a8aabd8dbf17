//! JSON or YAML, as a tree whose nodes know their lines.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use super::problem::{MAX_DEPTH, MAX_SIZE, Problem};

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// For a value in a map, the line of its key.
    pub line: usize,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Scalar(Value),
    List(Vec<Node>),
    /// Duplicate keys are kept, so that they can be reported.
    Map(Vec<(String, Node)>),
}

pub(super) fn parse(bytes: &[u8]) -> Result<Node, Problem> {
    if bytes.len() > MAX_SIZE {
        return Err(problem(1, format!("the file is larger than the limit of {MAX_SIZE} bytes")));
    }
    let text = decode(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    let text = text.trim_start_matches('\u{feff}');
    // YAML's parser would take most JSON, but not its tabs and surrogate pairs.
    match serde_json::from_str::<&RawValue>(text) {
        Ok(root) => Json::new(text).node(root, 0),
        Err(json) => Yaml::new(text).document().map_err(|yaml| syntax_problem(text, &json, yaml)),
    }
}

impl Node {
    pub(super) fn is_null(&self) -> bool {
        matches!(self.kind, Kind::Scalar(Value::Null))
    }

    pub(super) fn has_key(&self, wanted: &str) -> bool {
        matches!(&self.kind, Kind::Map(map) if map.iter().any(|(key, _)| key.eq_ignore_ascii_case(wanted)))
    }

    /// A string, or a number or boolean that YAML let someone write without quotes.
    pub(super) fn scalar_text(&self) -> Option<String> {
        match &self.kind {
            Kind::Scalar(Value::String(text)) => Some(text.clone()),
            Kind::Scalar(value) if !value.is_null() => Some(value.to_string()),
            _ => None,
        }
    }

    pub(super) fn to_value(&self) -> Value {
        match &self.kind {
            Kind::Scalar(value) => value.clone(),
            Kind::List(list) => list.iter().map(Self::to_value).collect(),
            Kind::Map(map) => {
                map.iter().map(|(key, node)| (key.clone(), node.to_value())).collect()
            }
        }
    }

    /// About the bytes that the node takes when written out, and its levels of nesting.
    fn extent(&self) -> (usize, usize) {
        let add = |(size, depth): (usize, usize), (key, node): (usize, &Node)| {
            let (child_size, child_depth) = node.extent();
            (size + key + child_size, depth.max(child_depth + 1))
        };
        match &self.kind {
            Kind::Scalar(value) => (2 + value.as_str().map_or(0, str::len), 0),
            Kind::List(list) => list.iter().map(|node| (0, node)).fold((2, 1), add),
            Kind::Map(map) => map.iter().map(|(key, node)| (key.len(), node)).fold((2, 1), add),
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Scalar(Value::Null) => write!(formatter, "nothing"),
            Kind::Scalar(value) => write!(formatter, "{:.80}", value.to_string()),
            Kind::List(_) => write!(formatter, "a list"),
            Kind::Map(_) => write!(formatter, "a map"),
        }
    }
}

fn problem(line: usize, message: impl Into<String>) -> Problem {
    Problem { line, message: message.into() }
}

/// The most useful account of a text that is neither JSON nor YAML.
fn syntax_problem(text: &str, json: &serde_json::Error, yaml: Problem) -> Problem {
    let has_false_space = |line: &str| line.contains(":\u{a0}") || line.starts_with('\u{a0}');
    let body = text.trim_start().strip_prefix('{').unwrap_or_default();
    if let Some(index) = text.lines().position(has_false_space) {
        problem(index + 1, "a no-break space, as from a web page; use a plain space")
    } else if body.trim_start().starts_with(['"', '/']) {
        problem(json.line(), format!("invalid JSON: {json}"))
    } else {
        yaml
    }
}

fn check_depth(line: usize, depth: usize) -> Result<(), Problem> {
    if depth > MAX_DEPTH {
        return Err(problem(line, format!("nested deeper than the limit of {MAX_DEPTH} levels")));
    }
    Ok(())
}

fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Problem> {
    // This also refuses a NUL, which the YAML parser would take for the end of the file.
    takeback_shared::text::decode(bytes).map_err(|error| {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let before = valid.split('\0').next().unwrap_or_default();
        let cause = if before.len() < valid.len() { "a NUL character: " } else { "" };
        problem(1 + before.matches('\n').count(), format!("{cause}{error}"))
    })
}

struct Json<'a> {
    text: &'a str,
    line_ends: Vec<usize>,
}

impl<'a> Json<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, line_ends: text.match_indices('\n').map(|(place, _)| place).collect() }
    }

    fn node(&self, raw: &RawValue, depth: usize) -> Result<Node, Problem> {
        let (text, line) = (raw.get(), self.line(raw));
        let invalid = |error: serde_json::Error| problem(line, format!("invalid JSON: {error}"));
        check_depth(line, depth + usize::from(text.starts_with(['{', '['])))?;
        let kind = if text.starts_with('{') {
            let entries = serde_json::Deserializer::from_str(text).deserialize_map(RawEntries);
            let entries = entries.map_err(invalid)?.into_iter().map(|(key, value)| {
                let node = Node { line: self.line(key), ..self.node(value, depth + 1)? };
                Ok((serde_json::from_str(key.get()).map_err(invalid)?, node))
            });
            Kind::Map(entries.collect::<Result<_, _>>()?)
        } else if text.starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(invalid)?;
            Kind::List(
                items.iter().map(|item| self.node(item, depth + 1)).collect::<Result<_, _>>()?,
            )
        } else {
            Kind::Scalar(serde_json::from_str(text).map_err(invalid)?)
        };
        Ok(Node { line, kind })
    }

    /// A raw value borrows from the text, so its address gives its place.
    fn line(&self, raw: &RawValue) -> usize {
        let place = raw.get().as_ptr().addr() - self.text.as_ptr().addr();
        1 + self.line_ends.partition_point(|end| *end < place)
    }
}

struct RawEntries;

impl<'de> Visitor<'de> for RawEntries {
    type Value = Vec<(&'de RawValue, &'de RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

struct Yaml<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    /// What aliases have added to the document, since a few lines of them can fill any memory.
    copied: usize,
}

impl<'a> Yaml<'a> {
    fn new(text: &'a str) -> Self {
        Self { parser: Parser::new_from_str(text), anchors: HashMap::new(), copied: 0 }
    }

    fn document(mut self) -> Result<Node, Problem> {
        let mut root = None;
        loop {
            match self.next_event()? {
                (Event::StreamEnd, _) => return root.ok_or(problem(1, "the file is empty")),
                (Event::DocumentStart(_), line) => {
                    let node = self.next_node(0)?.filter(|node| !node.is_null());
                    if root.is_some() && node.is_some() {
                        return Err(problem(
                            line,
                            "a second YAML document; a file holds one policy",
                        ));
                    }
                    root = root.or(node);
                }
                _ => {}
            }
        }
    }

    fn next_event(&mut self) -> Result<(Event<'a>, usize), Problem> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(error)) => {
                Err(problem(error.marker().line(), format!("invalid YAML: {}", error.info())))
            }
            None => Ok((Event::StreamEnd, 1)),
        }
    }

    /// `None` at the end of the enclosing list or map.
    fn next_node(&mut self, depth: usize) -> Result<Option<Node>, Problem> {
        let (event, line) = self.next_event()?;
        let (kind, anchor) = match event {
            // An unquoted `!pip` is a tag to YAML, and would leave an empty or shortened value.
            Event::Scalar(_, _, _, Some(tag)) if !tag.is_yaml_core_schema() => {
                return Err(problem(line, "a value that starts with ! needs quotes"));
            }
            Event::Scalar(text, style, anchor, tag) => {
                let plain =
                    style == ScalarStyle::Plain && tag.is_none_or(|tag| tag.suffix != "str");
                (Kind::Scalar(if plain { plain_scalar(&text) } else { text.into() }), anchor)
            }
            Event::SequenceStart(anchor, _) => {
                check_depth(line, depth + 1)?;
                let items = std::iter::from_fn(|| self.next_node(depth + 1).transpose());
                (Kind::List(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(anchor, _) => {
                check_depth(line, depth + 1)?;
                (Kind::Map(self.entries(depth + 1)?), anchor)
            }
            Event::Alias(anchor) => (self.copy(anchor, line, depth)?, 0),
            _ => return Ok(None),
        };
        let node = Node { line, kind };
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<(String, Node)>, Problem> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        while let Some(key) = self.next_node(depth)? {
            let line = key.line;
            let key = key.scalar_text().ok_or_else(|| problem(line, format!("{key} is no key")))?;
            let kind = self.next_node(depth)?.map_or(Kind::Scalar(Value::Null), |node| node.kind);
            match (key.as_str(), kind) {
                ("<<", Kind::Map(map)) => merged.extend(map),
                (_, kind) => entries.push((key, Node { line, kind })),
            }
        }
        let own: std::collections::HashSet<_> = entries.iter().map(|(key, _)| key).collect();
        merged.retain(|(key, _)| !own.contains(key));
        entries.append(&mut merged);
        Ok(entries)
    }

    fn copy(&mut self, anchor: usize, line: usize, depth: usize) -> Result<Kind, Problem> {
        let node =
            self.anchors.get(&anchor).ok_or(problem(line, "an alias inside its own anchor"))?;
        let (size, levels) = node.extent();
        check_depth(line, depth + levels)?;
        self.copied += size;
        if self.copied > MAX_SIZE {
            return Err(problem(
                line,
                format!("aliases expand past the limit of {MAX_SIZE} bytes"),
            ));
        }
        Ok(node.kind.clone())
    }
}

fn plain_scalar(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => plain_number(text).map_or_else(|| text.into(), Value::Number),
    }
}

/// Digits after a leading zero stay text: `0755` and `007` are a mode and an id.
fn plain_number(text: &str) -> Option<Number> {
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let digits = text.trim_start_matches('+').replace('_', "");
    match digits.parse() {
        Ok(number) => Some(number),
        Err(_) if digits.contains('.') => Number::from_f64(digits.parse().ok()?),
        Err(_) => None,
    }
}
