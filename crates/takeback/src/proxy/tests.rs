use clap::Parser;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::filter::{Filter, Route};
use crate::policy::PolicyOptions;

const POLICY: &str = "
version: 1
default: allow
hide: [secret]
tools:
  pay: {deny_if: [{conditions: [{path: args.amount, op: gt, value: 9}]}]}
  ship: {action: require_approval}
  once: {rate_limit: {max: 1, window: day}}";

#[test]
fn what_is_allowed_passes_byte_for_byte() {
    let (filter, _folder) = filter();
    for line in [
        r#"{"id":1, "method":"tools/call","params":{"name":"pay","arguments":{"amount":1.50}},"x":"\u00e9"}"#,
        r#"{"method":"notifications/cancelled","params":{"requestId":1}}"#,
        r#"{"id":"a","result":{"n":123456789012345678901234567890}}"#,
        r#"[{"id":2,"method":"ping"},{"method":"vendor/thing"}]"#,
    ] {
        assert_eq!(forwarded(&filter, line).as_deref(), Some(line));
        assert_eq!(filter.server_sent(line.as_bytes()), line.as_bytes());
    }
}

#[test]
fn no_other_form_of_a_call_reaches_the_server() {
    let (filter, _folder) = filter();
    for line in [
        r#"[{"id":1,"method":"tools/call","params":{"name":"secret"}}]"#,
        r#"[[{"id":1,"method":"tools/call","params":{"name":"secret"}}]]"#,
        r#"{"method":"tools/call","params":{"name":"secret"}}"#,
        r#"{"id":null,"method":"tools/call","params":{"name":"other"}}"#,
        r#"{"id":1,"method":"tools\/c\u0061ll","params":{"name":"secret"}}"#,
        r#"{"id":1,"method":"tools/call","method":"ping","params":{"name":"secret"}}"#,
        r#"{"id":1,"method":"ping","Method":"tools/call","params":{"name":"secret"}}"#,
        r#"{"id":1,"method":"Tools/Call ","params":{"name":"secret"}}"#,
        r#"{"id":1,"method":["tools/call"],"params":{"name":"secret"}}"#,
        r#"{"id":1,"method":"tools/call","params":["secret"]}"#,
        r#"{"id":1,"method":"tools/call","params":{"name":"secret\u0000"}}"#,
        r#"{"id":1,"method":"tools/call","params":{"name":"other","NAME":"secret"}}"#,
        r#"{"id":1,"method":"tools/call","params":{"name":"other"},"paramſ":{"name":"secret"}}"#,
        r#"{"id":1,"method":"tools/call","params":{"name":"pay","arguments":"{\"amount\":10}"}}"#,
        r#"{"id":1,"method":"tools/call","params":{"name":"pay","arguments":{"amount":10,"\u0061mount":1}}}"#,
        r#"{"id":1,"method":"tools/call","params":{"name":"pay","arguments":{"amount":NaN}}}"#,
        r#"{"id":1,"method":"ping"}{"id":2,"method":"tools/call","params":{"name":"secret"}}"#,
    ] {
        assert_eq!(forwarded(&filter, line), None, "{line}");
    }
    let hiding =
        "{\"a\":\r{\"id\":1,\"method\":\"tools/call\",\"params\":{\"name\":\"secret\"}}\r}";
    assert_eq!(forwarded(&filter, hiding), Some(hiding.replace('\r', " ")));
}

