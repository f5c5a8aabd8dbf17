//! A session in Jupyter's terms, for `takeback kernel` and the notebook toolset.

pub(crate) mod cells;
pub(crate) mod checkpoints;
pub(crate) mod engine;
mod history;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
pub(crate) use takeback_notebook::kernel::IMPLEMENTATION;

/// Our one addition to the protocol. It takes `keys`, and its reply is a [`checkpoints::Rewound`].
pub(crate) const REWIND_REQUEST: &str = "takeback_rewind_request";

/// What the notebook toolset adds to an `execute_request` for our own kernel.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Extras {
    pub rollback: bool,
    pub step: Option<checkpoints::CellKeys>,
}

/// The same as ipykernel's, so that a notebook does not change when it moves between the two.
pub(crate) fn language_info(python_version: &str) -> Value {
    json!({
        "name": "python",
        "version": python_version,
        "mimetype": "text/x-python",
        "file_extension": ".py",
        "codemirror_mode": {"name": "ipython", "version": 3},
        "pygments_lexer": "ipython3",
        "nbconvert_exporter": "python",
    })
}
