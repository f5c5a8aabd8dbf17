//! What a cell prints and shows.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One output of a cell, as Jupyter has them. An error is in the [`Outcome`](crate::Outcome).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Output {
    Stream { stderr: bool, text: String },
    Result { data: Bundle, metadata: Bundle, execution_count: Option<u32> },
    Display { data: Bundle, metadata: Bundle, display_id: Option<String> },
    Update { data: Bundle, metadata: Bundle, display_id: Option<String> },
    Clear { wait: bool },
}

/// Keyed by MIME type. Binary data is in base64.
pub type Bundle = Map<String, Value>;

/// In one reply.
pub const MAX_IMAGES: usize = 20;
/// In base64, before the host has scaled them down for one reply.
pub const MAX_BYTES_OF_IMAGES: usize = 48 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Image {
    pub mime_type: String,
    pub base64: String,
    /// Of a file that holds it.
    pub path: Option<String>,
}

/// Those that model APIs take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFormat {
    Png,
    Jpeg,
    Gif,
    Webp,
}

/// The middle of a long text. It is displayed as the line that takes its place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cut {
    pub characters: usize,
    /// How many characters of the text are left on each side of that line.
    pub kept: usize,
    pub file: OutputPath,
}

/// Where in `/app/.takeback` something was saved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum OutputPath {
    All { path: String },
    Start { path: String, bytes: usize },
    NotSaved { error: String },
}

/// What the host has no room for in a reply.
#[derive(Debug, Serialize, Deserialize)]
pub enum Omitted {
    Text,
    /// Goes at the end of the file of a [`Cut`].
    MoreText {
        path: String,
    },
    Image,
}

impl ImageFormat {
    pub const ALL: [Self; 4] = [Self::Png, Self::Jpeg, Self::Gif, Self::Webp];

    /// By a file's first bytes.
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x89, b'P', b'N', b'G', ..] => Some(Self::Png),
            [0xff, 0xd8, 0xff, ..] => Some(Self::Jpeg),
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some(Self::Gif),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some(Self::Webp),
            _ => None,
        }
    }

    pub fn mime_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Jpeg => "image/jpeg",
            Self::Gif => "image/gif",
            Self::Webp => "image/webp",
        }
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Jpeg => "jpg",
            Self::Gif => "gif",
            Self::Webp => "webp",
        }
    }
}

impl OutputPath {
    pub fn path(&self) -> Option<&str> {
        match self {
            Self::All { path } | Self::Start { path, .. } => Some(path),
            Self::NotSaved { .. } => None,
        }
    }
}

impl fmt::Display for Cut {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "[… {} characters cut. {} …]", self.characters, self.file)
    }
}

impl fmt::Display for OutputPath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::All { path } => write!(out, "All of the output is in {path:.500}"),
            Self::Start { path, bytes } => {
                write!(out, "The first {} MB of the output are in {path:.500}", bytes >> 20)
            }
            Self::NotSaved { error } => write!(out, "The rest could not be saved: {error:.500}"),
        }
    }
}
