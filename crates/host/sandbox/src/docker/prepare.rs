//! Runs inside a container, and makes it into takeback's image.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::guest::{ENVIRONMENT, HOME, LAYER, PROGRAM};
use crate::{GUEST_WORKSPACE, PackageIndex, Report, python};

pub(super) const COMMAND: &str = "prepare-image";

/// What to install. It comes on standard input, so that no password ends up in the image.
#[derive(Serialize, Deserialize)]
pub(super) struct Recipe {
    pub packages: Vec<String>,
    pub index: PackageIndex,
    /// For the installer, such as the host's proxy.
    pub variables: BTreeMap<String, String>,
}

/// Prepares an image, if that is the command that the arguments name.
pub fn run_command() -> Option<anyhow::Result<()>> {
    (std::env::args_os().nth(1)? == COMMAND).then(prepare_image)
}

fn prepare_image() -> anyhow::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let recipe: Recipe = serde_json::from_str(&line)?;
    // The input stays open for as long as anyone waits for the image.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1)
    });

    let report: Report = Arc::new(|line| println!("{line}"));
    let installer =
        python::Installer { index: &recipe.index, variables: &recipe.variables, report: &report };
    python::install_in_image(ENVIRONMENT.as_ref(), LAYER.as_ref(), &recipe.packages, &installer)?;
    for folder in [LAYER, HOME, GUEST_WORKSPACE] {
        fs::create_dir_all(folder)?;
        open_to_all(folder.as_ref())?;
    }
    fs::create_dir_all(Path::new(PROGRAM).with_file_name(""))?;
    fs::copy(std::env::current_exe()?, PROGRAM)?;
    // Linux hides a process from others of its user if they cannot read its program.
    Ok(fs::set_permissions(PROGRAM, Permissions::from_mode(0o711))?)
}

/// A container has one user, whose id is not known until it starts.
fn open_to_all(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o777))?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            open_to_all(&entry.path())?;
        }
    }
    Ok(())
}
