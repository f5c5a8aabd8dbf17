//! The token file. No message here quotes a line of it, since any part might be a token.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ring::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;
use takeback_policy::Call;
use takeback_sandbox::DataFolder;
use takeback_shared::text;

const GUESSABLE_BELOW: usize = 16;

pub(super) struct TokenFile {
    /// Resolved once, since a cell might be able to swap a symlink.
    pub path: PathBuf,
    /// Whether it is takeback's own, which holds one bare token, for the grant `local`.
    pub is_default: bool,
    /// How many names it has.
    pub grants: usize,
    tokens: Vec<Entry>,
    version: Option<(u64, u64, i64, i64)>,
}

impl TokenFile {
    /// With no path, opens takeback's own, and makes it if need be.
    pub(super) fn open(named: Option<&Path>) -> anyhow::Result<Self> {
        let (path, is_default) =
            (named.map_or_else(default_file, |path| Ok(path.into()))?, named.is_none());
        let open = || {
            let path = path.canonicalize()?;
            let version = version(&path);
            let mut file = Self { path, is_default, grants: 0, tokens: Vec::new(), version };
            file.read()?;
            ensure!(file.grants > 0, "it holds no token; write one `name:token` a line");
            Ok(file)
        };
        open().with_context(|| match is_default {
            true => {
                format!("cannot use the token in '{}' (remove it to get a new one)", path.display())
            }
            false => format!("cannot use '{}' as --token-file", path.display()),
        })
    }

    /// Takes the same time whichever token matches, and however nearly.
    pub(super) fn grant_of(&self, token: &[u8]) -> Option<&str> {
        let given = digest(&SHA256, token);
        self.tokens.iter().fold(None, |found, entry| {
            let is_same = bool::from(entry.digest.as_ref().ct_eq(given.as_ref()));
            if is_same { Some(entry.grant.as_str()) } else { found }
        })
    }

    pub(super) fn reload(&mut self) {
        let version = version(&self.path);
        if std::mem::replace(&mut self.version, version) == version {
            return;
        }
        match self.read() {
            Ok(()) => tracing::info!("Read the token file again. Grants: {}.", self.grants),
            Err(error) => tracing::error!(
                "Cannot use '{}': {error:#}. The last good tokens stay in force.",
                self.path.display()
            ),
        }
    }

    fn read(&mut self) -> anyhow::Result<()> {
        // Emptying or removing the file is how the last token is withdrawn.
        let mut text = if self.version.is_some() { text::read(&self.path)? } else { String::new() };
        if self.is_default && self.version.is_some() {
            ensure!(self.path.metadata()?.mode() & 0o077 == 0, "other users have access to it");
            ensure!(
                text.split_whitespace().count() == 1,
                "it must hold one token; for several, use --token-file"
            );
            text = format!("{}:{}", Call::LOCAL_GRANT, text.trim());
        }
        self.tokens = parse_entries(&text)?;
        self.grants = self.tokens.iter().map(|entry| &entry.grant).collect::<BTreeSet<_>>().len();
        for Entry { line, .. } in self.tokens.iter().filter(|entry| entry.is_short) {
            tracing::warn!(
                "The token on line {line} is short enough to guess. `openssl rand -hex 24` makes a good one."
            );
        }
        Ok(())
    }
}

struct Entry {
    grant: String,
    /// Digests are all of one length, so comparing them does not even tell a token's length.
    digest: Digest,
    line: usize,
    is_short: bool,
}

fn parse_entries(text: &str) -> anyhow::Result<Vec<Entry>> {
    let mut entries: Vec<Entry> = Vec::new();
    for (text, line) in text.lines().zip(1..) {
        let Some((grant, token)) = parse_line(text).with_context(|| format!("line {line}"))? else {
            continue;
        };
        let digest = digest(&SHA256, token.as_bytes());
        let is_taken =
            |other: &&Entry| other.digest.as_ref() == digest.as_ref() && other.grant != grant;
        if let Some(other) = entries.iter().find(is_taken) {
            bail!("lines {} and {line} give one token to two names; give each its own", other.line);
        }
        let is_short = token.len() < GUESSABLE_BELOW;
        entries.push(Entry { grant: grant.to_owned(), digest, line, is_short });
    }
    Ok(entries)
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

/// It appears whole and private, so servers that start together agree on one token.
fn default_file() -> anyhow::Result<PathBuf> {
    let folder = DataFolder::open()?;
    let path = folder.path().join("serve-token");
    let make = || {
        let mut file = tempfile::NamedTempFile::new_in(folder.path())?;
        writeln!(file, "{}", uuid::Uuid::new_v4().simple())?;
        file.as_file().sync_all()?;
        file.persist_noclobber(&path).map(drop).map_err(|failure| failure.error)
    };
    match if path.exists() { Ok(()) } else { make() } {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            bail!("cannot make a token in '{}': {error}; give --token-file", path.display())
        }
        _ => Ok(path),
    }
}

fn version(path: &Path) -> Option<(u64, u64, i64, i64)> {
    let file = path.metadata().ok()?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(bytes: &[u8]) -> anyhow::Result<TokenFile> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        TokenFile::open(Some(file.path()))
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
