//! Times `Gate::admit`, and prints the medians in microseconds as JSON.

use std::error::Error;
use std::time::{Duration, Instant};

use serde_json::json;
use takeback_policy::{Arguments, Call, Gate, Settings, Verdict};

const POLICY: &str = r#"
version: "1"
default: deny
tools:
  rules: &rules
    require: [{ conditions: [{ path: args.timeout, op: lte, value: 600 }] }]
    deny_if:
      - conditions: [{ path: args.code, op: regex, value: '\b(subprocess|os\.system)\b' }]
      - conditions: [{ path: args.on_error, op: not_in, value: [keep, rollback] }]
  counted:
    <<: *rules
    limits: [{ counter: calls, window: hour, max: 1000000 }]
"#;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("policy.yaml");
    std::fs::write(&path, POLICY)?;
    let state_dir = Some(folder.path());
    let gate = Gate::open(Settings { policy: Some(&path), state_dir, ..Settings::default() })?;
    // A file is read on every call for its first two seconds.
    std::thread::sleep(Duration::from_millis(2100));

    let code = "frame = frame.groupby('city').agg(total=('price', 'sum'))\n".repeat(16);
    let arguments: Arguments =
        serde_json::from_value(json!({"code": code, "timeout": 120, "on_error": "keep"}))?;
    let median = |tool| {
        let call = Call::local(tool, &arguments);
        let time = |_| {
            let started = Instant::now();
            assert!(matches!(gate.admit(&call, None), Verdict::Allow(_)));
            started.elapsed()
        };
        let mut times: Vec<_> = (0..20_000).map(time).collect();
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e6
    };
    println!("{}", json!({"rules_us": median("rules"), "counted_us": median("counted")}));
    Ok(())
}
