//! The gateway format: `require`, `deny_if`, `approve_if` and `limits`, with sliding windows.

use super::document::Node;
use super::reader::{Fields, Reader};
use crate::Policy;
use crate::condition::Condition;
use crate::policy::{Effect, Increment, Limit, MAX_COUNT, Rule, Scope, Section, Window};

pub(super) fn read(
    reader: &mut Reader,
    top: &Fields<'_>,
    tools: &[(String, &Node)],
    policy: &mut Policy,
) {
    for (tool, node) in tools {
        if tool.contains('*') {
            reader.complain(node, "a tool's name takes no wildcard here; use all_tools");
        }
        let section = section(reader, node, &format!("tools.{tool}"));
        policy.tools.insert(tool.clone(), section.unwrap_or_default());
    }
    let all_tools = top.get("all_tools").and_then(|node| section(reader, node, "all_tools"));
    policy.all_tools = all_tools.unwrap_or_default();
}

/// Ten years.
const MAX_WINDOW: i64 = 3_660 * 86_400;

fn section(reader: &mut Reader, node: &Node, place: &str) -> Option<Section> {
    let keys = ["action", "reason", "require", "deny_if", "approve_if", "limits", "rate_limit"];
    let fields = reader.fields(node, "a tool", &keys)?;
    let mut rules = Vec::from_iter(action(reader, &fields, place));
    for (key, effect) in
        [("require", Effect::Require), ("deny_if", Effect::Deny), ("approve_if", Effect::Approve)]
    {
        for (index, entry) in reader.list(&fields, key).iter().enumerate() {
            rules.extend(rule(reader, entry, effect, format!("{place}.{key}[{index}]")));
        }
    }
    let limits = reader.list(&fields, "limits").iter().filter_map(|node| limit(reader, node));
    let mut limits: Vec<_> = limits.collect();
    limits.extend(fields.get("rate_limit").and_then(|node| rate_limit(reader, node, place)));
    Some(Section { line: node.line, rules, limits })
}

fn action(reader: &mut Reader, fields: &Fields<'_>, place: &str) -> Option<Rule> {
    let message = reader.optional_text(fields, "reason");
    if let (Some(reason), None) = (fields.get("reason"), fields.get("action")) {
        reader.complain(reason, "reason needs an action beside it");
    }
    let actions = [
        ("allow", None),
        ("deny", Some(Effect::Deny)),
        ("require_approval", Some(Effect::Approve)),
    ];
    let effect = reader.choice(fields.get("action")?, "action", &actions)??;
    let name = format!("{place}.action");
    Some(Rule { name, effect, conditions: Vec::new(), readings: Vec::new(), message })
}

fn rule(reader: &mut Reader, node: &Node, effect: Effect, name: String) -> Option<Rule> {
    let fields = reader.fields(node, "a rule", &["conditions", "on_deny"])?;
    let nodes = reader.list(&fields, "conditions");
    if effect == Effect::Require && nodes.is_empty() {
        reader.complain(node, "a require rule needs at least one condition");
    }
    let conditions = nodes.iter().filter_map(|node| {
        let (path, test) = reader.condition(node);
        Some(Condition { path: reader.argument_path(path?, "path")?, test: test? })
    });
    let conditions = conditions.collect();
    let message = reader.optional_text(&fields, "on_deny");
    Some(Rule { name, effect, conditions, readings: Vec::new(), message })
}

fn limit(reader: &mut Reader, node: &Node) -> Option<Limit> {
    let keys = ["counter", "window", "max", "scope", "increment_from", "on_deny"];
    let fields = reader.fields(node, "a limit", &keys)?;
    let counter = reader.required_text(&fields, "counter");
    let scopes = [("grant", Scope::Grant), ("session", Scope::Session), ("global", Scope::Global)];
    let scope = fields.get("scope").and_then(|node| reader.choice(node, "scope", &scopes));
    let source = fields.get("increment_from");
    let source = source.and_then(|node| reader.argument_path(node, "increment_from"));
    let message = reader.optional_text(&fields, "on_deny");
    let (window, max) = window_and_max(reader, &fields)?;
    Some(Limit {
        name: counter.clone()?,
        counter: counter?,
        scope: scope.unwrap_or(Scope::Grant),
        window,
        max,
        increment: source.map_or(Increment::Fixed(1), Increment::From),
        message,
    })
}

fn rate_limit(reader: &mut Reader, node: &Node, place: &str) -> Option<Limit> {
    let fields = reader.fields(node, "rate_limit", &["max", "window"])?;
    let (window, max) = window_and_max(reader, &fields)?;
    let name = format!("{place}.rate_limit");
    let (scope, increment) = (Scope::Session, Increment::Fixed(1));
    Some(Limit { counter: name.clone(), name, scope, window, max, increment, message: None })
}

fn window_and_max(reader: &mut Reader, fields: &Fields<'_>) -> Option<(Window, i64)> {
    let max = reader.required(fields, "max");
    let max = max.and_then(|node| reader.whole_number(node, "max", 0..=MAX_COUNT));
    let window = reader.required(fields, "window")?;
    let seconds = if window.scalar_text().is_some_and(|text| text.parse::<f64>().is_ok()) {
        reader.whole_number(window, "a window in seconds", 1..=MAX_WINDOW)
    } else {
        reader.choice(window, "window", &Window::NAMES)
    };
    Some((Window { seconds: seconds?, fixed: false }, max?))
}
