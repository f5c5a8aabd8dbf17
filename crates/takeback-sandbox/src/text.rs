//! Reads small text files as people really save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

const LIMIT: usize = 1 << 20;

/// A file of up to 1 MiB in UTF-8 or UTF-16, with no byte order mark and only `\n` as a line end.
pub(crate) fn read(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LIMIT as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= LIMIT, "it is larger than 1 MiB");
    decode(&bytes)
}

fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    let text =
        text.filter(|text| !text.contains('\0')).context("it is not text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        assert_eq!(decode(b"\xef\xbb\xbfa\r\nb\r").unwrap(), "a\nb\n");
        assert_eq!(decode(b"\xff\xfea\0\r\0\n\0\xe9\0").unwrap(), "a\né");
        assert!(decode(b"caf\xe9").unwrap_err().to_string().contains("UTF-8"));
    }
}
