//! Writes virtual environments directly: it takes microseconds, and needs no `venv` module.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::Interpreter;

const INHERITED: &str = "zz_takeback.pth";
const PIP: &str = include_str!("../../python/pip_launcher.py");

/// Makes an environment at `root` whose own packages come before those in `inherited`.
pub(crate) fn create(
    root: &Path,
    interpreter: &Interpreter,
    inherited: &[PathBuf],
) -> anyhow::Result<()> {
    let (programs, packages) = (root.join("bin"), site_folder(root, interpreter));
    fs::create_dir_all(&programs)?;
    fs::create_dir_all(&packages)?;
    symlink("lib", root.join("lib64"))?;
    for name in ["python", "python3", &interpreter.library_name] {
        symlink(&interpreter.executable, programs.join(name))?;
    }
    for name in ["pip", "pip3"] {
        fs::write(programs.join(name), PIP)?;
        fs::set_permissions(programs.join(name), Permissions::from_mode(0o755))?;
    }
    let home = interpreter.executable.parent().unwrap_or(Path::new("/")).display();
    let version = interpreter.version();
    fs::write(
        root.join("pyvenv.cfg"),
        format!("home = {home}\ninclude-system-site-packages = false\nversion = {version}\n"),
    )?;
    // A bare path would leave the folder's own .pth files unread. The name sorts last, so that
    // editable installs in this environment come first too.
    let mut lines = String::new();
    for folder in inherited {
        lines += &format!("import site; site.addsitedir({})\n", python_string(folder));
    }
    Ok(fs::write(packages.join(INHERITED), lines)?)
}

/// The interpreter that an environment runs, and the lines that name the packages under it.
pub(crate) fn base(root: &Path, interpreter: &Interpreter) -> io::Result<(PathBuf, String)> {
    let inherited = fs::read_to_string(site_folder(root, interpreter).join(INHERITED))?;
    Ok((root.join("bin/python").read_link()?, inherited))
}

pub(crate) fn site_folder(root: &Path, interpreter: &Interpreter) -> PathBuf {
    root.join("lib").join(&interpreter.library_name).join("site-packages")
}

/// Makes installed commands run on the first Python on the `PATH`, which in a sandbox is the one
/// that also sees the sandbox's own packages.
pub(crate) fn relocate_scripts(root: &Path) -> anyhow::Result<()> {
    let own_python = root.join("bin/python").to_string_lossy().into_owned();
    for entry in fs::read_dir(root.join("bin"))? {
        let entry = entry?;
        if !entry.file_type()?.is_file() || entry.metadata()?.len() > 1 << 20 {
            continue;
        }
        let Ok(script) = fs::read_to_string(entry.path()) else { continue };
        // Installers wrap a long path, or one with spaces, in three lines of shell.
        let length = if script.starts_with("#!/bin/sh\n'''exec'") { 3 } else { 1 };
        let (head, body) =
            script.split_at(script.split_inclusive('\n').take(length).map(str::len).sum());
        if head.starts_with("#!") && head.contains(&own_python) {
            fs::write(entry.path(), format!("#!/usr/bin/env python3\n{body}"))?;
        }
    }
    Ok(())
}

/// In ASCII, because older interpreters read .pth files in the locale's encoding.
fn python_string(path: &Path) -> String {
    let escape = |character: char| match character {
        ' '..='~' if !matches!(character, '"' | '\\') => character.to_string(),
        _ => format!("\\U{:08x}", u32::from(character)),
    };
    format!("\"{}\"", path.to_string_lossy().chars().map(escape).collect::<String>())
}
