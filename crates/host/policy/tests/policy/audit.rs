use std::fs;

use serde_json::{Value, json};
use takeback_policy::Call;

use crate::Rig;

#[test]
fn each_call_gets_a_line_without_its_arguments() {
    let rig = Rig::tool("{}");
    rig.call("t", json!({"secret": 1}));
    rig.call("two\nlines", json!({}));
    let arguments = &Default::default();
    drop(rig.gate.admit(&Call { grant: "ada", ..Call::local("t", arguments) }, None));

    let line = |tool, decision, rule: Option<&str>, outcome| {
        json!({"version": 1, "time": "2024-10-04T00:00:00.000Z", "grant": "ada", "session": "default",
               "tool": tool, "decision": decision, "rule": rule, "duration_ms": null, "outcome": outcome})
    };
    let expected = [
        line("t", "allow", None, "ok"),
        line("two\nlines", "deny", Some("default"), "not_run"),
        line("t", "allow", None, "cancelled"),
    ];
    assert_eq!(lines(&rig), expected);
}

#[test]
fn a_rotated_log_is_started_afresh() {
    let rig = Rig::tool("{}");
    rig.call("t", json!({}));
    fs::rename(rig.path("audit"), rig.path("audit.1")).unwrap();
    rig.call("t", json!({}));
    assert_eq!(lines(&rig).len(), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn a_log_that_cannot_be_written_refuses_calls_and_uses_no_quota() {
    let rig = Rig::tool("{rate_limit: {max: 1, window: 60}}");
    fs::remove_file(rig.path("audit")).unwrap();
    std::os::unix::fs::symlink("/dev/full", rig.path("audit")).unwrap();
    assert!(rig.call("t", json!({})).starts_with("Policy denied: the audit log cannot be written"));
    fs::remove_file(rig.path("audit")).unwrap();
    assert_eq!(rig.call("t", json!({})), "allow");
}

fn lines(rig: &Rig) -> Vec<Value> {
    let parse = |line| {
        let mut entry: Value = serde_json::from_str(line).unwrap();
        assert!(entry["duration_ms"].take().is_number());
        entry
    };
    fs::read_to_string(rig.path("audit")).unwrap().lines().map(parse).collect()
}
