//! Intercept's format: named `rules`, with global counters in windows fixed to the UTC clock.

use std::collections::HashMap;

use super::document::Node;
use super::reader::{Fields, Reader};
use crate::Policy;
use crate::condition::{Comparison, Condition, Test};
use crate::policy::{Effect, Increment, Limit, MAX_COUNT, Reading, Rule, Scope, Section, Window};

pub(super) fn read(
    reader: &mut Reader,
    top: &Fields<'_>,
    tools: &[(String, &Node)],
    policy: &mut Policy,
) {
    if let Some(node) = top.get("all_tools") {
        reader.complain(node, "a file with rules is in Intercept's format; use the tool \"*\"");
    }
    // A condition may read a counter that a later rule declares, so counters come first.
    let drafts: Vec<_> = tools.iter().map(|(tool, node)| drafts(reader, tool, node)).collect();
    let mut windows = HashMap::new();
    for draft in drafts.iter().flatten() {
        if let Some(limit) = &draft.limit
            && windows.insert(limit.counter.clone(), limit.window).is_some()
        {
            reader.complain(draft.fields.node, format!("two rules count in {}", limit.counter));
        }
    }
    for ((tool, node), drafts) in tools.iter().zip(drafts) {
        let mut section = Section { line: node.line, ..Section::default() };
        for draft in drafts {
            complete(reader, draft, &windows, &mut section);
        }
        match tool.as_str() {
            "*" => policy.all_tools = section,
            _ if tool.contains('*') => reader.complain(node, "the only wildcard is \"*\" alone"),
            _ => drop(policy.tools.insert(tool.clone(), section)),
        }
    }
}

/// A rule but for its conditions.
struct Draft<'a> {
    fields: Fields<'a>,
    rule: Rule,
    limit: Option<Limit>,
}

const WINDOWS: &[(&str, i64)] = Window::NAMES.split_at(1).1;

fn drafts<'a>(reader: &mut Reader, tool: &str, node: &'a Node) -> Vec<Draft<'a>> {
    let what = "a tool of a file in Intercept's format";
    let Some(fields) = reader.fields(node, what, &["rules"]) else { return Vec::new() };
    let prefix = format!("state.{}.", if tool == "*" { "_global" } else { tool });
    reader.list(&fields, "rules").iter().filter_map(|node| draft(reader, node, &prefix)).collect()
}

fn draft<'a>(reader: &mut Reader, node: &'a Node, prefix: &str) -> Option<Draft<'a>> {
    let keys = ["name", "action", "conditions", "on_deny", "rate_limit", "state"];
    let fields = reader.fields(node, "a rule", &keys)?;
    let actions = [
        ("evaluate", Effect::Require),
        ("deny", Effect::Deny),
        ("require_approval", Effect::Approve),
    ];
    let action = fields.get("action").map(|node| reader.choice(node, "action", &actions));
    let effect = action.unwrap_or(Some(Effect::Require));
    let has_conditions = !reader.list(&fields, "conditions").is_empty();
    let (rate, state) = (fields.get("rate_limit"), fields.get("state"));
    match effect {
        Some(Effect::Deny) if has_conditions || rate.or(state).is_some() => {
            reader.complain(node, "a deny rule takes no conditions, rate_limit or state");
        }
        _ if rate.is_some() && (has_conditions || state.is_some()) => {
            reader.complain(node, "rate_limit takes no conditions or state; make two rules");
        }
        Some(Effect::Require) if rate.is_none() && !has_conditions => {
            reader.complain(node, "a rule needs conditions, a rate_limit or an action");
        }
        _ => {}
    }

    let name = reader.required_text(&fields, "name").unwrap_or_default();
    let message = reader.optional_text(&fields, "on_deny");
    let counting = match (rate, state) {
        (Some(rate), _) => rate_limit(reader, rate),
        (None, Some(state)) => state_block(reader, state),
        (None, None) => None,
    };
    let limit = counting.map(|Counting { counter, seconds, max, increment }| Limit {
        name: name.clone(),
        counter: format!("{prefix}{counter}"),
        scope: Scope::Global,
        window: Window { seconds, fixed: true },
        max,
        increment,
        message: message.clone(),
    });
    let effect = effect.unwrap_or(Effect::Deny);
    let rule = Rule { name, effect, conditions: Vec::new(), readings: Vec::new(), message };
    Some(Draft { fields, rule, limit })
}

struct Counting {
    counter: String,
    seconds: i64,
    max: i64,
    increment: Increment,
}

fn rate_limit(reader: &mut Reader, node: &Node) -> Option<Counting> {
    let counting = node.scalar_text().and_then(|text| {
        let (max, window) = text.split_once('/')?;
        let max = max.trim().parse().ok().filter(|max| (1..=MAX_COUNT).contains(max))?;
        let (window, seconds) =
            *WINDOWS.iter().find(|(name, _)| name.eq_ignore_ascii_case(window.trim()))?;
        let counter = format!("_rate_{window}");
        Some(Counting { counter, seconds, max, increment: Increment::Fixed(1) })
    });
    reader.expect(counting, node, "rate_limit", "like 10/minute, 10/hour or 10/day")
}

fn state_block(reader: &mut Reader, node: &Node) -> Option<Counting> {
    let keys = ["counter", "window", "increment", "increment_from"];
    let fields = reader.fields(node, "state", &keys)?;
    let counter = reader.required_text(&fields, "counter");
    let window = reader.required(&fields, "window");
    let seconds = window.and_then(|node| reader.choice(node, "window", WINDOWS));
    let fixed = fields.get("increment");
    let fixed = fixed.and_then(|node| reader.whole_number(node, "increment", 0..=MAX_COUNT));
    let source = fields.get("increment_from");
    let source = source.and_then(|node| reader.argument_path(node, "increment_from"));
    // Intercept reads an increment of 0 as 1.
    let increment = source.map_or(Increment::Fixed(fixed.unwrap_or(1).max(1)), Increment::From);
    // With a bad window the counter is still declared, or each use of it would be a second error.
    Some(Counting { counter: counter?, seconds: seconds.unwrap_or(1), max: MAX_COUNT, increment })
}

fn complete(
    reader: &mut Reader,
    Draft { fields, mut rule, mut limit }: Draft<'_>,
    windows: &HashMap<String, Window>,
    section: &mut Section,
) {
    for node in reader.list(&fields, "conditions") {
        let (Some(path), test) = reader.condition(node) else { continue };
        let Some(counter) = path.scalar_text().filter(|text| text.starts_with("state.")) else {
            let condition = reader.argument_path(path, "path").zip(test);
            rule.conditions.extend(condition.map(|(path, test)| Condition { path, test }));
            continue;
        };
        let Some(&window) = windows.get(&counter) else {
            reader.complain(path, format!("no rule's state declares the counter {path}"));
            continue;
        };
        let Some(test) = test else { continue };
        let own = limit.as_mut().filter(|limit| limit.counter == counter);
        match (own, ceiling(&test)) {
            (Some(limit), Some(max)) if rule.effect == Effect::Require => {
                limit.max = limit.max.min(max);
            }
            _ => rule.readings.push(Reading { counter, window, test }),
        }
    }
    section.rules.push(rule);
    section.limits.extend(limit);
}

/// An upper bound on a rule's own counter holds for the value after the call is added.
fn ceiling(test: &Test) -> Option<i64> {
    match test {
        Test::Compare(Comparison::AtMost, bound) => Some(bound.as_f64()?.floor() as i64),
        Test::Compare(Comparison::Less, bound) => Some((bound.as_f64()?.ceil() - 1.0) as i64),
        _ => None,
    }
}
