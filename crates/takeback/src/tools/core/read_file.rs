//! `read_file`.

use anyhow::{bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::Deserialize;
use takeback_wire::{Image, size};

use crate::tools::{Call, Reply};

/// In base64 this is 5 MB, the most that model providers take.
const MAX_IMAGE_BYTES: u64 = 3840 << 10;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Arguments {
    /// Relative to /app.
    relpath: String,
    /// In bytes. Each page ends with the next one's.
    #[serde(default)]
    offset: u64,
}

pub(super) async fn read_file(
    call: Call,
    Arguments { relpath, offset }: Arguments,
) -> anyhow::Result<Reply> {
    let start = call.session.download(&relpath, 0, Some(4096)).await?;
    let total = start.info.size;
    let start = start.into_bytes().await?;
    let read = async |offset, length| {
        call.session.download(&relpath, offset, Some(length)).await?.into_bytes().await
    };

    if let Some(mime_type) = image_type(&start) {
        ensure!(
            total <= MAX_IMAGE_BYTES,
            "{relpath} is {}, and an image may be {}. Scale it down in a cell, or use download_file.",
            size(total),
            size(MAX_IMAGE_BYTES)
        );
        let base64 = BASE64_STANDARD.encode(read(0, total).await?);
        return Ok(Reply::images([Image { mime_type: mime_type.to_owned(), base64 }]));
    }
    let Some(encoding) = Encoding::of(&start) else {
        bail!(
            "{relpath} ({total} bytes) is neither text nor an image. Read it in a cell, or use download_file."
        );
    };
    ensure!(offset <= total, "Wrong argument `offset`: {relpath} has only {total} bytes.");
    let offset = encoding.align(offset);
    let bytes = read(offset, call.host.max_output as u64).await?;
    let is_last = offset + bytes.len() as u64 >= total;
    let page = if is_last { &bytes[..] } else { encoding.up_to_a_break(&bytes) };
    let text = encoding.decode(page).replace("\r\n", "\n");
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    if is_last {
        return Ok(Reply::text(text));
    }
    let next = offset + page.len() as u64;
    Ok(Reply::text(format!(
        "{text}\n[Bytes {offset} to {next} of {total}. For more, use offset={next}.]"
    )))
}

fn image_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

impl Encoding {
    fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0xff, 0xfe, ..] => Some(Self::Utf16(u16::from_le_bytes)),
            [0xfe, 0xff, ..] => Some(Self::Utf16(u16::from_be_bytes)),
            _ => (!start.contains(&0)).then_some(Self::Utf8),
        }
    }

    fn align(self, offset: u64) -> u64 {
        if matches!(self, Self::Utf8) { offset } else { offset & !1 }
    }

    /// Ends a page after its last whole line or, failing that, its last whole character.
    fn up_to_a_break(self, bytes: &[u8]) -> &[u8] {
        let end = match self {
            Self::Utf8 => {
                let line = bytes.iter().rposition(|byte| *byte == b'\n').map(|at| at + 1);
                line.or(bytes.iter().rposition(|byte| byte & 0xc0 != 0x80))
            }
            Self::Utf16(unit) => {
                let units = || bytes.as_chunks().0.iter().map(|pair| unit(*pair));
                let line = units().rposition(|unit| unit == 10).map(|at| at + 1);
                line.or(units().rposition(|unit| !(0xdc00..0xe000).contains(&unit)))
                    .map(|at| 2 * at)
            }
        };
        &bytes[..end.filter(|end| *end > 0).unwrap_or(bytes.len())]
    }

    fn decode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into_owned(),
            Self::Utf16(unit) => String::from_utf16_lossy(
                &bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>(),
            ),
        }
    }
}