#[test]
fn a_malformed_request_is_answered_under_its_id() {
    let (filter, _folder) = filter();
    let deep = format!("{}{}", "[".repeat(500), "]".repeat(500));
    for params in [r#"{"a":1,"a":2}"#, r#""\udc80""#, &deep] {
        let reply =
            reply(&filter, format!(r#"{{"id":7,"method":"tools/call","params":{params}}}"#));
        assert!(reply["id"] == 7 && reply["error"]["message"].is_string(), "{reply}");
    }
}

#[test]
fn hidden_tools_leave_the_list_and_the_rest_keeps_its_text() {
    let (filter, _folder) = filter();
    let list = br#"{"id":1,"result":{"nextCursor":"c","tools":[{"name":"secret"},{"z":1.0, "name":"pay"}]}}"#;
    let shown = br#"{"id":1,"result":{"nextCursor":"c","tools":[{"z":1.0, "name":"pay"}]}}"#;
    assert_eq!(*filter.server_sent(list), *shown);
}

#[test]
fn a_call_cancelled_while_a_person_is_asked_never_runs() {
    let (filter, _folder) = filter();
    let hello =
        json!({"id": 0, "method": "initialize", "params": {"capabilities": {"elicitation": {}}}});
    forwarded(&filter, hello).unwrap();
    let question =
        reply(&filter, json!({"id": 1, "method": "tools/call", "params": {"name": "ship"}}));
    let cancel = json!({"method": "notifications/cancelled", "params": {"requestId": 1}});
    assert_eq!(reply(&filter, cancel)["params"]["requestId"], question["id"]);
    let late =
        json!({"id": question["id"], "result": {"action": "accept", "content": {"approve": true}}});
    assert_eq!(forwarded(&filter, late), None);
}

#[test]
fn a_call_repeated_for_the_servers_own_question_is_charged_once() {
    let (filter, _folder) = filter();
    let call = |id: u8, number: u8, state: &str| {
        let params = json!({"name": "once", "arguments": {"n": number}, "requestState": state});
        forwarded(&filter, json!({"id": id, "method": "tools/call", "params": params})).is_some()
    };
    assert!(call(1, 1, "made up"));
    filter.server_sent(br#"{"id":1,"result":{"resultType":"input_required","requestState":"s"}}"#);
    assert!(!call(2, 2, "s") && !call(3, 1, "made up"));
    assert!(call(4, 1, "s"));
    assert!(!call(5, 1, "s"));
}

/// Whatever is forwarded is one line of JSON, and no forbidden call to an ordinary parser.
#[test]
fn mangled_calls_never_get_a_forbidden_one_through() {
    let (filter, _folder) = filter();
    let pieces = [
        "\"",
        "\\",
        ",",
        "[",
        "]",
        "{",
        "}",
        " ",
        "\r",
        "\0",
        "0",
        "e",
        "-",
        "\"id\":2,",
        "\"name\":\"x\",",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut passed = 0;
    for round in 0..20_000 {
        let params = json!({"name": if round % 2 == 0 { "pay" } else { "secret" }, "arguments": {"amount": 10}});
        let mut line = json!({"id": round, "method": "tools/call", "params": params}).to_string();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..line.len());
            let end = line.len().min(start + random.usize(..2));
            line.replace_range(start..end, random.choice(pieces).unwrap());
        }
        filter.server_sent(line.as_bytes());
        let Some(line) = forwarded(&filter, line) else { continue };
        let seen: Value = serde_json::from_str(&line).unwrap();
        let (name, amount) = (&seen["params"]["name"], &seen["params"]["arguments"]["amount"]);
        let forbidden = name == "secret" || name == "pay" && amount.as_f64() > Some(9.0);
        assert!(!line.contains('\r') && (seen["method"] != "tools/call" || !forbidden), "{line}");
        passed += 1;
    }
    assert!(passed > 500, "only {passed} were forwarded");
}

fn filter() -> (Filter, TempDir) {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: PolicyOptions,
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    std::fs::write(format!("{path}/policy"), POLICY).unwrap();
    let flags = Flags::parse_from(["", "--policy", &format!("{path}/policy"), "--state-dir", path]);
    (Filter::new(flags.options.open(&[]).unwrap().unwrap()), folder)
}

fn forwarded(filter: &Filter, line: impl ToString) -> Option<String> {
    match filter.client_sent(line.to_string().into()) {
        Route::Server(line) => Some(String::from_utf8(line).unwrap()),
        _ => None,
    }
}

fn reply(filter: &Filter, line: impl ToString) -> Value {
    match filter.client_sent(line.to_string().into()) {
        Route::Client(reply) => reply,
        other => panic!("{other:?}"),
    }
}
