//! The gate, as a server uses it.

use std::path::Path;
use std::sync::Arc;

use takeback_policy::{Answer, Approval, Arguments, Call, Denial, Gate, Verdict};
use tokio::sync::Mutex;

pub(crate) struct Guard {
    pub gate: Arc<Gate>,
    /// What `takeback approvals` needs to find this gate's state.
    state_flag: String,
    /// Fair, so that calls leave the gate in the order in which they came.
    queue: Mutex<()>,
}

/// A call that has yet to be admitted.
#[derive(Clone)]
pub(crate) struct Attempt {
    pub grant: String,
    pub session: String,
    pub root_session: String,
    pub tool: String,
    pub arguments: Arguments,
}

impl Guard {
    pub(super) fn new(gate: Gate, state_dir: Option<&Path>) -> Self {
        let state_flag = state_dir.map(|path| format!(" --state-dir {}", shell_word(path)));
        Self {
            gate: Arc::new(gate),
            state_flag: state_flag.unwrap_or_default(),
            queue: Mutex::default(),
        }
    }

    /// Decides on another thread, since the store may be held by another process.
    pub(crate) async fn admit(&self, attempt: &Attempt, answer: Option<&Answer>) -> Verdict {
        let (gate, attempt, answer) = (self.gate.clone(), attempt.clone(), answer.cloned());
        let decide = move || {
            let Attempt { grant, session, root_session, tool, arguments } = &attempt;
            gate.admit(&Call { grant, session, root_session, tool, arguments }, answer.as_ref())
        };
        let _turn = self.queue.lock().await;
        let verdict = tokio::task::spawn_blocking(decide).await;
        verdict.unwrap_or_else(|error| Verdict::Deny(Denial::new("gate", error.to_string())))
    }

    /// The refusal for a caller that cannot ask a person.
    pub(crate) fn needs_approval(&self, approval: &Approval) -> Denial {
        let Approval { id, rule, reason, .. } = approval;
        let message = format!(
            "this call needs a person's approval ({}). Ask them to run \
             `takeback approvals approve {id}{}`, then repeat the call with the same arguments.",
            reason.as_ref().unwrap_or(rule).trim_end_matches('.'),
            self.state_flag,
        );
        Denial::new(rule, message)
    }
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter)) {
        return text.into_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
