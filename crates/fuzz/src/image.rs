//! An image's manifest, with or without the first line that guards it. One that is read is planned.

use std::collections::BTreeMap;

use serde_json::json;
use takeback_image::{Folders, Image, Plan, Restorer, Surroundings, seal};
use takeback_wire::Digest;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let piece = Digest::of(b"");
    let area = |start: u64, backing, pages| {
        let range = json!({"start": start, "end": start + 8192});
        json!({"range": range, "protection": 3, "flags": ["hg"], "backing": backing, "pages": pages})
    };
    let library = json!({"library": {
        "path": "/missing/lib.so", "offset": 0, "stamp": [1, 2, [3, 4], [5, 6]],
        "contents": [[0x20000, 4096, piece]],
    }});
    let shared = json!({"shared": {"target": {"kept": 0}, "offset": 4096, "may_write": true}});
    let manifest = json!({
        "seam": 1,
        "processor": takeback_image::Processor::of_this_machine(),
        "surroundings": surroundings("/old"),
        "clocks": {"monotonic": 5, "wall": 7},
        "entry": 0x20000,
        "channel": 9,
        "working_folder": [47, 255],
        "layout": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11],
        "auxiliary_vector": [0, 0],
        "vdso": {
            "areas": [["[vdso]", {"start": 0x40000, "end": 0x41000}]],
            "code": [0x40000, 4096, piece],
            "functions": {"__vdso_time": 16},
            "spare": {"start": 1024, "end": 2048},
        },
        "areas": [
            area(0x10000, json!("zeros"), json!([[0x11000, 4096, piece]])),
            area(0x20000, library, json!([[0x21000, 4096, piece]])),
            area(0x30000, shared, json!([])),
        ],
        "descriptors": [[0, {"path": "/old/app/a"}], [1, "placeholder"], [3, {"kept": 0}]],
        "files": [{
            "path": "/memfd:a", "kind": "memory", "size": 9000, "mode": 384, "modified": [1, 2],
            "contents": [[0, 9000, piece]],
        }],
    });
    let json = manifest.to_string().into_bytes();
    vec![seal(&json), json]
}

pub(crate) fn read(bytes: &[u8]) -> bool {
    let Ok(image) = Image::decode(bytes).or_else(|_| Image::decode(&seal(bytes))) else {
        return false;
    };
    assert!(Image::decode(&image.encode().expect("it was read from JSON")).is_ok());
    if let Ok(plan) = Plan::new(image, surroundings("/new"), 1 << 30) {
        drop((plan.wanted(), Restorer::program(&plan)));
    }
    true
}

fn surroundings(root: &str) -> Surroundings {
    let [workspace, home, packages, temporary, shared_memory] =
        ["app", "home", "python", "tmp", "shm"].map(|name| format!("{root}/{name}").into());
    let folders =
        Folders { workspace, home, packages, temporary, shared_memory, binds: Vec::new() };
    Surroundings { commands: 1, folders, environment: BTreeMap::new() }
}
