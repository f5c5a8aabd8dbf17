//! The name of a save, which is never a path.

use std::fmt;
use std::path::Path;

use percent_encoding::{percent_decode_str, percent_encode_byte};

use crate::error::{Error, Result};

/// Encoded, and with an extension, it must fit the 255 bytes of a file's name.
const MAX_BYTES: usize = 80;
const AUTOMATIC: &str = "auto-";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

impl Name {
    pub fn new(text: &str) -> Result<Self> {
        if text.trim().is_empty() || text.len() > MAX_BYTES || text.contains(char::is_control) {
            return Err(Error::BadName { longest: MAX_BYTES });
        }
        Ok(Self(text.to_owned()))
    }

    /// For an automatic save, and unlike any other.
    pub fn automatic() -> Self {
        Self(format!("{AUTOMATIC}{:012x}", uuid::Uuid::new_v4().as_u128() >> 80))
    }

    /// Whether the save expires, and gives way to newer ones.
    pub fn is_automatic(&self) -> bool {
        self.0.starts_with(AUTOMATIC)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Capitals are encoded too, since some file systems ignore case.
    pub(crate) fn file_name(&self, extension: &str) -> String {
        let mut name = String::new();
        for byte in self.0.bytes() {
            match byte {
                b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' => name.push(byte.into()),
                _ => name.push_str(percent_encode_byte(byte)),
            }
        }
        format!("{name}.{extension}")
    }

    pub(crate) fn of_file(path: &Path, extension: &str) -> Option<Self> {
        let text = percent_decode_str(path.file_stem()?.to_str()?).decode_utf8().ok()?;
        Self::new(&text).ok().filter(|name| path.ends_with(name.file_name(extension)))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}
