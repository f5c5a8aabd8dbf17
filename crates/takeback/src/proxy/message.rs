//! JSON-RPC messages. The client's are read so strictly that no server can read one differently.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use takeback_policy::differs_only_in_case;

pub(super) const INITIALIZE: &str = "initialize";
pub(super) const CALL: &str = "tools/call";
pub(super) const LIST: &str = "tools/list";
pub(super) const CANCELLED: &str = "notifications/cancelled";

pub(super) const PARSE_ERROR: i32 = -32700;
pub(super) const INVALID_REQUEST: i32 = -32600;
pub(super) const INTERNAL_ERROR: i32 = -32603;
pub(super) const HEADER_MISMATCH: i32 = -32020;

/// An object whose values keep their exact text.
pub(super) type RawObject<'a> = BTreeMap<String, &'a RawValue>;

/// Parses JSON in which no object has a key twice: readers disagree on which one counts.
pub(super) fn parse(line: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(line).map(|Strict(value)| value)
}

/// Refuses a message that a lenient server might take for a different call than we do.
pub(super) fn check(message: &Value) -> Result<(), &'static str> {
    let resembles = |object: &Value, known: &[&str]| {
        let mut keys = object.as_object().into_iter().flat_map(Map::keys);
        keys.any(|key| known.iter().any(|known| is_lookalike(key, known)))
    };
    let (method, params) = (&message["method"], &message["params"]);
    if !message.is_object() {
        Err("a message must be an object")
    } else if resembles(message, &["id", "method", "params"])
        || method.as_str().is_some_and(|method| is_lookalike(method, CALL))
        || method == CALL && resembles(params, &["name", "arguments"])
    {
        Err("a key or method is misspelled")
    } else if !(method.is_string() || method.is_null()) {
        Err("the method must be a string")
    } else if method != CALL {
        Ok(())
    } else if !(message["id"].is_string() || message["id"].is_number()) {
        Err("a tool call needs an id")
    } else if params["name"].as_str().is_none_or(|name| name != bare(name)) {
        Err("a tool call needs a name, with no space or control character around it")
    } else if !(params["arguments"].is_object() || params["arguments"].is_null()) {
        Err("a tool call's arguments must be an object")
    } else {
        Ok(())
    }
}

/// The protocol revision that a request states for itself.
pub(super) fn version(request: &Value) -> Option<&str> {
    request["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str()
}

/// `None` for a notification or a response.
pub(super) fn request_id(message: &Value) -> Option<&Value> {
    message.get("method").and(message.get("id"))
}

pub(super) fn error_code(answer: &[u8]) -> Option<i32> {
    field(field(answer, "error")?.get().as_bytes(), "code")?.get().parse().ok()
}

pub(super) fn error(id: &Value, code: i32, message: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
}

/// The text of one key's value, without reading the others closely.
pub(super) fn field<'a>(object: &'a [u8], key: &str) -> Option<&'a RawValue> {
    serde_json::from_slice::<RawObject<'_>>(object).ok()?.remove(key)
}

/// Changes the object under one key of a message. All other values keep their exact text.
pub(super) fn edit<'a>(
    message: &'a [u8],
    key: &str,
    change: impl FnOnce(&mut RawObject<'a>),
) -> Option<Vec<u8>> {
    let mut inner = serde_json::from_str(field(message, key)?.get()).ok()?;
    change(&mut inner);
    let inner = serde_json::value::to_raw_value(&inner).ok()?;
    let mut outer: RawObject<'_> = serde_json::from_slice(message).ok()?;
    outer.insert(key.to_owned(), &inner);
    serde_json::to_vec(&outer).ok()
}

/// Valid JSON has line ends only between its tokens. Some servers split their input at a lone
/// carriage return, and would find a second message there.
pub(super) fn flatten(message: &mut [u8]) {
    message.iter_mut().filter(|byte| matches!(byte, b'\r' | b'\n')).for_each(|byte| *byte = b' ');
}

fn is_lookalike(given: &str, known: &str) -> bool {
    given != known && (bare(given) == known || differs_only_in_case(bare(given), known))
}

/// What is left for a reader that trims, and that ends strings at a NUL.
fn bare(text: &str) -> &str {
    text.split('\0').next().unwrap_or_default().trim()
}

struct Strict(Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StrictVisitor).map(Self)
    }
}

struct StrictVisitor;

impl<'de> Visitor<'de> for StrictVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Strict(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((key, Strict(value))) = entries.next_entry::<String, _>()? {
            if object.contains_key(&key) {
                return Err(Error::custom(format!("the key \"{key:.80}\" is given twice")));
            }
            object.insert(key, value);
        }
        Ok(object.into())
    }
}
