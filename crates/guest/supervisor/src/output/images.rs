//! The images of one reply: those that it carries, their files, and the lines that name them.

use std::io::{self, Write};
use std::mem;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use takeback_wire::{Bundle, Image, ImageFormat, MAX_BYTES_OF_IMAGES, MAX_IMAGES};

use super::folder::{BUDGET_BYTES, Folder, OutputFile, new_name};

const MAX_SAVED: usize = 200;
/// So that a cell's images never make room for one another.
const MAX_SAVED_BYTES: usize = BUDGET_BYTES / 4 * 3;
const SVG: &str = "image/svg+xml";

#[derive(Default)]
pub(super) struct Images {
    count: usize,
    sent: Vec<Image>,
    saved: Vec<OutputFile>,
    saved_bytes: usize,
    /// How the name of each file starts.
    name: String,
    /// About the latest images. They wait for other output, since one line may yet replace them.
    lines: String,
}

/// The bundle's image, if it has one.
pub(super) fn image_of(data: &Bundle) -> Option<Vec<u8>> {
    let text = |mime_type: &str| data.get(mime_type)?.as_str();
    match ImageFormat::ALL.into_iter().find_map(|format| text(format.mime_type())) {
        Some(base64) => BASE64_STANDARD.decode(base64.replace(['\n', '\r'], "")).ok(),
        None => text(SVG).map(Vec::from),
    }
}

/// Goes by the bytes, whatever the cell called them.
pub(super) fn extension(image: &[u8]) -> &'static str {
    let other = if image.trim_ascii_start().starts_with(b"<") { "svg" } else { "bin" };
    ImageFormat::of(image).map_or(other, ImageFormat::extension)
}

impl Images {
    pub(super) fn add(&mut self, folder: &Folder, bytes: &[u8]) {
        self.count += 1;
        let saved = self.save(folder, bytes);
        if self.count > MAX_IMAGES {
            return;
        }
        let remark = match ImageFormat::of(bytes) {
            None => ", saved but not shown, as it is not PNG, JPEG, GIF or WebP",
            Some(_) if self.send(bytes, saved.as_ref().ok().cloned()) => "",
            Some(_) => ", saved but over the limit for a reply",
        };
        self.lines += &match saved {
            Ok(path) => format!("[Image{remark}: {path}]\n"),
            Err(error) => format!("[Image not saved: {error}]\n"),
        };
    }

    /// Whether the reply can carry it.
    pub(super) fn send(&mut self, bytes: &[u8], path: Option<String>) -> bool {
        let held: usize = self.sent.iter().map(|image| image.base64.len()).sum();
        let fits = self.sent.len() < MAX_IMAGES
            && held + bytes.len().div_ceil(3) * 4 <= MAX_BYTES_OF_IMAGES;
        let Some(format) = ImageFormat::of(bytes).filter(|_| fits) else { return false };
        let (mime_type, base64) = (format.mime_type().into(), BASE64_STANDARD.encode(bytes));
        self.sent.push(Image { mime_type, base64, path });
        true
    }

    pub(super) fn take_lines(&mut self) -> String {
        let lines = mem::take(&mut self.lines);
        if self.count > MAX_IMAGES { String::new() } else { lines }
    }

    /// The last lines, and the images for the reply. The files now stay.
    pub(super) fn finish(self) -> (String, Vec<Image>) {
        let Self { count, sent, saved, name, lines, .. } = self;
        let paths: Vec<String> = saved.into_iter().map(OutputFile::keep).collect();
        if count <= MAX_IMAGES {
            return (lines, sent);
        }
        let files = match paths.first().and_then(|path| path.rsplit_once('/')) {
            Some((folder, _)) => format!("{} are saved as {folder}/{name}*", paths.len()),
            None => "none could be saved".to_owned(),
        };
        (format!("[{count} images: {} are in this reply, and {files}]\n", sent.len()), sent)
    }

    fn save(&mut self, folder: &Folder, bytes: &[u8]) -> io::Result<String> {
        if self.saved.len() == MAX_SAVED || self.saved_bytes + bytes.len() > MAX_SAVED_BYTES {
            let megabytes = MAX_SAVED_BYTES >> 20;
            let why = format!("a cell may save {MAX_SAVED}, of {megabytes} MB in all");
            return Err(io::Error::other(why));
        }
        let number = if self.count == 1 {
            self.name = new_name("image");
            String::new()
        } else {
            format!("-{}", self.count)
        };
        let image = folder.create(&format!("{}{number}.{}", self.name, extension(bytes)))?;
        image.file.as_file().write_all(bytes)?;
        self.saved_bytes += bytes.len();
        let path = image.path.clone();
        self.saved.push(image);
        Ok(path)
    }
}
