//! Run by `scripts/fuzz`, which names the parser and a folder for its corpus.

#![no_main]

use std::sync::LazyLock;

use takeback_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").unwrap_or_default();
    let known = TARGETS.iter().find(|target| target.name == name);
    known.unwrap_or_else(|| panic!("TARGET must be one of {:?}", TARGETS.map(|each| each.name)))
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::path::PathBuf::from(std::env::args().next_back().expect("a corpus"));
        for (number, seed) in (TARGET.seeds)().iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("a writable corpus");
        }
    },
    |bytes: &[u8]| {
        (TARGET.read)(bytes);
    }
);
