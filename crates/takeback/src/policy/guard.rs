//! The gate, as a server uses it.

use std::path::Path;
use std::sync::{Arc, Mutex};

use takeback_policy::{Answer, Approval, Arguments, Call, Denial, Gate, Policy, Settings, Verdict};
use takeback_shared::lock;

use super::names::{Signatures, unknown_names};

pub(crate) struct Guard {
    pub gate: Arc<Gate>,
    /// What `takeback approvals` needs to find this gate's state.
    state_flag: String,
    /// Fair, so that calls leave the gate in the order in which they came.
    queue: tokio::sync::Mutex<()>,
    tools: Arc<Mutex<Option<Signatures>>>,
}

/// A [`Call`] that owns its parts, and has yet to be admitted.
pub(crate) struct PendingCall {
    pub grant: String,
    pub session: String,
    pub root_session: String,
    pub judged: Judged,
    pub fault: Option<String>,
}

/// The tool and arguments by which a call is judged, and further pairs whose rules it must pass.
pub(crate) struct Judged {
    pub call: (String, Arguments),
    pub also: Vec<(String, Arguments)>,
    pub is_follow_up: bool,
}

impl Judged {
    pub(crate) fn local_call(&self) -> Call<'_> {
        let (also, is_follow_up) = (&self.also, self.is_follow_up);
        Call { also, is_follow_up, ..Call::local(&self.call.0, &self.call.1) }
    }
}

impl Guard {
    pub(super) fn open(settings: Settings<'_>, named_state: Option<&Path>) -> anyhow::Result<Self> {
        let state_flag = named_state.map(|path| format!(" --state-dir {}", shell_word(path)));
        let tools = Arc::<Mutex<Option<Signatures>>>::default();
        let known = tools.clone();
        let on_load = Box::new(move |policy: &Policy| {
            lock(&known).iter().for_each(|tools| warn_of_unknown_names(policy, tools));
        });
        Ok(Self {
            gate: Arc::new(Gate::open(Settings { on_load, ..settings })?),
            state_flag: state_flag.unwrap_or_default(),
            queue: tokio::sync::Mutex::default(),
            tools,
        })
    }

    /// Warns of names in the policy that the server does not have, now and after each edit.
    pub(crate) fn set_tools(&self, tools: Signatures) {
        let Some(policy) = self.gate.policy() else { return };
        let mut known = lock(&self.tools);
        if known.as_ref() != Some(&tools) {
            warn_of_unknown_names(&policy, known.insert(tools));
        }
    }

    /// Decides on another thread, since the store may be held by another process.
    pub(crate) async fn admit(&self, call: Arc<PendingCall>, answer: Option<Answer>) -> Verdict {
        let gate = self.gate.clone();
        let decide = move || {
            let PendingCall { grant, session, root_session, judged, fault } = &*call;
            let fault = fault.as_deref();
            let call = Call { grant, session, root_session, fault, ..judged.local_call() };
            gate.admit(&call, answer.as_ref())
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

fn warn_of_unknown_names(policy: &Policy, tools: &Signatures) {
    unknown_names(policy, tools).iter().for_each(|warning| tracing::warn!("Policy {warning}"));
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter)) {
        return text.into_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
