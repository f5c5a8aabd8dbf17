//! A live notebook's cells run on its own kernel, which the other toolsets cannot reach.

use std::sync::Mutex;

use futures::FutureExt;
use takeback_session::{DEFAULT_SESSION, Session};
use takeback_shared::lock;

use crate::tools::{Reply, Tool};

const NOTE: &str = "This tool uses takeback's own sandbox. It cannot reach the live notebook's kernel, \
                    which has other variables and files.";

/// Has a tool say that it acts on the sandbox. One that changes a state or moves a file is refused
/// while the agent works in the notebook, since it would succeed on the wrong Python.
pub(crate) fn beside_live_notebook(tool: Tool) -> Tool {
    let role = match tool.name() {
        "execute_ipython_cell" | "execute" | "execute_file" | "load_part" | "import_cad_file" => {
            Role::MakesStep
        }
        "undo" => Role::SandboxOnly("On a takeback kernel, run `%undo` in a notebook cell."),
        "save_snapshot" => {
            Role::SandboxOnly("On a takeback kernel, run `%snapshot NAME` in a notebook cell.")
        }
        "restore_snapshot" => {
            Role::SandboxOnly("On a takeback kernel, run `%restore NAME` in a notebook cell.")
        }
        "reset" => Role::SandboxOnly("run_all_cells starts the notebook afresh."),
        "fork_session" => Role::SandboxOnly("A live kernel cannot be branched."),
        "upload_file" | "download_file" => Role::SandboxOnly(
            "Its files are in the notebook's folder, in JupyterLab's file browser.",
        ),
        "read_file" | "session_state" | "last_error" | "diff_snapshot" | "delete_snapshot" => {
            Role::Other
        }
        _ => return tool,
    };
    let name = tool.name().to_owned();
    tool.wrap(move |call, work| {
        let name = name.clone();
        let wrapped = async move {
            match role {
                Role::MakesStep => note_cell(&call.session, Python::Sandbox),
                Role::SandboxOnly(remedy) if last_used(&call.session) == Python::Notebook => {
                    anyhow::bail!(
                        "{name} cannot reach the live notebook's kernel, so nothing was done. {remedy} \
                         For a sandbox apart from the notebook, use new_session."
                    )
                }
                _ => {}
            }
            let reply = work.await.unwrap_or_else(|error| Reply::error(format!("{error:#}")));
            Ok(reply.with_notes(&[NOTE.to_owned()]))
        };
        wrapped.boxed()
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Python {
    Sandbox,
    Notebook,
}

pub(super) fn note_cell(session: &Session, python: Python) {
    *lock(&session.attachment::<Mutex<Option<Python>>>()) = Some(python);
}

#[derive(Clone, Copy)]
enum Role {
    MakesStep,
    /// It makes sense only if the last cell ran in the sandbox. This is what to do otherwise.
    SandboxOnly(&'static str),
    Other,
}

fn last_used(session: &Session) -> Python {
    let last = *lock(&session.attachment::<Mutex<Option<Python>>>());
    let is_default = session.handle() == DEFAULT_SESSION;
    last.unwrap_or(if is_default { Python::Notebook } else { Python::Sandbox })
}
