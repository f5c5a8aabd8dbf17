//! The crate as its users see it: a policy file, a gate, and a clock that the test moves.

mod approvals;
mod audit;
mod limits;
mod loading;
mod rules;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use serde_json::Value;
use takeback_policy::{Answer, Call, Gate, Outcome, Settings, Store, Verdict};
use tempfile::TempDir;

struct Rig {
    folder: TempDir,
    now: Arc<Mutex<SystemTime>>,
    gate: Gate,
}

impl Rig {
    /// The clock starts at a midnight, UTC.
    fn new(policy: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(20_000 * 86_400);
        let gate = Gate::open(Settings::default()).unwrap();
        let mut rig = Self { folder, now: Arc::new(Mutex::new(now)), gate };
        rig.edit(policy);
        rig.gate = rig.another_gate();
        rig
    }

    /// A gateway policy with one tool, `t`.
    fn tool(section: &str) -> Self {
        Self::new(&format!("{{version: 1, default: deny, tools: {{t: {section}}}}}"))
    }

    fn another_gate(&self) -> Gate {
        let now = self.now.clone();
        Gate::open(Settings {
            policy: Some(&self.path("policy")),
            state_dir: Some(&self.path("state")),
            audit_log: Some(&self.path("audit")),
            clock: Arc::new(move || *now.lock().unwrap()),
            ..Settings::default()
        })
        .unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn edit(&self, policy: &str) {
        std::fs::write(self.path("policy"), policy).unwrap();
    }

    fn store(&self) -> Store {
        Store::open(&self.path("state")).unwrap()
    }

    fn now(&self) -> SystemTime {
        *self.now.lock().unwrap()
    }

    fn wait(&self, seconds: f64) {
        *self.now.lock().unwrap() += Duration::from_secs_f64(seconds);
    }

    fn call(&self, tool: &str, arguments: Value) -> String {
        decide(&self.gate, ("ada", "default"), tool, &arguments, None)
    }
}

/// `allow`, `ask ID`, or the refusal's text.
fn decide(
    gate: &Gate,
    (grant, session): (&str, &str),
    tool: &str,
    arguments: &Value,
    answer: Option<&Answer>,
) -> String {
    let local = Call::local(tool, arguments.as_object().unwrap());
    let call = Call { grant, session, root_session: session, ..local };
    match gate.admit(&call, answer) {
        Verdict::Allow(ticket) => {
            ticket.finish(Outcome::Ok);
            "allow".to_owned()
        }
        Verdict::Deny(denial) => denial.to_string(),
        Verdict::Ask(approval) => format!("ask {}", approval.id),
    }
}
