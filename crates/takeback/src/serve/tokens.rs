//! The token file. No message here quotes a line of it, since any part might be a token.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use ring::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;

const MAX_BYTES: u64 = 1 << 20;
const GUESSABLE_BELOW: usize = 16;

#[derive(Default)]
pub(super) struct Tokens(Vec<Entry>);

struct Entry {
    grant: String,
    /// Digests are all of one length, so comparing them does not even tell a token's length.
    digest: Digest,
    line: usize,
    is_short: bool,
}

impl Tokens {
    pub(super) fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over the limit of 1 MB");
            Self::parse(&decode(&bytes))
        };
        read().with_context(|| format!("cannot use '{}' as --token-file", path.display()))
    }

    /// Takes the same time whichever token matches, and however nearly.
    pub(super) fn grant_of(&self, token: &[u8]) -> Option<&str> {
        let given = digest(&SHA256, token);
        self.0.iter().fold(None, |found, entry| {
            let is_same = bool::from(entry.digest.as_ref().ct_eq(given.as_ref()));
            if is_same { Some(entry.grant.as_str()) } else { found }
        })
    }

    pub(super) fn grants(&self) -> BTreeSet<&str> {
        self.0.iter().map(|entry| entry.grant.as_str()).collect()
    }

    pub(super) fn warn_of_short_ones(&self) {
        for Entry { line, .. } in self.0.iter().filter(|entry| entry.is_short) {
            tracing::warn!(
                "The token on line {line} is short enough to guess. `openssl rand -hex 24` makes a good one."
            );
        }
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let mut entries: Vec<Entry> = Vec::new();
        for (text, line) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
            let Some((grant, token)) = parse_line(text).with_context(|| format!("line {line}"))?
            else {
                continue;
            };
            let digest = digest(&SHA256, token.as_bytes());
            let is_taken =
                |other: &&Entry| other.digest.as_ref() == digest.as_ref() && other.grant != grant;
            if let Some(other) = entries.iter().find(is_taken) {
                bail!(
                    "lines {} and {line} give one token to two names; give each its own",
                    other.line
                );
            }
            let is_short = token.len() < GUESSABLE_BELOW;
            entries.push(Entry { grant: grant.to_owned(), digest, line, is_short });
        }
        Ok(Self(entries))
    }
}

fn parse_line(line: &str) -> anyhow::Result<Option<(&str, &str)>> {
    // Files that were joined have a byte order mark in the middle.
    let trim =
        |each: char| each.is_whitespace() || matches!(each, '\u{feff}' | '\u{200b}' | '\u{1a}');
    let comment = [" #", "\t#"].into_iter().filter_map(|start| line.find(start)).min();
    let line = line[..comment.unwrap_or(line.len())].trim_matches(trim);
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let (name, token) = line.split_once(':').context("expected `name:token`")?;
    let (name, token) = (name.trim_matches(trim), token.trim_matches(trim));
    // A name is also a folder's, under --workspace.
    ensure!(
        name.starts_with(char::is_alphanumeric)
            && name.len() <= 128
            && name.chars().all(|each| each.is_alphanumeric() || "._-@+ ".contains(each)),
        "a name starts with a letter or digit, and has up to 128 letters, digits, spaces and ._-@+"
    );
    ensure!(!token.is_empty(), "there is no token after the colon");
    ensure!(!token.starts_with(['"', '\'']), "write the token without quotes");
    ensure!(
        token.chars().all(|each| each.is_ascii_graphic()),
        "a token is ASCII with no spaces, as it travels in a header"
    );
    Ok(Some((name, token)))
}

/// Windows PowerShell writes UTF-16. Bytes of another encoding do no harm in a comment.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(bytes: &[u8]) -> anyhow::Result<Tokens> {
        Tokens::parse(&decode(bytes))
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "\u{feff}# team\r\n\r\n ada : one:1 # hers\r\nbo:two\rada:three\u{a0}";
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &wide] {
            let tokens = parse(bytes).unwrap();
            let found = ["one:1", "two", "three", "one", "TWO", ""]
                .map(|token| tokens.grant_of(token.as_bytes()));
            assert_eq!(found, [Some("ada"), Some("bo"), Some("ada"), None, None, None]);
        }
    }

    #[test]
    fn a_mistake_is_named_by_its_line_and_never_quoted() {
        for (text, expected) in [
            ("a:b\nsecret", "line 2: expected `name:token`"),
            ("secret:", "line 1: there is no token"),
            (":secret", "line 1: a name starts"),
            ("../a:secret", "line 1: a name starts"),
            ("a:secret word", "line 1: a token is ASCII"),
            ("a:'secret'", "line 1: write the token without quotes"),
            ("a:secret\n\nb:secret", "lines 1 and 3"),
        ] {
            let message = format!("{:#}", parse(text.as_bytes()).err().unwrap());
            assert!(message.contains(expected) && !message.contains("secret"), "{message}");
        }
    }
}
