//! JSON as Python's `json` module reads it, and as nbformat has that module write it.
//!
//! Python accepts what `serde_json` cannot hold: `NaN`, `Infinity` and integers of any size. Such
//! a number travels through a [`Value`] as an object with the one key [`VERBATIM`]. The
//! kernel's `display.py` sends large integers in that form too.

use std::borrow::Cow;

use serde_json::{Map, Value};

const VERBATIM: &str = "$takeback::number";

pub(crate) fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(&standardize(text))
}

/// `value` on one line, with its keys in their own order.
pub(crate) fn to_string(value: &Value) -> String {
    // Within a string each quote is escaped, so this can only be the start of an object.
    let (text, start) = (value.to_string(), format!(r#"{{"{VERBATIM}":""#));
    let mut pieces = text.split(&start);
    let mut out = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let number = piece.split_once("\"}").filter(|(number, _)| is_beyond_serde(number));
        out.extend(<[&str; 2]>::from(number.unwrap_or((&start, piece))));
    }
    out
}

/// Appends `value` with sorted keys and an indent of one space, as if nested `depth` deep.
pub(crate) fn write(out: &mut Vec<u8>, value: &Value, depth: usize) {
    match value {
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                out.push(if index == 0 { b'[' } else { b',' });
                new_line(out, depth + 1);
                write(out, item, depth + 1);
            }
            new_line(out, depth);
            out.push(b']');
        }
        Value::Object(fields) if !fields.is_empty() => {
            if let Some(number) = verbatim_number(fields) {
                return out.extend(number.as_bytes());
            }
            for (index, (key, value)) in sorted(fields).into_iter().enumerate() {
                out.push(if index == 0 { b'{' } else { b',' });
                write_field(out, key, value, depth + 1);
            }
            new_line(out, depth);
            out.push(b'}');
        }
        Value::Number(number) if number.is_f64() => {
            out.extend(float_repr(number.as_f64().unwrap_or_default()).as_bytes());
        }
        // Both libraries escape the same characters in a string, in the same way.
        _ => serde_json::to_writer(out, value).expect("writing to memory cannot fail"),
    }
}

pub(crate) fn write_field(out: &mut Vec<u8>, key: &str, value: &Value, depth: usize) {
    new_line(out, depth);
    serde_json::to_writer(&mut *out, key).expect("writing to memory cannot fail");
    out.extend(b": ");
    write(out, value, depth);
}

pub(crate) fn sorted(fields: &Map<String, Value>) -> Vec<(&String, &Value)> {
    let mut fields: Vec<_> = fields.iter().collect();
    fields.sort_unstable_by_key(|(key, _)| *key);
    fields
}

/// Python's `str.splitlines(keepends=True)`, which knows more line ends than `\n`.
pub(crate) fn split_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::new();
    let mut start = 0;
    for (index, character) in text.char_indices() {
        let end = index + character.len_utf8();
        let ends_line = match character {
            '\r' => !text[end..].starts_with('\n'),
            '\n' | '\x0b' | '\x0c' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}' => true,
            _ => false,
        };
        if ends_line {
            lines.push(&text[start..end]);
            start = end;
        }
    }
    if start < text.len() {
        lines.push(&text[start..]);
    }
    lines
}

fn new_line(out: &mut Vec<u8>, depth: usize) {
    out.push(b'\n');
    out.resize(out.len() + depth, b' ');
}

fn float_repr(number: f64) -> String {
    // Of two equally short and equally close forms, Python takes the even one. Rust does that
    // only when given a precision.
    let shortest = format!("{number:e}");
    let length =
        shortest.bytes().take_while(|&byte| byte != b'e').filter(u8::is_ascii_digit).count();
    let even = format!("{number:.*e}", length - 1);
    let scientific = if even.parse() == Ok(number) { even } else { shortest };
    let (digits, exponent) = scientific.split_once('e').expect("a finite float has an exponent");
    let exponent: i32 = exponent.parse().expect("an exponent is an integer");
    if (-4..16).contains(&exponent) {
        format!("{number:.*}", (length as i32 - 1 - exponent).max(1) as usize)
    } else {
        format!("{digits}e{exponent:+03}")
    }
}

/// The text is checked again here, or a cell could write raw JSON by displaying such an object.
pub(crate) fn verbatim_number(fields: &Map<String, Value>) -> Option<&str> {
    let number = fields.get(VERBATIM)?.as_str()?;
    (fields.len() == 1 && is_beyond_serde(number)).then_some(number)
}

