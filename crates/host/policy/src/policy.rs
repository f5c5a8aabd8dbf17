//! The one model that both formats are read into, and the part of a decision that needs no state.

use std::collections::HashMap;
use std::ptr;
use std::time::SystemTime;

use serde_json::Value;

use crate::call::count;
use crate::condition::{ArgumentPath, Comparison, Condition, Test};
use crate::{Arguments, Call, Denial};

#[derive(Debug, Default)]
pub struct Policy {
    pub format: Format,
    pub(crate) allows_unlisted: bool,
    /// With the line of each.
    pub(crate) hidden: HashMap<String, usize>,
    pub(crate) tools: HashMap<String, Section>,
    pub(crate) all_tools: Section,
    pub(crate) counters: HashMap<String, Counter>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Gateway,
    Intercept,
}

/// A tool, or an argument of one, that a policy names.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mention<'a> {
    pub line: usize,
    pub tool: &'a str,
    pub argument: Option<&'a str>,
}

impl Policy {
    pub fn hides(&self, tool: &str) -> bool {
        self.hidden.contains_key(tool) || self.hidden.contains_key("*")
    }

    /// The names under `hide` and `tools`, in the file's order, for checking against a server's real tools.
    pub fn mentions(&self) -> Vec<Mention<'_>> {
        let hidden = self.hidden.iter().filter(|(tool, _)| *tool != "*");
        let mut mentions: Vec<_> =
            hidden.map(|(tool, &line)| Mention { line, tool, argument: None }).collect();
        for (tool, section) in &self.tools {
            mentions.push(Mention { line: section.line, tool, argument: None });
            let conditions = section.rules.iter().flat_map(|rule| &rule.conditions);
            let increments = section.limits.iter().filter_map(|limit| match &limit.increment {
                Increment::From(path) => Some(path),
                Increment::Fixed(_) => None,
            });
            for path in conditions.map(|condition| &condition.path).chain(increments) {
                let argument = path.keys.first().map(String::as_str);
                mentions.push(Mention { line: path.line, tool, argument });
            }
        }
        mentions.sort();
        mentions
    }

    /// Applies every rule that looks only at the call, and returns what is left to settle.
    pub(crate) fn judge(&self, call: &Call<'_>) -> Result<Plan<'_>, Denial> {
        let mut plan = Plan::default();
        self.judge_as(call.tool, call.arguments, call.is_follow_up, &mut plan)?;
        for (tool, arguments) in call.also {
            self.judge_as(tool, arguments, false, &mut plan)?;
        }
        Ok(plan)
    }

    fn judge_as<'a>(
        &'a self,
        tool: &str,
        arguments: &Arguments,
        is_follow_up: bool,
        plan: &mut Plan<'a>,
    ) -> Result<(), Denial> {
        if self.hides(tool) {
            return Err(Denial::new("hide", format!("the tool {tool:.200} is hidden.")));
        }
        let own = self.tools.get(tool);
        if own.is_none() && !self.allows_unlisted && !is_follow_up {
            let message = format!("the tool {tool:.200} is not listed, and the default is deny.");
            return Err(Denial::new("default", message));
        }
        let sections = || own.into_iter().chain((!is_follow_up).then_some(&self.all_tools));
        for rule in sections().flat_map(|section| &section.rules) {
            let is_new = !plan.rules.iter().any(|other| ptr::eq(*other, rule));
            match (rule.effect, rule.first_unmet(arguments)?) {
                (Effect::Require, Some(condition)) => return Err(rule.unmet(condition)),
                (Effect::Deny, None) => return Err(rule.denial(&"this call")),
                (Effect::Require, None) if is_new && !rule.readings.is_empty() => {
                    plan.rules.push(rule)
                }
                (Effect::Approve, None) if is_new => plan.rules.push(rule),
                _ => {}
            }
        }
        for limit in sections().flat_map(|section| &section.limits) {
            let amount = limit.amount(arguments)?;
            match plan.charges.iter_mut().find(|(other, _)| ptr::eq(*other, limit)) {
                Some((_, planned)) => *planned = amount.max(*planned),
                None => plan.charges.push((limit, amount)),
            }
        }
        Ok(())
    }
}

/// What a call that passed the rules still needs from the store.
#[derive(Default)]
pub(crate) struct Plan<'a> {
    /// Rules whose conditions hold, and which read counters or ask a person.
    pub rules: Vec<&'a Rule>,
    pub charges: Vec<(&'a Limit, i64)>,
}

#[derive(Debug, Default)]
pub(crate) struct Section {
    pub line: usize,
    pub rules: Vec<Rule>,
    pub limits: Vec<Limit>,
}

