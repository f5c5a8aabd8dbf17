//! Turns users' files into text. Nothing is guessed: it is UTF-8 unless a byte order mark says
//! otherwise.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_SETTINGS_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("it is not UTF-8 text, and has no byte order mark that fits it; save it as UTF-8")]
pub struct NotText;

/// The text without its byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without a mark is valid UTF-8 in which every other character is a zero.
    if is_malformed || text.contains('\0') { Err(NotText) } else { Ok(text) }
}

/// A file of settings, of up to 1 MiB, with only `\n` as a line end.
pub fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_SETTINGS_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_SETTINGS_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than 1 MiB"));
    }
    let text = decode(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8]) -> io::Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path())
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        assert_eq!(read_bytes(b"\xef\xbb\xbfa\r\nb\r").unwrap(), "a\nb\n");
        assert_eq!(read_bytes(b"\xff\xfea\0\r\0\n\0\xe9\0").unwrap(), "a\né");
    }

    #[test]
    fn an_encoding_is_never_guessed() {
        for bytes in [b"caf\xe9".as_slice(), b"a\0b\0"] {
            assert!(read_bytes(bytes).unwrap_err().to_string().contains("save it as UTF-8"));
        }
    }
}