fn is_beyond_serde(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    let is_long_integer = digits.len() > 18
        && !digits.starts_with('0')
        && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_long_integer || matches!(token, "NaN" | "Infinity" | "-Infinity")
}

/// Rewrites what only Python reads. Half a surrogate pair, which Python could not save again
/// either, becomes a replacement character.
fn standardize(text: &str) -> Cow<'_, str> {
    let bytes = text.as_bytes();
    let surrogate_at = |index: usize, range: std::ops::Range<u16>| {
        let digits = text.get(index..index + 6).and_then(|escape| escape.strip_prefix("\\u"));
        digits.is_some_and(|digits| {
            u16::from_str_radix(digits, 16).is_ok_and(|unit| range.contains(&unit))
        })
    };
    let mut out = String::new();
    let (mut copied, mut index, mut in_string) = (0, 0, false);
    while let Some(&byte) = bytes.get(index) {
        let (length, replacement) = match byte {
            b'"' => {
                in_string = !in_string;
                (1, None)
            }
            b'\\'
                if surrogate_at(index, 0xd800..0xdc00)
                    && surrogate_at(index + 6, 0xdc00..0xe000) =>
            {
                (12, None)
            }
            b'\\' if surrogate_at(index, 0xd800..0xe000) => (6, Some("\\ufffd".to_owned())),
            b'\\' => (2, None),
            _ if in_string => (run_length(&bytes[index..], |byte| !b"\"\\".contains(&byte)), None),
            b'-' | b'0'..=b'9' | b'N' | b'I' => {
                let length = run_length(&bytes[index..], |byte| {
                    byte.is_ascii_alphanumeric() || b"+-.".contains(&byte)
                });
                let replacement = match &text[index..index + length] {
                    "-0" => Some("0".to_owned()),
                    token => {
                        is_beyond_serde(token).then(|| format!(r#"{{"{VERBATIM}":"{token}"}}"#))
                    }
                };
                (length, replacement)
            }
            _ => (1, None),
        };
        if let Some(replacement) = replacement {
            out.push_str(&text[copied..index]);
            out.push_str(&replacement);
            copied = index + length;
        }
        index += length;
    }
    if copied == 0 { Cow::Borrowed(text) } else { Cow::Owned(out + &text[copied..]) }
}

fn run_length(bytes: &[u8], belongs: impl Fn(u8) -> bool) -> usize {
    bytes.iter().position(|&byte| !belongs(byte)).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(text: &str) -> String {
        let mut out = Vec::new();
        write(&mut out, &parse(text).unwrap(), 0);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn numbers_are_written_as_python_writes_them() {
        for same in [
            "1.0",
            "-0.0",
            "0.0001",
            "1e-05",
            "1e+16",
            "1000000000000000.0",
            "5e-324",
            "111659285584252.12",
            "1.7976931348623157e+308",
            "0.30000000000000004",
            "NaN",
            "-Infinity",
            "123456789012345678901234567890",
            "-9223372036854775809",
        ] {
            assert_eq!(rewritten(same), same);
        }
        for (text, python) in [("1E3", "1000.0"), ("1e-7", "1e-07"), ("1.50", "1.5"), ("-0", "0")] {
            assert_eq!(rewritten(text), python);
        }
    }

    #[test]
    fn strings_are_not_mistaken_for_numbers_or_escapes() {
        assert_eq!(rewritten(r#""NaN \" NaN \\ud800""#), r#""NaN \" NaN \\ud800""#);
        assert_eq!(rewritten(r#""\ud83d\ude00 \ud83d \udc80""#), "\"😀 \u{fffd} \u{fffd}\"");
    }

    #[test]
    fn a_forged_number_stays_an_object() {
        let forged = format!("{{\n \"{VERBATIM}\": \"1, 2\"\n}}");
        assert_eq!(rewritten(&forged), forged);
        let line = format!(r#"[{{"{VERBATIM}":"1, 2"}},{{"b":NaN,"a":-1180591620717411303425}}]"#);
        assert_eq!(to_string(&parse(&line).unwrap()), line);
    }

    #[test]
    fn lines_end_where_python_ends_them() {
        let lines = ["a\r\n", "b\r", "c\x0c", "d\u{2028}", "\n", "e"];
        assert_eq!(split_lines(&lines.concat()), lines);
        assert!(split_lines("").is_empty());
    }
}