#[derive(Debug)]
pub(crate) struct Rule {
    pub name: String,
    pub effect: Effect,
    pub conditions: Vec<Condition>,
    pub readings: Vec<Reading>,
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Require,
    Deny,
    Approve,
}

/// A condition on a global counter's value before the call.
#[derive(Debug)]
pub(crate) struct Reading {
    pub counter: String,
    pub window: Window,
    pub test: Test,
}

impl Rule {
    pub(crate) fn denial(&self, subject: &dyn std::fmt::Display) -> Denial {
        let fallback = || format!("{subject} is refused by the rule \"{}\".", self.name);
        Denial::new(&self.name, self.message.clone().unwrap_or_else(fallback))
    }

    /// Gives a bound, so that the caller can keep to it.
    fn unmet(&self, condition: &Condition) -> Denial {
        let mut denial = self.denial(&condition.path);
        if let (None, Test::Compare(comparison, bound)) = (&self.message, &condition.test) {
            let relation = match comparison {
                Comparison::Less => "less than",
                Comparison::AtMost => "at most",
                Comparison::Greater => "more than",
                Comparison::AtLeast => "at least",
            };
            denial.message += &format!(" It must be {relation} {bound}.");
        }
        denial
    }

    /// Every condition is tried, so that an argument of the wrong type refuses in any order.
    fn first_unmet(&self, arguments: &Arguments) -> Result<Option<&Condition>, Denial> {
        let mut unmet = None;
        for condition in &self.conditions {
            if !condition.holds(arguments).map_err(|why| unjudgeable(&self.name, &why))? {
                unmet = unmet.or(Some(condition));
            }
        }
        Ok(unmet)
    }
}

#[derive(Debug)]
pub(crate) struct Limit {
    pub name: String,
    pub counter: String,
    pub scope: Scope,
    pub window: Window,
    pub max: i64,
    pub increment: Increment,
    pub message: Option<String>,
}

/// The largest limit and increment: past it, JSON numbers are no longer exact.
pub(crate) const MAX_COUNT: i64 = 1 << 53;

#[derive(Debug)]
pub(crate) enum Increment {
    Fixed(i64),
    From(ArgumentPath),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Grant,
    Session,
    Global,
}

/// How a counter is kept, so that it serves every limit that names it.
#[derive(Debug, Default)]
pub(crate) struct Counter {
    pub scopes: Vec<Scope>,
    pub longest_window: i64,
}

impl Limit {
    /// `wait` is `None` for a call that would not fit into an empty window either.
    pub(crate) fn denial(&self, amount: i64, wait: Option<u64>) -> Denial {
        let message = self.message.clone().unwrap_or_else(|| {
            let limit = format!("the limit \"{}\" of {} per {}", self.name, self.max, self.window);
            match wait {
                Some(_) => format!("{limit} is reached."),
                None => format!("this call counts {amount}, which is more than {limit}."),
            }
        });
        Denial { rule: self.name.clone(), message, wait }
    }

    fn amount(&self, arguments: &Arguments) -> Result<i64, Denial> {
        let path = match &self.increment {
            Increment::Fixed(amount) => return Ok(*amount),
            Increment::From(path) => path,
        };
        let found = path.find(arguments).map_err(|why| unjudgeable(&self.name, &why))?;
        match found.and_then(Value::as_f64) {
            Some(amount) if amount >= 0.0 => Ok(amount.ceil() as i64),
            _ => Err(unjudgeable(&self.name, &format!("{path} must be a number, 0 or more"))),
        }
    }
}

/// Times are microseconds since the Unix epoch.
pub(crate) const SECOND: i64 = 1_000_000;

pub(crate) fn microseconds(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub seconds: i64,
    /// Starts on the UTC minute, hour or day, instead of ending at the present.
    pub fixed: bool,
}

impl Window {
    pub(crate) const NAMES: [(&str, i64); 4] =
        [("second", 1), ("minute", 60), ("hour", 3_600), ("day", 86_400)];

    /// The earliest moment whose calls still count.
    pub(crate) fn start(self, now: i64) -> i64 {
        let length = self.seconds * SECOND;
        if self.fixed { now - now.rem_euclid(length) } else { now - length + 1 }
    }

    /// The moment from which a call made at `then` no longer counts.
    pub(crate) fn release(self, then: i64) -> i64 {
        self.seconds * SECOND + if self.fixed { self.start(then) } else { then }
    }
}

impl std::fmt::Display for Window {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match Self::NAMES.iter().find(|(_, seconds)| *seconds == self.seconds) {
            Some((name, _)) => formatter.write_str(name),
            None => formatter.write_str(&count(self.seconds.unsigned_abs(), "second")),
        }
    }
}

fn unjudgeable(rule: &str, why: &str) -> Denial {
    Denial::new(rule, format!("{why} (rule \"{rule}\")."))
}
