//! Typed reading of a document's nodes. It notes each problem and goes on, to report them all.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::document::{Kind, Node};
use super::problem::Problem;
use crate::condition::{ArgumentPath, Comparison, Test};
use crate::re2;

/// A method that returns `None` for a node has noted why, so nothing is dropped in silence.
#[derive(Default)]
pub(super) struct Reader {
    problems: Vec<Problem>,
    patterns: usize,
}

/// A map's values under the keys that it may have.
pub(super) struct Fields<'a> {
    pub node: &'a Node,
    what: &'static str,
    values: Vec<(&'static str, &'a Node)>,
}

impl<'a> Fields<'a> {
    pub(super) fn get(&self, key: &str) -> Option<&'a Node> {
        self.values.iter().find(|(known, _)| *known == key).map(|(_, node)| *node)
    }
}

impl Reader {
    pub(super) fn finish<T>(mut self, result: Option<T>) -> Result<T, Vec<Problem>> {
        self.problems.sort();
        self.problems.dedup();
        result.filter(|_| self.problems.is_empty()).ok_or(self.problems)
    }

    pub(super) fn complain(&mut self, node: &Node, message: impl Into<String>) {
        self.problems.push(Problem { line: node.line, message: message.into() });
    }

    /// Notes that `what` must be `wanted`, unless there is a value.
    pub(super) fn expect<T>(
        &mut self,
        value: Option<T>,
        node: &Node,
        what: &str,
        wanted: &str,
    ) -> Option<T> {
        if value.is_none() {
            self.complain(node, format!("{what} must be {wanted}, not {node}"));
        }
        value
    }

