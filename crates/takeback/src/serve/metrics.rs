//! `/metrics`, in Prometheus's text format. Every grant may read it, so it names none.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::StatusCode;
use takeback_policy::Outcome;
use takeback_session::Usage;

pub(super) const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const BOUNDS: [f64; 10] = [0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0, 120.0, 600.0, f64::INFINITY];

/// Its labels are all our own words, so they are few and need no escaping.
#[derive(Default)]
pub(super) struct Metrics(Mutex<Counts>);

/// What is true at the moment of asking.
pub(super) struct Present {
    pub sandboxes: Usage,
    pub grants: usize,
    pub connections: usize,
    pub requests: usize,
}

#[derive(Default)]
struct Counts {
    requests: BTreeMap<(&'static str, u16), u64>,
    calls: BTreeMap<(String, &'static str), u64>,
    times: BTreeMap<String, Histogram>,
}

#[derive(Default)]
struct Histogram {
    up_to: [u64; BOUNDS.len()],
    seconds: f64,
}

impl Metrics {
    pub(super) fn request(&self, route: &'static str, status: StatusCode) {
        *self.counts().requests.entry((route, status.as_u16())).or_default() += 1;
    }

    pub(super) fn call(&self, tool: &str, outcome: Outcome, time: Duration) {
        let outcome = match outcome {
            Outcome::Ok => "ok",
            Outcome::Error => "error",
            Outcome::Cancelled | Outcome::Interrupted => "cancelled",
            Outcome::NotRun => "denied",
        };
        let (mut counts, seconds) = (self.counts(), time.as_secs_f64());
        *counts.calls.entry((tool.to_owned(), outcome)).or_default() += 1;
        let histogram = counts.times.entry(tool.to_owned()).or_default();
        histogram.seconds += seconds;
        for (count, bound) in histogram.up_to.iter_mut().zip(BOUNDS) {
            *count += u64::from(seconds <= bound);
        }
    }

    pub(super) fn render(&self, present: &Present) -> String {
        let (mut page, counts, sandboxes) = (Page::default(), self.counts(), &present.sandboxes);
        for (name, help, value) in [
            ("sandboxes", "Sandboxes that belong to a grant.", sandboxes.in_use),
            ("sandboxes_limit", "The most sandboxes allowed.", sandboxes.most),
            ("sandboxes_warm", "Sandboxes ready in the pool.", sandboxes.warm),
            ("grants", "Grants that may call.", present.grants),
            ("http_connections", "Open connections.", present.connections),
            ("http_requests_in_flight", "Calls and transfers under way.", present.requests),
        ] {
            page.family(name, "gauge", help).sample("", value);
        }
        for (name, help, value) in [
            ("sandboxes_refused_total", "Sandboxes refused by a full server.", sandboxes.refused),
            ("sandboxes_expired_total", "Sandboxes ended for being idle.", sandboxes.expired),
            ("sandboxes_lost_total", "Sandboxes found killed or broken.", sandboxes.lost),
        ] {
            page.family(name, "counter", help).sample("", value);
        }
        page.family("sandbox_starts_total", "counter", "Sandboxes handed out.");
        page.sample("{start=\"warm\"}", sandboxes.warm_starts);
        page.sample("{start=\"cold\"}", sandboxes.cold_starts);

        page.family("http_requests_total", "counter", "HTTP requests answered.");
        for ((route, status), count) in &counts.requests {
            page.sample(&format!("{{route=\"{route}\",status=\"{status}\"}}"), count);
        }
        page.family("tool_calls_total", "counter", "Tool calls that have ended.");
        for ((tool, outcome), count) in &counts.calls {
            page.sample(&format!("{{tool=\"{tool}\",outcome=\"{outcome}\"}}"), count);
        }
        page.family("tool_call_seconds", "histogram", "Time per tool call, waiting included.");
        for (tool, Histogram { up_to, seconds }) in &counts.times {
            for (count, bound) in up_to.iter().zip(BOUNDS) {
                let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".to_owned() };
                page.sample(&format!("_bucket{{tool=\"{tool}\",le=\"{bound}\"}}"), count);
            }
            page.sample(&format!("_sum{{tool=\"{tool}\"}}"), seconds);
            page.sample(&format!("_count{{tool=\"{tool}\"}}"), up_to[BOUNDS.len() - 1]);
        }
        page.text
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        let _ = writeln!(self.text, "# HELP takeback_{name} {help}\n# TYPE takeback_{name} {kind}");
        self.family = name;
        self
    }

    /// `rest` is what follows the family's name: a suffix, labels, or nothing.
    fn sample(&mut self, rest: &str, value: impl Display) {
        let _ = writeln!(self.text, "takeback_{}{rest} {value}", self.family);
    }
}
