//! What was typed into the kernel. It is kept outside the sandbox, so no undo or crash shortens it.

use std::collections::{HashSet, VecDeque};

use serde::Deserialize;
use serde_json::{Value, json};
use wildmatch::WildMatch;

const SESSION: i64 = 1;
const MAX_ENTRIES: usize = 10_000;

#[derive(Default)]
pub(super) struct History {
    entries: VecDeque<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Query {
    hist_access_type: String,
    output: bool,
    session: Option<i64>,
    start: Option<u64>,
    stop: Option<u64>,
    n: Option<usize>,
    pattern: Option<String>,
    unique: bool,
}

struct Entry {
    line: u64,
    input: String,
    output: Option<String>,
}

impl History {
    pub(super) fn add(&mut self, input: &str, output: Option<String>) {
        let line = self.entries.back().map_or(1, |last| last.line + 1);
        self.entries.push_back(Entry { line, input: input.into(), output });
        if self.entries.len() > MAX_ENTRIES {
            self.entries.pop_front();
        }
    }

    pub(super) fn answer(&self, query: &Query) -> Vec<Value> {
        let pattern = WildMatch::new(query.pattern.as_deref().unwrap_or("*"));
        let mut seen = HashSet::new();
        let newest_first =
            self.entries.iter().rev().filter(|entry| match query.hist_access_type.as_str() {
                "range" => {
                    let lines = query.start.unwrap_or(0)..query.stop.unwrap_or(u64::MAX);
                    matches!(query.session, None | Some(0 | SESSION)) && lines.contains(&entry.line)
                }
                "search" => {
                    pattern.matches(&entry.input)
                        && (!query.unique || seen.insert(entry.input.as_str()))
                }
                _ => true,
            });
        let found: Vec<_> = newest_first.take(query.n.unwrap_or(usize::MAX)).collect();
        let item = |entry: &Entry| {
            if query.output { json!([entry.input, entry.output]) } else { json!(entry.input) }
        };
        found.into_iter().rev().map(|entry| json!([SESSION, entry.line, item(entry)])).collect()
    }
}
