//! The manifest of a saved session, and the index of a pack.

use std::io::Cursor;
use std::path::Path;

use takeback_store::Manifest;

pub(crate) fn manifest_seeds() -> Vec<Vec<u8>> {
    vec![include_bytes!("../../host/store/tests/version_1/manifest").into()]
}

pub(crate) fn pack_seeds() -> Vec<Vec<u8>> {
    vec![include_bytes!("../../host/store/tests/version_1/pack").into()]
}

/// Reads it as it is, and again with its hashes put right, since no mutation would get past them.
pub(crate) fn read_manifest(bytes: &[u8]) -> bool {
    let mend = |line: &[u8]| match line.strip_suffix(b"\n").and_then(|line| line.get(65..)) {
        Some(json) => {
            [format!("{} ", takeback_wire::Digest::of(json)).as_bytes(), json, b"\n"].concat()
        }
        None => line.to_vec(),
    };
    let mended: Vec<u8> = bytes.split_inclusive(|byte| *byte == b'\n').flat_map(mend).collect();
    if let Ok(manifest) = Manifest::read(&mended[..], Path::new("")) {
        assert!(!manifest.summary.time_as_text().is_empty());
        let written = manifest.to_bytes().expect("what was read can be written");
        assert_eq!(Manifest::read(&written[..], Path::new("")).ok(), Some(manifest));
    }
    Manifest::read(bytes, Path::new("")).is_ok()
}

pub(crate) fn read_pack(bytes: &[u8]) -> bool {
    let index = takeback_store::read_index(Cursor::new(bytes)).expect("it reads within the file");
    index.is_some()
}
