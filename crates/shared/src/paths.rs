//! Resolves paths that need not exist yet. Both sides of a transfer judge paths this way.

use std::io;
use std::path::{Component, Path, PathBuf};

/// Follows every symlink in an absolute path, dangling ones too, and removes `.` and `..`.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    follow(&mut resolved, path, &mut 40)?;
    Ok(resolved)
}

fn follow(resolved: &mut PathBuf, path: &Path, links_left: &mut u32) -> io::Result<()> {
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(resolved.pop()),
            Component::RootDir | Component::Prefix(_) => resolved.push(component),
            Component::Normal(name) => {
                resolved.push(name);
                if let Ok(target) = resolved.read_link() {
                    let fewer = links_left.checked_sub(1);
                    *links_left =
                        fewer.ok_or_else(|| io::Error::other("its symlinks form a loop"))?;
                    resolved.pop();
                    follow(resolved, &target, links_left)?;
                }
            }
        }
    }
    Ok(())
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_before_dots_and_into_what_does_not_exist() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("a/b")).unwrap();
        symlink("a/b", root.join("near")).unwrap();
        symlink("/nowhere/new", root.join("dangling")).unwrap();
        symlink("loop", root.join("loop")).unwrap();

        assert_eq!(resolve(&root.join("near/../c")).unwrap(), root.join("a/c"));
        assert_eq!(resolve(&root.join("new/../dangling")).unwrap(), Path::new("/nowhere/new"));
        assert!(resolve(&root.join("loop")).is_err());
    }
}