    pub(super) fn entries<'a>(&mut self, node: &'a Node, what: &str) -> Vec<(String, &'a Node)> {
        let Kind::Map(map) = &node.kind else {
            self.expect(node.is_null().then_some(()), node, what, "a map");
            return Vec::new();
        };
        let mut seen = HashSet::new();
        let mut entries = Vec::new();
        for (key, value) in map {
            if seen.insert(key.trim()) {
                entries.push((key.trim().to_owned(), value));
            } else {
                self.complain(value, format!("{key:?} is given twice in {what}"));
            }
        }
        entries
    }

    pub(super) fn fields<'a>(
        &mut self,
        node: &'a Node,
        what: &'static str,
        keys: &[&'static str],
    ) -> Option<Fields<'a>> {
        let is_map = node.is_null() || matches!(node.kind, Kind::Map(_));
        self.expect(is_map.then_some(()), node, what, "a map")?;
        let mut fields = Fields { node, what, values: Vec::new() };
        for (key, value) in self.entries(node, what) {
            match keys.iter().find(|known| known.eq_ignore_ascii_case(&key)) {
                Some(known) if fields.get(known).is_none() => fields.values.push((known, value)),
                Some(_) => self.complain(value, format!("{key:?} is given twice in {what}")),
                None => {
                    let hint = hint(&key, keys);
                    self.complain(value, format!("unknown key {key:?} in {what}; {hint}"));
                }
            }
        }
        Some(fields)
    }

    pub(super) fn required<'a>(&mut self, fields: &Fields<'a>, key: &str) -> Option<&'a Node> {
        let found = fields.get(key);
        if found.is_none() {
            self.complain(fields.node, format!("{} needs the key {key:?}", fields.what));
        }
        found
    }

    /// An absent list is an empty one.
    pub(super) fn list<'a>(&mut self, fields: &Fields<'a>, key: &str) -> &'a [Node] {
        let Some(node) = fields.get(key).filter(|node| !node.is_null()) else { return &[] };
        let list = if let Kind::List(list) = &node.kind { Some(list.as_slice()) } else { None };
        self.expect(list, node, key, "a list").unwrap_or_default()
    }

    pub(super) fn text(&mut self, node: &Node, what: &str) -> Option<String> {
        let text = node.scalar_text().map(|text| text.trim().to_owned());
        self.expect(text.filter(|text| !text.is_empty()), node, what, "some text")
    }

    pub(super) fn required_text(&mut self, fields: &Fields<'_>, key: &str) -> Option<String> {
        let node = self.required(fields, key)?;
        self.text(node, key)
    }

    pub(super) fn optional_text(&mut self, fields: &Fields<'_>, key: &str) -> Option<String> {
        let is_blank = |node: &Node| node.is_null() || node.scalar_text().as_deref() == Some("");
        self.text(fields.get(key).filter(|node| !is_blank(node))?, key)
    }

    pub(super) fn choice<T: Copy>(
        &mut self,
        node: &Node,
        what: &str,
        options: &[(&str, T)],
    ) -> Option<T> {
        let text = self.text(node, what)?;
        let found = options.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
        if found.is_none() {
            let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
            self.complain(node, format!("unknown {what} {node}; {}", hint(&text, &names)));
        }
        found.map(|(_, value)| *value)
    }

    pub(super) fn whole_number(
        &mut self,
        node: &Node,
        what: &str,
        range: RangeInclusive<i64>,
    ) -> Option<i64> {
        let number = node.scalar_text().and_then(|text| text.trim().parse::<f64>().ok());
        let whole = number.filter(|number| number.fract() == 0.0).map(|number| number as i64);
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.expect(whole.filter(|whole| range.contains(whole)), node, what, &wanted)
    }

    pub(super) fn argument_path(&mut self, node: &Node, what: &str) -> Option<ArgumentPath> {
        let text = self.text(node, what)?;
        // Brackets and stars are not understood, and would make a rule that never matches.
        let is_key = |key: &String| !key.is_empty() && key != "*" && !key.ends_with(']');
        let path = text
            .strip_prefix("args.")
            .map(|rest| rest.split('.').map(str::to_owned).collect::<Vec<_>>())
            .filter(|keys| keys.iter().all(is_key))
            .map(|keys| ArgumentPath { keys, line: node.line });
        self.expect(path, node, what, "like args.timeout or args.a.b")
    }

    /// Reads `{path, op, value}`, and leaves the path to the format.
    pub(super) fn condition<'a>(&mut self, node: &'a Node) -> (Option<&'a Node>, Option<Test>) {
        let Some(fields) = self.fields(node, "a condition", &["path", "op", "value"]) else {
            return (None, None);
        };
        let operator = self.required(&fields, "op");
        let operator = operator.and_then(|node| self.choice(node, "operator", &OPERATORS));
        let value = self.required(&fields, "value");
        let test = operator.zip(value).and_then(|(operator, value)| self.test(operator, value));
        (self.required(&fields, "path"), test)
    }

    fn test(&mut self, operator: Operator, node: &Node) -> Option<Test> {
        let value = node.to_value();
        let (test, wanted) = match operator {
            Operator::Equal => return Some(Test::AnyOf(vec![value])),
            Operator::NotEqual => return Some(Test::NoneOf(vec![value])),
            Operator::Regex => return self.regex(node).map(Test::Regex),
            Operator::In => (value.as_array().cloned().map(Test::AnyOf), "a list"),
            Operator::NotIn => (value.as_array().cloned().map(Test::NoneOf), "a list"),
            Operator::Compare(comparison) => {
                let bound = value.as_number().cloned();
                (bound.map(|bound| Test::Compare(comparison, bound)), "a number")
            }
            Operator::Contains => ((!value.is_null()).then_some(Test::Contains(value)), "given"),
            Operator::Exists => (value.as_bool().map(Test::Exists), "true or false"),
        };
        self.expect(test, node, "this operator's value", wanted)
    }

    fn regex(&mut self, node: &Node) -> Option<regex::Regex> {
        let pattern = if let Value::String(text) = node.to_value() { Some(text) } else { None };
        let pattern = self.expect(pattern, node, "a regex", "a string")?;
        self.patterns += 1;
        if self.patterns > MAX_PATTERNS {
            if self.patterns == MAX_PATTERNS + 1 {
                self.complain(node, format!("more regexes than the limit of {MAX_PATTERNS}"));
            }
            return None;
        }
        re2::compile(&pattern)
            .map_err(|why| self.complain(node, format!("invalid regex: {why}")))
            .ok()
    }
}

const MAX_PATTERNS: usize = 1000;

#[derive(Clone, Copy)]
enum Operator {
    Equal,
    NotEqual,
    In,
    NotIn,
    Compare(Comparison),
    Regex,
    Contains,
    Exists,
}

const OPERATORS: [(&str, Operator); 11] = [
    ("eq", Operator::Equal),
    ("neq", Operator::NotEqual),
    ("in", Operator::In),
    ("not_in", Operator::NotIn),
    ("lt", Operator::Compare(Comparison::Less)),
    ("lte", Operator::Compare(Comparison::AtMost)),
    ("gt", Operator::Compare(Comparison::Greater)),
    ("gte", Operator::Compare(Comparison::AtLeast)),
    ("regex", Operator::Regex),
    ("contains", Operator::Contains),
    ("exists", Operator::Exists),
];

fn hint(given: &str, known: &[&str]) -> String {
    let is_near = |name: &&&str| {
        (4..40).contains(&given.len()) && strsim::damerau_levenshtein(given, name) <= name.len() / 3
    };
    match known.iter().find(is_near) {
        Some(name) => format!("did you mean {name:?}?"),
        None => format!("use {}", known.join(", ")),
    }
}
