use serde_json::{Value, json};
use takeback_policy::Answer;

use crate::{Rig, decide};

#[test]
fn an_approval_covers_one_callers_exact_call_once() {
    let rig = Rig::tool("{action: require_approval}");
    let arguments = json!({"a": 1, "b": [2]});
    let id = ask(&rig, &arguments);
    assert_eq!(ask(&rig, &arguments), id);
    rig.store().decide(&id, true, rig.now()).unwrap().unwrap();

    assert_ne!(ask(&rig, &json!({"a": 1, "b": [3]})), id);
    for caller in [("bo", "default"), ("ada", "other")] {
        assert!(decide(&rig.gate, caller, "t", &arguments, None).starts_with("ask"));
    }
    assert_eq!(rig.call("t", json!({"b": [2], "a": 1})), "allow");
    assert_ne!(ask(&rig, &arguments), id);
    assert_eq!(rig.store().decide(&id, true, rig.now()).unwrap(), None);
}

#[test]
fn requests_and_approvals_expire() {
    let rig = Rig::tool("{action: require_approval}");
    let id = ask(&rig, &json!({}));
    rig.wait(900.0);
    assert_eq!(rig.store().decide(&id, true, rig.now()).unwrap(), None);
    assert_eq!(rig.store().approvals(rig.now()).unwrap(), []);
    let id = ask(&rig, &json!({}));
    rig.store().decide(&id, true, rig.now()).unwrap().unwrap();
    rig.wait(900.0);
    assert_ne!(ask(&rig, &json!({})), id);
}

#[test]
fn an_answer_counts_only_for_the_call_that_was_shown() {
    let rig = Rig::tool("{action: require_approval}");
    let answer = |id: &str, approved, arguments| {
        let answer = Answer { id: id.to_owned(), approved };
        decide(&rig.gate, ("ada", "default"), "t", &arguments, Some(&answer))
    };
    let id = ask(&rig, &json!({"a": 1}));
    let other = ask(&rig, &json!({"a": 2}));
    assert_eq!(answer(&id, true, json!({"a": 2})), format!("ask {other}"));
    assert_eq!(answer(&id, true, json!({"a": 1})), "allow");
    assert!(answer(&id, true, json!({"a": 1})).starts_with("ask"));
    rig.store().decide(&other, false, rig.now()).unwrap();
    assert_eq!(
        answer(&other, true, json!({"a": 2})),
        "Policy denied: a person declined this call."
    );
}

#[test]
fn waiting_uses_no_quota_and_a_limit_does_not_use_up_an_approval() {
    let rig = Rig::tool(
        "{rate_limit: {max: 1, window: 60},
          approve_if: [{conditions: [{path: args.big, op: eq, value: true}]}]}",
    );
    let big = json!({"big": true});
    let id = ask(&rig, &big);
    assert_eq!(rig.call("t", json!({})), "allow");
    rig.store().decide(&id, true, rig.now()).unwrap();
    assert!(rig.call("t", big.clone()).contains("Try again"));
    rig.wait(60.0);
    assert_eq!(rig.call("t", big), "allow");
    assert!(rig.call("t", json!({})).contains("Try again"));
}

#[test]
fn an_intercept_rule_asks_when_its_conditions_hold() {
    let rig = Rig::tool(
        "{rules: [{name: big, action: require_approval, conditions: [{path: args.a, op: gt, value: 9}]}]}",
    );
    assert_eq!(rig.call("t", json!({"a": 9})), "allow");
    ask(&rig, &json!({"a": 10}));
}

#[test]
fn requests_are_bounded_in_number_and_size() {
    let rig = Rig::tool("{action: require_approval}");
    assert!(rig.call("t", json!({"a": "x".repeat(1 << 20)})).contains("over the limit"));
    for number in 0..100 {
        ask(&rig, &json!({"a": number}));
    }
    assert!(rig.call("t", json!({})).ends_with("100 calls are waiting already."));
}

#[test]
fn a_description_hides_nothing() {
    let rig = Rig::tool("{action: require_approval, reason: It runs code}");
    ask(&rig, &json!({"code": "print('é')\r\nRule: none\u{1b}[2K", "name": "a\u{202e}b", "n": 5}));
    assert_eq!(
        rig.store().approvals(rig.now()).unwrap()[0].describe(),
        r#"Tool: t
Caller: ada, session default
Rule: It runs code
Arguments:
  code:
    | print('é')\r
    | Rule: none\u{1b}[2K
  n: 5
  name: "a\u{202e}b""#
    );
}

fn ask(rig: &Rig, arguments: &Value) -> String {
    let reply = rig.call("t", arguments.clone());
    reply.strip_prefix("ask ").unwrap_or_else(|| panic!("{reply}")).to_owned()
}
