//! `--container-env-var` and `--container-env-file`.
//!
//! Files are read as python-dotenv reads them. The dotenv crates differ from it on lines that
//! people write: they refuse `A=two words`, and take the `$` in a password for a variable.
//! No error quotes a value, as it may be a secret.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};

/// Linux refuses to start a program with a longer `KEY=VALUE`.
const MAX_ASSIGNMENT_BYTES: usize = 128 * 1024 - 1;

/// Reads `KEY=VALUE`, taking the value as it stands.
pub fn parse_variable(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected KEY=VALUE")?;
    check(name, value)?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Reads a `.env` file.
pub fn read_variables(path: &Path) -> anyhow::Result<BTreeMap<String, String>> {
    takeback_shared::text::read(path)
        .map_err(anyhow::Error::from)
        .and_then(|text| parse(&text, |name| std::env::var(name).ok()))
        .with_context(|| format!("cannot read variables from '{}'", path.display()))
}

fn parse(
    text: &str,
    host: impl Fn(&str) -> Option<String>,
) -> anyhow::Result<BTreeMap<String, String>> {
    let mut variables: BTreeMap<String, String> = BTreeMap::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        if rest.starts_with('#') {
            rest = first_line(rest).1.trim_start();
            continue;
        }
        let lookup = |name: &str| variables.get(name).cloned().or_else(|| host(name));
        let (name, value, after) = entry(rest, lookup).with_context(|| {
            format!("line {}", text[..text.len() - rest.len()].matches('\n').count() + 1)
        })?;
        variables.insert(name.to_owned(), value);
        rest = after.trim_start();
    }
    Ok(variables)
}

/// The name and value at the start of `text`, and what follows them.
fn entry(
    text: &str,
    lookup: impl Fn(&str) -> Option<String>,
) -> anyhow::Result<(&str, String, &str)> {
    let (name, _) = first_line(text).0.split_once('=').context("expected KEY=VALUE")?;
    let raw = &text[name.len() + 1..];
    let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
        ["export", name] => name,
        _ => name.trim(),
    };
    let (value, rest) = match raw.trim_start_matches([' ', '\t']) {
        text if text.starts_with('\'') => quoted(text, '\'')?,
        text if text.starts_with('"') => {
            let (value, rest) = quoted(text, '"')?;
            (expand(&value, lookup)?, rest)
        }
        _ => {
            let (line, rest) = first_line(raw);
            let comment = [" #", "\t#"].into_iter().filter_map(|mark| line.find(mark)).min();
            (expand(line[..comment.unwrap_or(line.len())].trim(), lookup)?, rest)
        }
    };
    check(name, &value)?;
    Ok((name, value, rest))
}

/// A value in quotes, which may span lines.
fn quoted(text: &str, quote: char) -> anyhow::Result<(String, &str)> {
    let mut value = String::new();
    let mut characters = text[1..].chars();
    while let Some(character) = characters.next() {
        if character == quote {
            let (tail, rest) = first_line(characters.as_str());
            let tail = tail.trim();
            ensure!(tail.is_empty() || tail.starts_with('#'), "text follows the closing {quote}");
            return Ok((value, rest));
        }
        let escaped = match (character, quote, characters.clone().next()) {
            ('\\', _, Some(next)) if next == quote || next == '\\' => Some(next),
            ('\\', '"', Some('n')) => Some('\n'),
            ('\\', '"', Some('r')) => Some('\r'),
            ('\\', '"', Some('t')) => Some('\t'),
            _ => None,
        };
        if escaped.is_some() {
            characters.next();
        }
        value.push(escaped.unwrap_or(character));
    }
    bail!("the opening {quote} is never closed")
}

/// Fills in `${NAME}` and `${NAME:-default}`.
fn expand(mut text: &str, lookup: impl Fn(&str) -> Option<String>) -> anyhow::Result<String> {
    let mut value = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((reference, after)) = rest.split_once('}')
    {
        let (name, default) = reference.split_once(":-").unwrap_or((reference, ""));
        value.extend([before, lookup(name).as_deref().unwrap_or(default)]);
        ensure!(value.len() <= MAX_ASSIGNMENT_BYTES, "the value is longer than 128 KiB");
        text = after;
    }
    Ok(value + text)
}

fn check(name: &str, value: &str) -> anyhow::Result<()> {
    let allowed = |character: char| character.is_alphanumeric() || "_.-".contains(character);
    ensure!(
        !name.is_empty() && name.chars().all(allowed),
        "expected KEY=VALUE, with only letters, digits, '_', '.' and '-' in KEY"
    );
    ensure!(
        name.len() + 1 + value.len() <= MAX_ASSIGNMENT_BYTES,
        "the value of {name} is longer than 128 KiB"
    );
    Ok(())
}

fn first_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> anyhow::Result<BTreeMap<String, String>> {
        parse(text, |name| (name == "HOST").then(|| "outside".to_owned()))
    }

    #[test]
    fn each_way_to_write_a_value() {
        for (text, value) in [
            ("A=two words", "two words"),
            ("# note\n\n  export A = 1  # note", "1"),
            ("A=", ""),
            ("A= # note", ""),
            ("A=pa$word#1=", "pa$word#1="),
            (r#"A="x # \"y\"\n" # note"#, "x # \"y\"\n"),
            ("A='one\ntwo \\n ${HOST}'", "one\ntwo \\n ${HOST}"),
            ("B=b\nA=${B}/${HOST}/${NONE:-else}/${NONE}", "b/outside/else/"),
            ("A=1\nA=2", "2"),
        ] {
            assert_eq!(read(text).unwrap()["A"], value, "{text}");
        }
    }

    #[test]
    fn an_error_gives_the_line_and_not_the_secret() {
        for (text, fault) in [
            ("A=1\n\nsecret", "line 3: expected KEY=VALUE"),
            ("A='x\ny'\nB=\"secret", "line 3: the opening \" is never closed"),
            ("A='x' secret", "line 1: text follows the closing '"),
            ("my secret=1", "line 1: expected KEY=VALUE, with only"),
        ] {
            let error = format!("{:#}", read(text).unwrap_err());
            assert!(error.starts_with(fault) && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn a_value_cannot_double_without_end() {
        let error = read(&format!("A=x\n{}", "A=${A}${A}\n".repeat(60))).unwrap_err();
        assert!(format!("{error:#}").contains("128 KiB"));
    }
}
