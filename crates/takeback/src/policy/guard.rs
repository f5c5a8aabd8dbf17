//! The gate, as a server uses it.

use std::path::Path;
use std::sync::{Arc, PoisonError, Weak};

use takeback_policy::{Answer, Approval, Arguments, Call, Denial, Gate, Policy, Verdict};
use tokio::sync::Mutex;

use crate::tools::Toolbox;

pub(crate) struct Guard {
    pub gate: Arc<Gate>,
    /// What `takeback approvals` needs to find this gate's state.
    state_flag: String,
    /// Fair, so that calls leave the gate in the order in which they came.
    queue: Mutex<()>,
    /// The policy whose names were last compared with the tools.
    checked: std::sync::Mutex<Weak<Policy>>,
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
            checked: std::sync::Mutex::default(),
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

    /// Once for each version of the policy. Only a warning, as one file may serve several toolsets.
    pub(crate) fn warn_of_unknown_names(&self, toolbox: &Toolbox) {
        let Some(policy) = self.gate.policy() else { return };
        let mut checked = self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        if !std::mem::replace(&mut *checked, Arc::downgrade(&policy)).ptr_eq(&checked) {
            unknown_names(&policy, toolbox).for_each(|each| tracing::warn!("Policy {each}"));
        }
    }
}

pub(super) fn unknown_names(policy: &Policy, toolbox: &Toolbox) -> impl Iterator<Item = String> {
    policy.mentions().into_iter().filter_map(|mention| {
        let (line, name) = (mention.line, mention.tool);
        match (toolbox.find(name), mention.argument) {
            (Err(_), None) if name != crate::serve::DELETE_FILE => {
                Some(format!("line {line}: this server has no tool {name}."))
            }
            (Ok(tool), Some(argument)) if tool.arguments().all(|(known, _)| known != argument) => {
                Some(format!("line {line}: {name} has no argument {argument}."))
            }
            _ => None,
        }
    })
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter)) {
        return text.into_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
