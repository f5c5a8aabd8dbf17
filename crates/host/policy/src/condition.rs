//! Paths into a call's arguments, and the operators that test what they find.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

use regex::Regex;
use serde_json::{Number, Value};

use crate::Arguments;

#[derive(Clone, Debug)]
pub(crate) struct Condition {
    pub path: ArgumentPath,
    pub test: Test,
}

impl Condition {
    /// An error says why the argument cannot be judged, which refuses the call.
    pub(crate) fn holds(&self, arguments: &Arguments) -> Result<bool, String> {
        let found = self.path.find(arguments)?;
        self.test.passes(found).ok_or_else(|| format!("{} must be a number", self.path))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ArgumentPath {
    pub keys: Vec<String>,
    pub line: usize,
}

impl ArgumentPath {
    /// Some servers match keys in any letter case, and some unpack JSON from a string. Either
    /// would let them act on a value that was never judged, so both are errors here.
    pub(crate) fn find<'a>(&self, arguments: &'a Arguments) -> Result<Option<&'a Value>, String> {
        let mut found: Option<&Value> = None;
        for key in &self.keys {
            let object = match found {
                None => arguments,
                Some(Value::Object(object)) => object,
                Some(Value::String(text)) if text.trim_start().starts_with('{') => {
                    return Err(format!("{self} lies inside a string; send an object instead"));
                }
                Some(_) => return Ok(None),
            };
            if object.keys().any(|other| differs_only_in_case(other, key)) {
                return Err(format!("{self} is given in another letter case"));
            }
            found = object.get(key);
            if found.is_none() {
                break;
            }
        }
        Ok(found)
    }
}

impl fmt::Display for ArgumentPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "args.{}", self.keys.join("."))
    }
}

/// Whether a reader that ignores letter case, as Go's does, would take one key for the other.
pub fn differs_only_in_case(left: &str, right: &str) -> bool {
    let fold = |letter: char| letter.to_uppercase().flat_map(char::to_lowercase);
    if left.is_ascii() && right.is_ascii() {
        return left != right && left.eq_ignore_ascii_case(right);
    }
    left != right && left.chars().flat_map(fold).eq(right.chars().flat_map(fold))
}

#[derive(Clone, Debug)]
pub(crate) enum Test {
    /// `eq` and `in`.
    AnyOf(Vec<Value>),
    /// `neq` and `not_in`.
    NoneOf(Vec<Value>),
    Compare(Comparison, Number),
    Regex(Regex),
    Contains(Value),
    Exists(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Less,
    AtMost,
    Greater,
    AtLeast,
}

impl Test {
    /// `None` when a comparison meets something other than a number.
    pub(crate) fn passes(&self, found: Option<&Value>) -> Option<bool> {
        let Some(found) = found else { return Some(matches!(self, Self::Exists(false))) };
        Some(match self {
            Self::AnyOf(values) => values.iter().any(|value| same(found, value)),
            Self::NoneOf(values) => !values.iter().any(|value| same(found, value)),
            Self::Compare(comparison, bound) => {
                let order = compare(found.as_number()?, bound)?;
                match comparison {
                    Comparison::Less => order.is_lt(),
                    Comparison::AtMost => order.is_le(),
                    Comparison::Greater => order.is_gt(),
                    Comparison::AtLeast => order.is_ge(),
                }
            }
            Self::Regex(regex) => found.as_str().is_some_and(|text| regex.is_match(text)),
            Self::Contains(value) => match found {
                Value::String(text) => text.contains(&*printed(value)),
                Value::Array(members) => members.iter().any(|member| same(member, value)),
                _ => false,
            },
            Self::Exists(wanted) => *wanted != found.is_null(),
        })
    }
}

fn same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => {
            compare(left, right) == Some(Ordering::Equal)
        }
        _ => printed(left) == printed(right),
    }
}

/// Whole numbers compare exactly, since ids past 2^53 collide as floats.
fn compare(left: &Number, right: &Number) -> Option<Ordering> {
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => Some(left.cmp(&right)),
        _ => left.as_f64()?.partial_cmp(&right.as_f64()?),
    }
}

fn printed(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        // As a float, 5.0 prints as 5.
        Value::Number(number) if number.is_f64() => {
            number.as_f64().unwrap_or_default().to_string().into()
        }
        _ => {
            let mut value = value.clone();
            value.sort_all_objects();
            value.to_string().into()
        }
    }
}
