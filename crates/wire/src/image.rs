//! Why a process was not saved as an image, or not resumed from one.

use serde::{Deserialize, Serialize};

use crate::SnapshotError;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ImageError {
    NotAnImage,
    CutOff,
    Damaged,
    /// A later release wrote it.
    Newer {
        part: ImagePart,
        theirs: u32,
        ours: u32,
    },
    OtherProcessor {
        theirs: String,
        ours: String,
    },
    OtherPageSize {
        theirs: u64,
        ours: u64,
    },
    MissingFeatures {
        names: Vec<String>,
    },
    /// This processor has registers for which the saved process keeps no room.
    MoreRegisters {
        feature: String,
    },
    /// In bytes of memory.
    TooLarge {
        needed: u64,
        limit: u64,
    },
    /// The memory of a device, such as a GPU, is in no image.
    MapsDevice {
        path: String,
    },
    /// Each time that the restorer was started, Linux put something where the image must go.
    AddressesInUse,
    /// A deleted or temporary file that it had open could not be made again.
    File {
        path: String,
        error: String,
    },
    /// Linux refused the restorer a system call.
    Refused {
        step: ImageStep,
        error: String,
    },
    /// The clone that was being read, or the restorer.
    ProcessEnded,
    /// The other side stopped taking or giving pieces.
    Interrupted,
    Snapshot(SnapshotError),
    Os(String),
}

/// Each has a version of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImagePart {
    Format,
    Library,
    Kernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImageStep {
    Start,
    Memory,
    Descriptors,
}

impl From<std::io::Error> for ImageError {
    fn from(error: std::io::Error) -> Self {
        Self::Os(error.to_string())
    }
}

impl From<SnapshotError> for ImageError {
    fn from(error: SnapshotError) -> Self {
        Self::Snapshot(error)
    }
}
