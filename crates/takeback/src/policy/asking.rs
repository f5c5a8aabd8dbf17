//! Asking a person through the MCP client, as plain JSON so that the server and the proxy share it.
//!
//! Up to revision 2025-11-25 the server sends an elicitation while the call waits. From 2026-07-28
//! it answers `input_required`, and the client repeats the call with the person's answer.

use serde_json::{Value, json};
use takeback_policy::{Answer, Approval, Denial};

/// How a client can be asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Elicitation,
    InputRequired,
}

impl Channel {
    pub(crate) fn of(version: &str, capabilities: &Value) -> Option<Self> {
        let modes = capabilities["elicitation"].as_object()?;
        // A client that names no mode means forms.
        (modes.contains_key("form") || !modes.contains_key("url"))
            .then_some(if is_stateless(version) { Self::InputRequired } else { Self::Elicitation })
    }
}

/// Whether a revision has no handshake and no requests from the server.
pub(crate) fn is_stateless(version: &str) -> bool {
    version >= "2026-07-28"
}

/// The parameters of `elicitation/create`. The form has a field because some clients accept an
/// empty form without showing it.
pub(crate) fn question(approval: &Approval) -> Value {
    json!({
        "mode": "form",
        "message": format!("Allow this call?\n\n{}", approval.describe()),
        "requestedSchema": {
            "type": "object",
            "properties": {"approve": {"type": "boolean", "title": "Allow it, once"}},
            "required": ["approve"],
        },
    })
}

/// The result of a call that must be repeated with an answer.
pub(crate) fn input_required(approval: &Approval) -> Value {
    json!({
        "resultType": "input_required",
        "inputRequests": {KEY: {"method": "elicitation/create", "params": question(approval)}},
        "requestState": format!("{KEY}:{}", approval.id),
    })
}

/// What came back from asking.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Reply {
    #[default]
    NotAsked,
    /// The form was dismissed or left empty, or the client failed to show it.
    Unanswered,
    /// Some clients do this by themselves, as `codex exec` does, so it is no person's decision.
    Declined,
    Answered(Answer),
}

impl Reply {
    /// Reads the result of an elicitation.
    pub(crate) fn from_result(id: &str, result: &Value) -> Self {
        let approved = match result["action"].as_str() {
            Some("accept") => match result["content"]["approve"].as_bool() {
                Some(approved) => approved,
                // A client may accept a form that it never showed.
                None => return Self::Unanswered,
            },
            Some("decline") => return Self::Declined,
            _ => return Self::Unanswered,
        };
        Self::Answered(Answer { id: id.to_owned(), approved })
    }

    /// Reads a call's `requestState` and `inputResponses`. The state needs no seal: it is only an
    /// id, which counts for nothing unless the store has it for this very caller and call.
    pub(crate) fn from_retry(state: Option<&str>, responses: &Value) -> Self {
        match state.and_then(|state| state.split_once(':')) {
            Some((KEY, id)) => Self::from_result(id, &responses[KEY]),
            _ => Self::NotAsked,
        }
    }

    /// Whether the client was asked, and no person's decision came of it.
    pub(crate) fn is_fruitless(&self) -> bool {
        matches!(self, Self::Unanswered | Self::Declined)
    }

    /// Completes the refusal of a call that still waits for its approval.
    pub(crate) fn explain(&self, mut denial: Denial) -> Denial {
        if *self == Self::Declined {
            denial.message.insert_str(0, "the client declined, perhaps without asking. To run, ");
        }
        denial
    }

    pub(crate) fn answer(&self) -> Option<&Answer> {
        if let Self::Answered(answer) = self { Some(answer) } else { None }
    }
}

const KEY: &str = "takeback_approval";
