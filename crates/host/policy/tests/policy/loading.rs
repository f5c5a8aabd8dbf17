use std::path::Path;

use serde_json::{Value, json};
use takeback_policy::{MAX_SIZE, Policy};

use crate::Rig;

#[test]
fn every_error_is_given_with_its_line() {
    let policy = "version: '2'
default: alow
tools:
  a:
    deny_iff: []
    require:
      - conditions:
          - {path: timeout, op: le, value: 1}
          - {path: args.a, op: lt, value: '1'}
          - {path: args.a, op: regex, value: '('}
    limits:
      - counter: c
        window: week
        scope: user
  a: {}
  '*': {}";
    assert_eq!(
        problems(policy),
        [
            r#"1: version must be "1", not "2""#,
            r#"2: unknown default "alow"; did you mean "allow"?"#,
            r#"5: unknown key "deny_iff" in a tool; did you mean "deny_if"?"#,
            r#"8: path must be like args.timeout or args.a.b, not "timeout""#,
            "8: unknown operator \"le\"; use eq, neq, in, not_in, lt, lte, gt, gte, regex, contains, exists",
            r#"9: this operator's value must be a number, not "1""#,
            "10: invalid regex: unclosed group",
            r#"12: a limit needs the key "max""#,
            r#"13: unknown window "week"; use second, minute, hour, day"#,
            r#"14: unknown scope "user"; use grant, session, global"#,
            r#"15: "a" is given twice in tools"#,
            "16: a tool's name takes no wildcard here; use all_tools",
        ]
    );
}

#[test]
fn mistakes_never_load() {
    let rule = |rule: &str| format!("version: 1\ntools:\n  t:\n    rules: [{{name: n, {rule}}}]");
    for (policy, expected) in [
        ("".into(), "1: the file is empty"),
        ("version:\u{a0}1\ndefault: deny".into(), "1: a no-break space"),
        ("[]".into(), "1: the policy must be a map, not a list"),
        (
            "{\"version\": \"1\",\n\"tools\": {\"t\": {}}}".into(),
            "1: the policy needs the key \"default\"",
        ),
        (
            "{\"version\": \"1\",\n\"default\": \"deny\",\n\"default\": \"allow\"}".into(),
            "3: \"default\" is given twice",
        ),
        ("{\"version\": \"1\",\n\"default\": \"deny\"\n\"tools\": {}}".into(), "3: invalid JSON"),
        ("version: 1\ndefault: allow\n---\nhide: [t]".into(), "3: a second YAML document"),
        ("version: 1\ndefault: allow\n\0hide: [t]".into(), "3: a NUL"),
        ("version: 1\ndefault: allow\nhide: t".into(), "3: hide must be a list"),
        (
            "version: 1\ntools: {a: {rules: []},\n  b: {limits: []}}".into(),
            "3: unknown key \"limits\"",
        ),
        (rule("rate_limit: 5/second"), "4: rate_limit must be like 10/minute"),
        (rule("on_deny: m"), "4: a rule needs conditions"),
        (rule("action: deny, rate_limit: 5/day"), "4: a deny rule takes no"),
        (rule("conditions: [{path: state.t.c, op: lt, value: 1}]"), "4: no rule's state declares"),
        (
            rule("conditions: [{path: args.c, op: contains, value: !pip install}]"),
            "4: a value that starts with !",
        ),
        (rule("rate_limit: 1/day}, {name: m, rate_limit: 2/day"), "4: two rules count in"),
    ] {
        let policy: String = policy;
        let problems = problems(&policy);
        assert!(problems.len() == 1 && problems[0].starts_with(expected), "{policy}\n{problems:?}");
    }
}

