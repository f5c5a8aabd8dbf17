//! Python source, as editors really save it.

pub(super) const MAX_BYTES: u64 = 1 << 20;

/// UTF-8 or UTF-16 by its byte order mark, and Latin-1 if it is neither. Lines end in `\n`.
pub(super) fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => text.to_owned(),
            Err(_) => rest.iter().map(|&byte| char::from(byte)).collect(),
        },
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let saved: [&[u8]; 5] = [
            b"\xc3\xb8\n",
            b"\xef\xbb\xbf\xc3\xb8\r\n",
            b"\xf8\r",
            b"\xff\xfe\xf8\0\r\0\n\0",
            b"\xfe\xff\0\xf8\0\n",
        ];
        for bytes in saved {
            assert_eq!(decode(bytes), "ø\n", "{bytes:?}");
        }
    }
}
