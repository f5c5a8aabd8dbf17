//! Who a container runs as, which is never the host's root.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use serde_json::Value;

use super::cli;

/// Stands in for root. It lies in a range that neither distributions nor systemd hand out.
pub(super) const STAND_IN: u32 = 60999;

const ACCESS_LIST: &str = "system.posix_acl_access";

/// Whether the engine runs as an ordinary user, by what Docker or Podman says of itself. Blocks.
pub(super) fn is_rootless() -> anyhow::Result<bool> {
    let info: Value = serde_json::from_str(&cli::output(&["info", "--format", "{{json .}}"])?)?;
    let mut options = info["SecurityOptions"].as_array().into_iter().flatten();
    Ok(options.any(|option| option == "name=rootless")
        || info["host"]["security"]["rootless"] == true)
}

/// The user and group: the server's own, or for root, those of the workspace's owner.
pub(super) fn choose(workspace: &Path, is_rootless: bool) -> anyhow::Result<(u32, u32)> {
    // Such an engine gives its own user this id, and any other id to a stranger.
    if is_rootless {
        return Ok((0, 0));
    }
    let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let folder = workspace.metadata()?;
    let ordinary = [own, (folder.uid(), folder.gid())].into_iter().find(|(user, _)| *user != 0);
    Ok(ordinary.unwrap_or((STAND_IN, STAND_IN)))
}

/// Lets the stand-in write to a file or folder of root's. Its owner and contents stay as they are.
pub(super) fn admit_stand_in(path: &Path) -> anyhow::Result<()> {
    let file = path.metadata()?;
    if file.uid() != 0 || file.mode() & 0o002 != 0 {
        return Ok(());
    }
    add_to_access_list(path, file.mode()).with_context(|| {
        let path = path.display();
        format!("cannot let the container write to '{path}'; run `chown {STAND_IN} '{path}'`")
    })
}

fn add_to_access_list(path: &Path, mode: u32) -> anyhow::Result<()> {
    let mut present = [0; 1024];
    let Ok(length) = getxattr(path, ACCESS_LIST, &mut present) else {
        return Ok(setxattr(path, ACCESS_LIST, &access_list(mode), XattrFlags::empty())?);
    };
    let names_it = |entry: &[u8]| entry.ends_with(&STAND_IN.to_le_bytes());
    ensure!(present[4..length].chunks(8).any(names_it), "it has an access list of its own");
    Ok(())
}

/// Linux's binary form of a list that keeps `mode` and gives the stand-in the owner's rights.
fn access_list(mode: u32) -> Vec<u8> {
    const NO_ID: u32 = u32::MAX;
    let [owner, group, others] = [6, 3, 0].map(|shift| (mode >> shift & 7) as u16);
    let entries: [(u16, u16, u32); 5] = [
        (0x01, owner, NO_ID),
        (0x02, owner, STAND_IN),
        (0x04, group, NO_ID),
        (0x10, owner | group, NO_ID),
        (0x20, others, NO_ID),
    ];
    let mut bytes = 2_u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        bytes.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    bytes
}