#[test]
fn size_and_nesting_are_limited() {
    let mut aliases = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
    for level in 1..20 {
        aliases += &format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(8));
    }
    for (policy, expected) in [
        (" ".repeat(MAX_SIZE + 1), "larger than the limit of 1048576 bytes"),
        ("[".repeat(100_000) + &"]".repeat(100_000), "deeper than the limit of 32"),
        ("- ".repeat(100_000), "deeper than the limit of 32"),
        (aliases, "aliases expand past the limit"),
    ] {
        assert!(problems(&policy)[0].contains(expected), "{expected}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let json = "{\n\t\"version\": \"1\",\n\t\"default\": \"deny\",\n\t\"tools\": {\"t\":\t{\"action\": \"deny\", \"reason\": \"\\ud83d\\uded1\"}}\n}\n";
    let yaml = "---\nVersion: 1\nDefault: DENY\ntools:\n  t:\n    Action: Deny\n    reason: 🛑\n";
    let rig = Rig::tool("{}");
    for text in [json, yaml] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.into(), windows.into_bytes(), utf16] {
            rig.edit("{version: 1, default: allow}");
            assert_eq!(rig.call("t", json!({})), "allow");
            std::fs::write::<_, Vec<u8>>(rig.path("policy"), bytes).unwrap();
            assert_eq!(rig.call("t", json!({})), "Policy denied: 🛑");
        }
    }
}

#[test]
fn the_schema_has_every_key_that_the_reader_takes() {
    let schema: Value = serde_json::from_str(takeback_policy::SCHEMA).unwrap();
    for (definition, tool) in [
        ("tool", "{zzz: 1}"),
        ("rule", "{deny_if: [{zzz: 1}]}"),
        ("condition", "{deny_if: [{conditions: [{zzz: 1}]}]}"),
        ("limit", "{limits: [{zzz: 1}]}"),
        ("interceptRule", "{rules: [{zzz: 1}]}"),
    ] {
        let problems = problems(&format!("{{version: 1, default: deny, tools: {{t: {tool}}}}}"));
        let properties = schema["definitions"][definition]["properties"].as_object().unwrap();
        let keys: Vec<_> = properties.keys().map(String::as_str).collect();
        assert!(
            problems.last().unwrap().ends_with(&format!("use {}", keys.join(", "))),
            "{problems:?}"
        );
    }
}

/// A mangled example either loads and decides calls, or is refused with lines that it has.
#[test]
fn mangled_examples_never_panic() {
    let pieces = [
        "{", "]", "\"", ": ", "\n", "- ", "&a ", "*a", "\\", "\\Q", "[[:", "é", "1e999", "-1",
        "? ", "<<: ",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let rig = Rig::tool("{}");
    let mut loaded = 0;
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../examples/policies");
    for name in ["intercept.yaml", "shared-server.yaml", "supervised.yaml", "ten-a-minute.json"] {
        let example = std::fs::read(examples.join(name)).unwrap();
        Policy::parse(&example).unwrap();
        for _ in 0..600 {
            let mut bytes = example.clone();
            for _ in 0..random.usize(1..4) {
                let start = random.usize(..bytes.len());
                let end = bytes.len().min(start + random.usize(..4));
                let piece = random.choice(pieces).unwrap().as_bytes();
                bytes.splice(
                    start..end,
                    if random.bool() { piece.to_vec() } else { vec![random.u8(..)] },
                );
            }
            let lines = 2 + bytes.iter().filter(|byte| b"\r\n".contains(byte)).count();
            if let Err(problems) = Policy::parse(&bytes) {
                assert!(!problems.is_empty());
                assert!(problems.iter().all(|problem| (1..=lines).contains(&problem.line)));
            } else {
                std::fs::write(rig.path("policy"), bytes).unwrap();
                rig.call("execute_ipython_cell", json!({"code": "1", "timeout": 1}));
                loaded += 1;
            }
        }
    }
    assert!(loaded > 100, "only {loaded} loaded");
}

fn problems(policy: &str) -> Vec<String> {
    let problems = Policy::parse(policy.as_bytes()).unwrap_err();
    problems.iter().map(|problem| format!("{}: {}", problem.line, problem.message)).collect()
}

#[test]
fn a_pattern_in_hide_is_an_error_since_it_would_hide_nothing() {
    let problems = problems("version: 1\nhide: ['*', '*_file']");
    assert_eq!(problems.len(), 1);
    assert!(problems[0].contains("no pattern"), "{problems:?}");
}
