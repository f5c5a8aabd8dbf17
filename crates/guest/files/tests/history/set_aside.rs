//! Shared with the crate's unit tests.

use std::path::Path;
use std::sync::Arc;

use takeback_shared::set_aside::{Batch, Original};

use super::SetAside;

/// Keeps the copies in a part of the workspace that has no history.
pub(super) fn set_aside_in(folder: &Path) -> SetAside {
    let home = folder.join(".takeback/kept");
    Arc::new(move |originals| {
        let mut batch = Batch::new(&home)?;
        for original in originals {
            match original? {
                (path, Original::Symlink(target)) => batch.add_symlink(&path, &target)?,
                (path, Original::File(mut file)) => {
                    batch.add_file(&path, 0o644, None, |copy| std::io::copy(&mut file, copy))?;
                }
            }
        }
        batch.finish()
    })
}
