//! `%undo`, `%snapshot` and `%restore`. Each stands for a tool, and is read here on the host so
//! that the policy sees it. One that reaches Python is only a usage error.

use serde_json::{Value, json};
use takeback_session::{Refusal, Result, Session, wording};
use takeback_wire::{Point, list};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Magic {
    /// `steps` is `None` if what was given is no number.
    Undo {
        steps: Option<usize>,
        files: bool,
    },
    Save {
        name: String,
    },
    Restore {
        name: String,
        files: bool,
    },
    List,
}

impl Magic {
    /// `None` unless the cell holds one of these magics, and nothing else but comments.
    pub(crate) fn parse(code: &str) -> Option<Self> {
        let is_code = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let mut lines = code.lines().map(str::trim).filter(is_code);
        let line = lines.next()?.strip_prefix('%').filter(|_| lines.next().is_none())?;
        let line = line.split_once(" # ").map_or(line, |(line, _comment)| line);
        let (magic, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let files = argument.split_whitespace().any(|word| word == "--files");
        let argument = argument.replacen("--files", "", usize::from(files));
        Some(match (magic, argument.trim().trim_matches(['"', '\''])) {
            ("undo", "") => Self::Undo { steps: Some(1), files },
            ("undo", steps) => Self::Undo { steps: steps.parse().ok(), files },
            ("snapshot", "") => Self::List,
            ("snapshot", name) => Self::Save { name: name.to_owned() },
            ("restore", name) => Self::Restore { name: name.to_owned(), files },
            _ => return None,
        })
    }

    /// The tool that it stands for, and that tool's arguments.
    pub(crate) fn as_tool(&self) -> (&'static str, Value) {
        match self {
            Self::Undo { steps, files } => ("undo", json!({"steps": steps, "files": files})),
            Self::Save { name } => ("save_snapshot", json!({"name": name})),
            Self::Restore { name, files } => {
                ("restore_snapshot", json!({"name": name, "files": files}))
            }
            Self::List => ("session_state", json!({})),
        }
    }

    /// Returns what the cell prints. The caller has had it admitted, if there is a policy.
    pub(crate) async fn run(&self, session: &Session) -> Result<String> {
        Ok(match self {
            Self::Undo { steps: None, .. } => {
                Err(Refusal::other("%undo takes a number of steps, as in `%undo 2`."))?
            }
            Self::Undo { steps: Some(steps), files } => {
                session.undo(*steps, *files).await?.to_string()
            }
            Self::Save { name } => wording::saved(name, &session.save(name).await?),
            Self::Restore { name, files } => {
                let restored = session.restore_with(Point::Named(name.clone()), *files).await?;
                format!("Snapshot '{name}' restored. {restored}")
            }
            Self::List => {
                format!("Snapshots: {}.", list(&session.history(false).await?.snapshots, ", "))
            }
        })
    }
}
