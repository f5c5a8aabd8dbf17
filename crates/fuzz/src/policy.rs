//! Policy files in both formats. One that loads then decides a call of each tool that it names.

use serde_json::json;
use takeback_policy::{Call, Gate, Policy, Settings};

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let examples = [
        include_str!("../../../examples/policies/intercept.yaml"),
        include_str!("../../../examples/policies/shared-server.yaml"),
        include_str!("../../../examples/policies/supervised.yaml"),
        include_str!("../../../examples/policies/ten-a-minute.json"),
    ];
    examples.map(Vec::from).into()
}

pub(crate) fn read(bytes: &[u8]) -> bool {
    let policy = match Policy::parse(bytes) {
        Ok(policy) => policy,
        Err(problems) => {
            assert!(!problems.is_empty() && problems.iter().all(|problem| problem.line > 0));
            return false;
        }
    };
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, bytes).expect("room for it");
    let gate = Gate::open(Settings { policy: Some(file.path()), ..Settings::default() });
    let gate = gate.expect("what parses also loads");
    let arguments = json!({"code": "import os", "timeout": 1.5, "relpath": "a/b"});
    for mention in policy.mentions() {
        drop(gate.admit(&Call::local(mention.tool, arguments.as_object().unwrap()), None));
    }
    true
}
