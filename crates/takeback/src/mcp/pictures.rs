//! Leaves in a reply only pictures that a model API takes. One that it refuses can end a conversation.

use std::mem;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::ContentBlock;
use takeback_picture::{Error, MAX_SIDE, Picture};
use takeback_session::Session;
use takeback_wire::{ImageFormat, Omitted, OutputPath};
use tokio::sync::Semaphore;

use super::cut::{fair_share, save_in};
use crate::tools::Reply;

/// Each may take some hundred megabytes.
static DECODERS: Semaphore = Semaphore::const_new(2);

enum Fitted {
    AsItIs(ImageFormat),
    /// The new bytes, and what was done.
    Smaller(Vec<u8>, String),
}

/// `room` is in bytes of base64, for all of the pictures together.
pub(super) async fn fit(mut reply: Reply, room: usize, session: Option<&Session>) -> Reply {
    let sizes = reply.0.content.iter().filter_map(|block| Some(block.as_image()?.data.len()));
    let max_bytes = fair_share(sizes.collect(), room) / 4 * 3;
    let mut originals = mem::take(&mut reply.1.originals).into_iter();
    let (mut number, mut lines) = (0, Vec::new());
    for block in mem::take(&mut reply.0.content) {
        let ContentBlock::Image(image) = block else {
            reply.0.content.push(block);
            continue;
        };
        number += 1;
        let original = originals.next().flatten();
        let bytes = BASE64_STANDARD.decode(&image.data).unwrap_or_default();
        let what = match fit_in_turn(bytes.clone(), max_bytes).await {
            Ok(Fitted::AsItIs(format)) => {
                reply.0.content.push(ContentBlock::image(image.data, format.mime_type()));
                continue;
            }
            Ok(Fitted::Smaller(smaller, what)) => {
                let mime_type = ImageFormat::of(&smaller).unwrap_or(ImageFormat::Png).mime_type();
                let base64 = BASE64_STANDARD.encode(smaller);
                reply.0.content.push(ContentBlock::image(base64, mime_type));
                what
            }
            Err(error) => format!("is not shown, as {error}"),
        };
        let original = match original {
            Some(path) => OutputPath::All { path },
            None => save_in(session, Omitted::Image, &bytes).await,
        };
        lines.push(match original.path() {
            Some(path) => format!("Image {number} {what}. The original is {path:.500}"),
            None => format!("Image {number} {what}. The original could not be saved."),
        });
    }
    if lines.is_empty() { reply } else { reply.with_notes(&[lines.join("\n")]) }
}

async fn fit_in_turn(bytes: Vec<u8>, max_bytes: usize) -> Result<Fitted, Error> {
    let turn = DECODERS.acquire().await;
    // The turn lasts as long as the work, even if the call is cancelled.
    let work = tokio::task::spawn_blocking(move || (fit_one(&bytes, max_bytes), turn).0);
    work.await.unwrap_or_else(|_| Err(Error::Damaged("its decoder failed".to_owned())))
}

/// Decodes even a small picture, since only that shows whether it is whole.
fn fit_one(bytes: &[u8], max_bytes: usize) -> Result<Fitted, Error> {
    let format = ImageFormat::of(bytes);
    let format = format.ok_or_else(|| Error::Damaged("not PNG, JPEG, GIF or WebP".to_owned()))?;
    let picture = match format {
        ImageFormat::Png => Picture::from_png(bytes),
        ImageFormat::Jpeg => Picture::from_jpeg(bytes),
        ImageFormat::Gif => Picture::from_gif(bytes),
        ImageFormat::Webp => Picture::from_webp(bytes),
    }?;
    let original = picture.original;
    if original.longer_side() <= MAX_SIDE && bytes.len() <= max_bytes && !picture.is_flawed {
        return Ok(Fitted::AsItIs(format));
    }
    let (smaller, size) = picture.encode_within(max_bytes)?;
    let what = if picture.is_flawed {
        "is damaged, and is shown as far as it could be read".to_owned()
    } else if size == original {
        "was compressed to fit".to_owned()
    } else {
        format!("was scaled down from {original} to {size}")
    };
    Ok(Fitted::Smaller(smaller, what))
}
