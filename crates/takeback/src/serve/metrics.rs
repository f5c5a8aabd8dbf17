//! `/metrics`, in Prometheus's text format. Every grant may read it, so it names none.

use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use takeback_policy::Outcome;
use takeback_session::Usage;

use super::refusal::Refusal;

const BUCKETS: [f64; 9] = [0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0, 120.0, 600.0];

/// Their values are all our own words, so they are few.
type Labels = Vec<(&'static str, String)>;

pub(super) struct Metrics {
    requests: Family<Labels, Counter>,
    calls: Family<Labels, Counter>,
    times: Family<Labels, Histogram>,
}

/// What is true at the moment of asking.
pub(super) struct Gauges {
    pub sandboxes: Usage,
    pub grants: usize,
    pub connections: usize,
    pub requests: usize,
}

impl Default for Metrics {
    fn default() -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(BUCKETS);
        let times = Family::new_with_constructor(histogram);
        Self { requests: Family::default(), calls: Family::default(), times }
    }
}

impl Metrics {
    pub(super) fn request(&self, route: &str, status: StatusCode) {
        let labels = vec![("route", route.into()), ("status", status.as_str().into())];
        self.requests.get_or_create(&labels).inc();
    }

    pub(super) fn call(&self, tool: &str, outcome: Outcome, time: Duration) {
        let outcome = match outcome {
            Outcome::Ok => "ok",
            Outcome::Error => "error",
            Outcome::Cancelled | Outcome::Interrupted => "cancelled",
            Outcome::NotRun => "denied",
        };
        self.calls.get_or_create(&vec![("tool", tool.into()), ("outcome", outcome.into())]).inc();
        self.times.get_or_create(&vec![("tool", tool.into())]).observe(time.as_secs_f64());
    }

    pub(super) fn render(&self, now: &Gauges) -> Result<Response, Refusal> {
        let (mut page, sandboxes) = (Registry::with_prefix("takeback"), &now.sandboxes);
        for (name, help, value) in [
            ("sandboxes", "Sandboxes that belong to a grant", sandboxes.in_use),
            ("sandboxes_limit", "The most sandboxes allowed", sandboxes.limit),
            ("sandboxes_warm", "Sandboxes ready in the pool", sandboxes.warm),
            ("grants", "Grants that may call", now.grants),
            ("http_connections", "Open connections", now.connections),
            ("http_requests_in_flight", "Calls and transfers under way", now.requests),
        ] {
            page.register(name, help, ConstGauge::new(value));
        }
        for (name, help, value) in [
            ("sandboxes_refused", "Sandboxes refused by a full server", sandboxes.refused),
            ("sandboxes_expired", "Sandboxes ended for being idle", sandboxes.expired),
            ("sandboxes_lost", "Sandboxes found killed or broken", sandboxes.lost),
        ] {
            page.register(name, help, ConstCounter::new(value));
        }
        let starts = Family::<Labels, Counter>::default();
        for (kind, count) in [("warm", sandboxes.warm_starts), ("cold", sandboxes.cold_starts)] {
            starts.get_or_create(&vec![("start", kind.into())]).inc_by(count);
        }
        page.register("sandbox_starts", "Sandboxes handed out", starts);
        page.register("http_requests", "HTTP requests answered", self.requests.clone());
        page.register("tool_calls", "Tool calls that have ended", self.calls.clone());
        page.register("tool_call_seconds", "Time per call, waiting included", self.times.clone());

        let mut text = String::new();
        encode(&mut text, &page).map_err(Refusal::internal)?;
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response())
    }
}
