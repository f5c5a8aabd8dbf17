//! Finds the save that has what a call has just missed: a variable, a snapshot or a handle.

use takeback_sandbox::Report;
use takeback_store::{LIFETIME, Name, Summary};

use super::Registry;
use crate::archive::Handles;
use crate::resuming::Origin;
use crate::storage::blocking;
use crate::wording::saves::pointer;
use crate::{DEFAULT_SESSION, Error, Result, Session};

impl Registry {
    /// A note for a `NameError`. What an `import` brought is quicker to import again.
    pub async fn save_with_variable(&self, session: &Session, variable: &str) -> Option<String> {
        let has = |_: &Name, save: &Summary| save.variables.iter().any(|name| name == variable);
        let (name, summary) = self.recent(session, has).await?;
        let (saves, wanted) = (self.archive().ok()?.saves.clone(), name.clone());
        let cells = blocking(move || saves.manifest(&wanted)).await.ok()?.contents.cells;
        let is_imported = cells.iter().any(|cell| imports(cell, variable));
        (!is_imported)
            .then(|| format!("'{variable}' is a variable of {}", pointer(&name, &summary)))
    }

    /// A sentence for the error about an unknown snapshot.
    pub async fn save_with_snapshot(&self, session: &Session, snapshot: &str) -> Option<String> {
        let has = |name: &Name, save: &Summary| {
            name.as_str() == snapshot || save.snapshots.iter().any(|name| name == snapshot)
        };
        let (name, summary) = self.recent(session, has).await?;
        let relation = if name.as_str() == snapshot { "the name" } else { "a snapshot" };
        Some(format!("'{snapshot}' is {relation} of {}", pointer(&name, &summary)))
    }

    /// Finds a handle that only a save knows. Where it does not bring that back by itself, `error`
    /// gains the call that does.
    pub(super) async fn find_saved(
        &self,
        handle: &str,
        mut error: Error,
        report: Report,
    ) -> Result<Session> {
        let (Some(archive), Error::UnknownSession { .. }) = (&self.owner.archive, &error) else {
            return Err(error);
        };
        let (root, number) = handle.split_once('.').unwrap_or((handle, ""));
        let is_known = self.session(root, report.clone()).is_ok();
        let mut saves = archive.list(&report).await.unwrap_or_default();
        saves.retain(|(name, save)| {
            let has_branch = save.branches.iter().any(|branch| branch.to_string() == number);
            let is_its = save.handle == root && (root == handle || has_branch);
            let is_ours = root != DEFAULT_SESSION || archive.is_from_here(save);
            (is_its && is_ours) || name.as_str() == handle
        });
        let is_own = |(name, save): &(Name, Summary)| name.is_automatic() && save.handle == root;
        if archive.handles != Handles::OneServer && !is_known && saves.iter().any(is_own) {
            self.slot_from(root, Origin::Handle);
        }
        if let Ok(session) = self.session(root, report.clone()) {
            if root == handle {
                return Ok(session);
            }
            // Its branches are known once it is back.
            if session.slot.is_resuming() {
                session.started().await?;
                return self.session(handle, report);
            }
            // Such a branch was closed here, and not left behind by another server.
            if session.slot.current().is_some_and(|sandbox| !sandbox.branches.is_empty())
                || root != DEFAULT_SESSION
            {
                return Err(error);
            }
            saves.retain(|(name, _)| Some(name) != own_name(&session).as_ref());
        }
        if let (Some((name, save)), Error::UnknownSession { hint, .. }) =
            (saves.first(), &mut error)
        {
            *hint = format!(" It belongs to {}", pointer(name, save));
        }
        Err(error)
    }

    /// The newest save from the same work that fits, other than the session's own.
    async fn recent(
        &self,
        session: &Session,
        fits: impl Fn(&Name, &Summary) -> bool,
    ) -> Option<(Name, Summary)> {
        let (archive, own) = (self.archive().ok()?, own_name(session));
        archive.list(&session.report).await.ok()?.into_iter().find(|(name, save)| {
            let is_recent = save.time().elapsed().unwrap_or_default() <= LIFETIME;
            is_recent
                && own.as_ref() != Some(name)
                && archive.is_from_here(save)
                && fits(name, save)
        })
    }
}

fn own_name(session: &Session) -> Option<Name> {
    Some(session.slot.current()?.saver.get()?.name.clone())
}

/// Whether an `import` statement in the code gives something this name.
fn imports(code: &str, name: &str) -> bool {
    let mut rest = code;
    while let Some((before, after)) = rest.split_once("import ") {
        let start = before.rsplit(['\n', ';', ':']).next().unwrap_or_default().trim();
        let names = match after.trim_start().strip_prefix('(') {
            Some(inner) => inner.split(')').next(),
            None => after.split(['\n', ';', '#']).next(),
        };
        let binds = |item: &str| {
            item.split_whitespace().last().and_then(|last| last.split('.').next()) == Some(name)
        };
        let is_statement = start.is_empty() || start.starts_with("from ");
        if is_statement && names.unwrap_or_default().split(',').any(binds) {
            return true;
        }
        rest = after;
    }
    false
}

#[cfg(test)]
mod tests {
    use super::imports;

    #[test]
    fn only_a_name_that_an_import_binds_counts() {
        let code = "x = 1; import os.path, numpy as np\nfrom a import (b,\n c as d)\n# import data";
        for name in ["os", "np", "b", "d"] {
            assert!(imports(code, name), "{name}");
        }
        for name in ["x", "path", "numpy", "a", "c", "data"] {
            assert!(!imports(code, name), "{name}");
        }
    }
}
