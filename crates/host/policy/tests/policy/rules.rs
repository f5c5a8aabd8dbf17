use serde_json::{Value, json};

use crate::Rig;

#[test]
fn operators_match_as_documented() {
    for (condition, matching, others) in [
        ("op: eq, value: 5", json!([5, 5.0, "5"]), json!([6, "5.0", null, [5]])),
        ("op: eq, value: 'true'", json!([true, "true"]), json!([1, "True"])),
        ("op: eq, value: 9007199254740993", json!([9007199254740993_u64]), json!([1_u64 << 53])),
        ("op: eq, value: {b: 1, c: 2}", json!([{"c": 2, "b": 1}]), json!([{"b": 1}])),
        ("op: neq, value: main", json!(["dev", 1, null]), json!(["main"])),
        ("op: in, value: [usd, 007]", json!(["usd", "007"]), json!(["USD", 7])),
        ("op: not_in, value: [1, 2]", json!([3]), json!([1, "2", 2.0])),
        ("op: lt, value: 1_000", json!([999.5, -1]), json!([1000])),
        ("op: lte, value: 2.5", json!([2.5]), json!([3])),
        ("op: gt, value: -1", json!([0]), json!([-1])),
        ("op: gte, value: 1e3", json!([1000]), json!([999])),
        (r"op: regex, value: '\d'", json!(["a\n1"]), json!(["a", 1, ["1"]])),
        ("op: contains, value: rm", json!(["form", ["rm"]]), json!([["form"], {"rm": 1}])),
        ("op: exists, value: true", json!([0, "", false]), json!([null])),
    ] {
        let rule = format!("[{{conditions: [{{path: args.a.b, {condition}}}], on_deny: Nope}}]");
        let require = Rig::tool(&format!("{{require: {rule}}}"));
        let deny_if = Rig::tool(&format!("{{deny_if: {rule}}}"));
        let check = |arguments: Value, matches| {
            let replies =
                [require.call("t", arguments.clone()), deny_if.call("t", arguments.clone())];
            let (allowed, denied) = ("allow", "Policy denied: Nope");
            let expected = if matches { [allowed, denied] } else { [denied, allowed] };
            assert_eq!(replies, expected, "{condition} on {arguments}");
        };
        for (values, matches) in [(matching, true), (others, false)] {
            for value in values.as_array().unwrap() {
                check(json!({"a": {"b": value}}), matches);
            }
        }
        check(json!({"a": 1}), false);
    }
}

#[test]
fn exists_false_matches_what_is_missing_or_null() {
    let rig = Rig::tool("{require: [{conditions: [{path: args.a, op: exists, value: false}]}]}");
    assert_eq!(rig.call("t", json!({})), "allow");
    assert_eq!(rig.call("t", json!({"a": null})), "allow");
    assert_eq!(
        rig.call("t", json!({"a": 0})),
        "Policy denied: args.a is refused by the rule \"tools.t.require[0]\"."
    );
}

#[test]
fn an_argument_that_cannot_be_judged_refuses_even_in_deny_if() {
    let rig = Rig::tool(
        "{deny_if: [{conditions: [{path: args.x, op: eq, value: 1}, {path: args.a.size, op: gt, value: 9}]}]}",
    );
    assert_eq!(rig.call("t", json!({"a": {"size": 10}})), "allow");
    for (arguments, cause) in [
        (json!({"a": {"size": "10"}}), "must be a number"),
        (json!({"a": {"size": null}}), "must be a number"),
        (json!({"a": {"size": 1, "Size": 10}}), "another letter case"),
        (json!({"a": {"ſize": 10}}), "another letter case"),
        (json!({"a": "{\"size\": 10}"}), "inside a string"),
    ] {
        assert!(rig.call("t", arguments).contains(cause), "{cause}");
    }
}

#[test]
fn hiding_comes_first_then_the_default_then_rules() {
    let rig = Rig::new(
        "version: '1'
default: deny
hide: [hidden]
all_tools: {deny_if: [{conditions: [{path: args.a, op: exists, value: true}], on_deny: For all}]}
tools:
  hidden: {}
  open:
  shut: {action: deny, reason: Its own}
  blocked: {deny_if: [{conditions: []}]}",
    );
    let call = |tool| rig.call(tool, json!({"a": 1}));
    assert_eq!(call("hidden"), "Policy denied: the tool hidden is hidden.");
    assert!(call("other").ends_with("is not listed, and the default is deny."));
    assert_eq!(call("shut"), "Policy denied: Its own");
    assert!(call("blocked").contains("tools.blocked.deny_if[0]"));
    assert_eq!(call("open"), "Policy denied: For all");
    assert_eq!(rig.call("open", json!({})), "allow");
}

#[test]
fn intercept_allows_by_default_and_its_wildcard_admits_nothing() {
    let tools = "tools: {'*': {rules: [{name: overall, rate_limit: 1/day}]}}";
    let rig = Rig::new(&format!("version: '1'\ndefault: deny\n{tools}"));
    assert!(rig.call("t", json!({})).contains("not listed"));
    assert!(rig.call("*", json!({})).contains("not listed"));
    rig.edit(&format!("version: '1'\n{tools}"));
    assert_eq!(rig.call("t", json!({})), "allow");
    assert!(rig.call("u", json!({})).contains("\"overall\" of 1 per day"));
    rig.edit("version: '1'\nhide: ['*']");
    assert!(rig.call("t", json!({})).contains("hidden"));
}

#[test]
fn an_edit_applies_at_once_and_a_bad_one_changes_nothing() {
    let rig = Rig::new("{version: 1, default: deny, tools: {a: {}}}");
    assert_eq!(rig.call("a", json!({})), "allow");
    rig.edit("{version: 1, default: deny, tools: {b: {}}}");
    let only_b = || rig.call("a", json!({})) != "allow" && rig.call("b", json!({})) == "allow";
    assert!(only_b());
    for bad in ["{version: 1, default: allow, tool: {}}", ""] {
        rig.edit(bad);
        assert!(only_b());
    }
    std::fs::remove_file(rig.path("policy")).unwrap();
    assert!(only_b());
    rig.edit("{version: 1, default: allow}");
    assert_eq!(rig.call("a", json!({})), "allow");
}
