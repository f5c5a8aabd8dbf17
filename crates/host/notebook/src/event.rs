use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// What a running cell tells a front end: Jupyter's `iopub` messages, under their own names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "msg_type", content = "content", rename_all = "snake_case")]
pub enum Event {
    ExecuteInput {
        code: String,
        execution_count: Option<u64>,
    },
    Stream {
        name: String,
        text: String,
    },
    DisplayData(Bundle),
    UpdateDisplayData(Bundle),
    ExecuteResult {
        execution_count: Option<u64>,
        #[serde(flatten)]
        bundle: Bundle,
    },
    ClearOutput {
        #[serde(default)]
        wait: bool,
    },
    Error {
        ename: String,
        evalue: String,
        traceback: Vec<String>,
    },
}

/// One value in several formats, by MIME type.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Bundle {
    pub data: Map<String, Value>,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub metadata: Map<String, Value>,
    #[serde(default, deserialize_with = "null_as_empty")]
    pub transient: Map<String, Value>,
}

impl Event {
    /// The event in a message, unless it is of another kind.
    pub fn from_message(message_type: &str, content: Value) -> Option<Self> {
        let mut message = json!({"msg_type": message_type});
        message["content"] = content;
        serde_json::from_value(message).ok()
    }

    /// An error that did not come from the code's own language, such as a crash.
    pub fn failure(name: &str, message: &str) -> Self {
        Self::Error {
            ename: name.into(),
            evalue: message.into(),
            traceback: vec![format!("{name}: {message}")],
        }
    }
}

impl Bundle {
    pub fn display_id(&self) -> Option<&str> {
        self.transient.get("display_id")?.as_str()
    }
}

fn null_as_empty<'de, D: serde::Deserializer<'de>>(
    from: D,
) -> Result<Map<String, Value>, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}
