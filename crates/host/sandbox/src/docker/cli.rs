//! The `docker` command, which knows the user's contexts and logins as no library does.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use crate::DataFolder;
use crate::data::{Category, Lease};
use crate::python::digest;

pub(super) const MISSING: &str = "cannot run `docker`; install Docker, or use --sandbox local";

/// A container's name. It is removed, running or not, when this is dropped.
pub(super) struct Container {
    pub name: String,
    /// Shows other servers that the container still has an owner.
    pub lease: Lease,
}

impl Container {
    pub(super) fn reserve(data: &DataFolder, id: &str) -> anyhow::Result<Self> {
        let lease = data.scratch(id)?;
        let entry = lease.path().file_name().unwrap_or_default().to_string_lossy();
        Ok(Self { name: format!("{}{entry}", name_prefix(data)), lease })
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let mut remove = docker(&["rm", "--force", "--volumes", &self.name]);
        if let Ok(mut child) = remove.stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
            std::thread::spawn(move || child.wait());
        }
        let _ = crate::data::remove_entry(self.lease.path());
    }
}

/// Removes this user's containers whose servers have gone, and returns their names.
pub(super) fn remove_leftovers(data: &DataFolder) -> anyhow::Result<Vec<String>> {
    let prefix = name_prefix(data);
    let filter = format!("name={prefix}");
    let names = output(&["ps", "--all", "--filter", &filter, "--format", "{{.Names}}"])?;
    let is_left = |name: &&str| {
        name.strip_prefix(&prefix).is_some_and(|entry| !data.is_leased(Category::Scratch, entry))
    };
    let removed = |name: &&str| output(&["rm", "--force", "--volumes", name]).is_ok();
    Ok(names.lines().filter(is_left).filter(removed).map(str::to_owned).collect())
}

pub(super) fn docker(arguments: &[&str]) -> Command {
    let mut command = Command::new("docker");
    command.args(arguments).stdin(Stdio::null());
    command
}

/// Runs a quick command and returns what it prints.
pub(super) fn output(arguments: &[&str]) -> anyhow::Result<String> {
    let output = docker(arguments).output().context(MISSING)?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The option for a bind mount. Its value is a line of CSV.
pub(super) fn mount(host: &Path, guest: &Path, writable: bool) -> String {
    let field =
        |key, path: &Path| format!("\"{key}={}\"", path.to_string_lossy().replace('"', "\"\""));
    let access = if writable { "" } else { ",readonly" };
    format!("--mount=type=bind,{},{}{access}", field("source", host), field("target", guest))
}

fn name_prefix(data: &DataFolder) -> String {
    format!("takeback-{:.8}-", digest(&data.path()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_cannot_add_mount_options() {
        assert_eq!(
            super::mount("/a,\"b".as_ref(), "/c".as_ref(), false),
            r#"--mount=type=bind,"source=/a,""b","target=/c",readonly"#
        );
    }
}
