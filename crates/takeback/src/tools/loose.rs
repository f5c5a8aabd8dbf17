//! Models often write `"10"` or `10.0` for `10`, and `"true"` for `true`.

use serde_json::Value;

/// Gives `value` the type that `schema` asks for, where it can mean only one thing.
pub(super) fn tighten(value: &mut Value, schema: &Value) {
    let allows = |kind: &str| match &schema["type"] {
        Value::Array(kinds) => kinds.iter().any(|each| each == kind),
        one => one == kind,
    };
    let meant = match &*value {
        Value::String(text) if !allows("string") => serde_json::from_str(text).ok(),
        Value::Number(_) => Some(value.clone()),
        _ => None,
    };
    *value = match meant {
        Some(Value::Number(number)) if allows("integer") => match number.as_f64() {
            // From 2^53 on, a float stands for more than one whole number.
            Some(float) if float.fract() == 0.0 && float.abs() < 9e15 => (float as i64).into(),
            _ => number.into(),
        },
        Some(number @ Value::Number(_)) if allows("number") => number,
        Some(truth @ Value::Bool(_)) if allows("boolean") => truth,
        Some(list @ Value::Array(_)) if allows("array") => list,
        Some(map @ Value::Object(_)) if allows("object") => map,
        _ => return,
    };
}
