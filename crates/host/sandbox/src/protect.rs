//! Keeps takeback's own files safe when they lie in a folder that a sandbox is shown.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::ensure;

use crate::{Bind, DataFolder, Settings, guest};

/// What to mount over a guest path, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protection {
    /// A folder on the way to a protected path. Were it not a mount point, a cell could rename it
    /// and make another in its place.
    Pinned,
    ReadOnly,
    Hidden,
}

/// A mount to make over a path that a bind shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cover {
    pub host: PathBuf,
    pub guest: PathBuf,
    pub protection: Protection,
}

/// Fails if a file that the server opens again lies where a sandbox could get at it.
///
/// Linux drops a cover when the host renames another file over it, as editors do on saving. So
/// such a file is safe only outside the shared folders, or inside a folder that is covered whole.
pub fn check_shared_folders(
    settings: &Settings,
    data: &DataFolder,
    workspace: Option<&Path>,
) -> anyhow::Result<()> {
    let workspace = workspace.map(|folder| Bind::writable(folder, crate::GUEST_WORKSPACE));
    let paths = paths(settings, data, &guest::program()?);
    settings
        .binds
        .iter()
        .chain(&workspace)
        .try_for_each(|bind| check_reopened(settings, bind, &paths))
}

/// The same for one bind.
pub(crate) fn check_reopened(
    settings: &Settings,
    bind: &Bind,
    paths: &[(PathBuf, Protection)],
) -> anyhow::Result<()> {
    for cover in covers(bind, paths)? {
        ensure!(
            !settings.reopened.contains(&cover.host),
            "'{}' lies in '{}', which cells are shown, so they could {} it. Move it out of that folder",
            cover.host.display(),
            bind.host.display(),
            if bind.writable { "change" } else { "read" }
        );
    }
    Ok(())
}

/// What every back end protects, with its links resolved. `program` is takeback's own.
pub(crate) fn paths(
    settings: &Settings,
    data: &DataFolder,
    program: &Path,
) -> Vec<(PathBuf, Protection)> {
    let hidden = settings.hidden.iter().map(PathBuf::as_path).chain([data.path()]);
    let read_only = settings.read_only.iter().map(PathBuf::as_path).chain([program]);
    (hidden.map(|path| (resolve(path), Protection::Hidden)))
        .chain(read_only.map(|path| (resolve(path), Protection::ReadOnly)))
        .collect()
}

/// The mounts that protect `paths` wherever `binds` show them.
pub(crate) fn all_covers(
    binds: &[Bind],
    paths: &[(PathBuf, Protection)],
) -> anyhow::Result<Vec<Cover>> {
    let mut all = Vec::new();
    for bind in binds {
        for cover in covers(bind, paths)? {
            // Where another bind lies over the path, this one does not show it.
            let lies_between = |other: &Bind| {
                other.guest != bind.guest
                    && other.guest.starts_with(&bind.guest)
                    && cover.guest.starts_with(&other.guest)
            };
            let exists = cover.host.exists();
            if binds.iter().any(lies_between) || !exists && !bind.writable {
                continue;
            }
            ensure!(
                exists,
                "'{}' must be kept from the sandbox, but does not exist yet; create it first",
                cover.host.display()
            );
            all.push(cover);
        }
    }
    Ok(all)
}

/// Shows cells their set-aside copies under the host's own path, so that the one path in a reply
/// serves the agent and the person. None where that path lies in the workspace or under a cover.
pub(crate) fn show_set_aside(folder: &Path, covers: &[Cover]) -> Option<Bind> {
    let mut taken =
        covers.iter().map(|cover| &*cover.guest).chain([crate::GUEST_WORKSPACE.as_ref()]);
    (!taken.any(|outer| folder.starts_with(outer))).then(|| Bind::read_only(folder, folder))
}

/// The mounts that protect `paths` within one bind, outermost first. Paths must be resolved.
pub(crate) fn covers(bind: &Bind, paths: &[(PathBuf, Protection)]) -> anyhow::Result<Vec<Cover>> {
    let mut wanted: BTreeMap<&Path, Protection> = BTreeMap::new();
    for (path, protection) in paths {
        let Ok(inner) = path.strip_prefix(&bind.host) else { continue };
        ensure!(
            *protection != Protection::Hidden || *path != bind.host,
            "'{}' is private to takeback, and cannot be shown in the sandbox",
            path.display()
        );
        if bind.writable {
            for folder in inner.ancestors().skip(1).filter(|path| !path.as_os_str().is_empty()) {
                wanted.entry(folder).or_insert(Protection::Pinned);
            }
        }
        if bind.writable || *protection == Protection::Hidden {
            let entry = wanted.entry(inner).or_insert(*protection);
            *entry = (*entry).max(*protection);
        }
    }
    let is_needed = |inner: &Path, protection: Protection| {
        inner
            .ancestors()
            .skip(1)
            .filter_map(|outer| wanted.get(outer))
            .all(|outer| *outer == Protection::Pinned || *outer < protection)
    };
    let join = |base: &Path, inner: &Path| base.components().chain(inner.components()).collect();
    Ok(wanted
        .iter()
        .filter(|(inner, protection)| is_needed(inner, **protection))
        .map(|(inner, protection)| Cover {
            host: join(&bind.host, inner),
            guest: join(&bind.guest, inner),
            protection: *protection,
        })
        .collect())
}

/// Resolves the links in as much of a path as exists.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolved = path.ancestors().find_map(|outer| {
        let rest = path.strip_prefix(outer).ok()?;
        Some(outer.canonicalize().ok()?.components().chain(rest.components()).collect())
    });
    resolved.unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::Protection::{Hidden, Pinned, ReadOnly};
    use super::*;

    fn plan(
        writable: bool,
        paths: &[(&str, Protection)],
    ) -> anyhow::Result<Vec<(String, Protection)>> {
        let bind = Bind { host: "/work".into(), guest: "/app".into(), writable };
        let paths: Vec<_> = paths.iter().map(|(path, how)| (PathBuf::from(path), *how)).collect();
        let covers = covers(&bind, &paths)?.into_iter();
        Ok(covers.map(|cover| (cover.guest.display().to_string(), cover.protection)).collect())
    }

    #[test]
    fn folders_on_the_way_are_pinned() {
        let covers =
            plan(true, &[("/work/a/b/policy", ReadOnly), ("/workshop/x", Hidden)]).unwrap();
        let expected = [("/app/a", Pinned), ("/app/a/b", Pinned), ("/app/a/b/policy", ReadOnly)];
        assert_eq!(covers, expected.map(|(path, how)| (path.to_owned(), how)));
    }

    #[test]
    fn an_inner_cover_never_weakens_an_outer_one() {
        let paths =
            [("/work/a", ReadOnly), ("/work/a/b/tokens", Hidden), ("/work/a/log", ReadOnly)];
        let expected = [("/app/a", ReadOnly), ("/app/a/b/tokens", Hidden)];
        assert_eq!(plan(true, &paths).unwrap(), expected.map(|(path, how)| (path.to_owned(), how)));
    }

    #[test]
    fn a_read_only_bind_needs_only_the_hidden_covered() {
        let covers =
            plan(false, &[("/work/policy", ReadOnly), ("/work/a/tokens", Hidden)]).unwrap();
        assert_eq!(covers, [("/app/a/tokens".to_owned(), Hidden)]);
    }

    #[test]
    fn a_hidden_path_cannot_itself_be_bound() {
        assert!(plan(true, &[("/work", Hidden)]).unwrap_err().to_string().contains("'/work'"));
    }
}
