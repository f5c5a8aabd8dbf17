//! `read_file`.

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use schemars::JsonSchema;
use serde::Deserialize;
use takeback_wire::{Image, ImageFormat, MAX_BYTES_OF_IMAGES, size};

use crate::tools::{Call, Reply};

const MAX_IMAGE_BYTES: u64 = MAX_BYTES_OF_IMAGES as u64 / 4 * 3;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Arguments {
    /// Relative to /app.
    relpath: String,
    /// In bytes. Each page ends with the next one's.
    #[serde(default)]
    offset: u64,
    /// If not UTF-8, such as windows-1252.
    #[serde(default)]
    encoding: String,
}

pub(super) async fn read_file(
    call: Call,
    Arguments { relpath, offset, encoding }: Arguments,
) -> anyhow::Result<Reply> {
    let start = call.session.download(&relpath, 0, Some(4096)).await?;
    let total = start.info.size;
    let start = start.into_bytes().await?;
    let read = async |offset, length| {
        call.session.download(&relpath, offset, Some(length)).await?.into_bytes().await
    };

    if let Some(format) = ImageFormat::of(&start) {
        ensure!(
            total <= MAX_IMAGE_BYTES,
            "{relpath} is {}, and an image may be {}. Scale it down in a cell, or use download_file.",
            size(total),
            size(MAX_IMAGE_BYTES)
        );
        let base64 = BASE64_STANDARD.encode(read(0, total).await?);
        let mime_type = format.mime_type().to_owned();
        return Ok(Reply::images([Image { mime_type, base64, path: Some(relpath.clone()) }]));
    }
    let encoding = match Encoding::for_bom(&start) {
        Some((marked, _)) => marked,
        None if encoding.is_empty() => UTF_8,
        None => by_name(&encoding)?,
    };
    let line_end = line_end(encoding);
    ensure!(
        line_end.len() == 2 || !start.contains(&0),
        "{relpath} ({total} bytes) is neither text nor an image. Read it in a cell, or use download_file. \
         If it is UTF-16 with no byte order mark, give encoding=\"utf-16le\"."
    );
    ensure!(offset <= total, "Wrong argument `offset`: {relpath} has only {total} bytes.");
    let offset = offset - offset % line_end.len() as u64;
    let bytes = read(offset, call.max_page as u64).await?;
    let is_last = offset + bytes.len() as u64 >= total;
    let page = if is_last { &bytes[..] } else { up_to_a_break(&bytes, encoding) };
    let (text, is_malformed) = encoding.decode_with_bom_removal(page);
    let mut text = text.replace("\r\n", "\n");
    if !is_last {
        let next = offset + page.len() as u64;
        text += &format!("\n[Bytes {offset} to {next} of {total}. For more, use offset={next}.]");
    }
    let note = is_malformed.then(|| format!(
        "This is not {} text, so some bytes are shown as \u{fffd}. Name the file's `encoding`, such as \"windows-1252\".",
        encoding.name()
    ));
    Ok(Reply::text(text).with_notes(note.as_slice()))
}

/// Takes the web's names, and Python's spellings of them, such as `latin-1`, `utf_16_le` or `cp932`.
fn by_name(name: &str) -> anyhow::Result<&'static Encoding> {
    let hyphens = name.trim().to_ascii_lowercase().replace('_', "-");
    let bare = hyphens.replace('-', "");
    let label = match bare.as_str() {
        "utf8sig" => "utf-8",
        "utf16" | "utf16le" => "utf-16le",
        "utf16be" => "utf-16be",
        "cp932" => "shift_jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        "macroman" => "macintosh",
        _ => &bare,
    };
    let known = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    known(&hyphens).or_else(|| known(label)).with_context(|| {
        format!(
            "Wrong argument `encoding`: '{name:.100}' is not known. Give one such as \"windows-1252\" \
             or \"shift_jis\", or read the file in a cell."
        )
    })
}

fn line_end(encoding: &'static Encoding) -> &'static [u8] {
    match encoding {
        _ if encoding == UTF_16LE => b"\n\0",
        _ if encoding == UTF_16BE => b"\0\n",
        _ => b"\n",
    }
}

/// Ends a page after its last whole line or, failing that, its last whole character.
fn up_to_a_break<'a>(bytes: &'a [u8], encoding: &'static Encoding) -> &'a [u8] {
    let line_end = line_end(encoding);
    let line = bytes.chunks_exact(line_end.len()).rposition(|unit| unit == line_end);
    // No character takes more than four bytes.
    let mut ends = (1..=bytes.len()).rev().take(4);
    let character = || ends.find(|&end| !encoding.decode_without_bom_handling(&bytes[..end]).1);
    &bytes[..line.map(|at| (at + 1) * line_end.len()).or_else(character).unwrap_or(bytes.len())]
}
