use std::time::Duration;

use serde_json::json;

use crate::{Rig, decide};

const TEN_A_MINUTE: &str = include_str!("../../../../../examples/policies/ten-a-minute.json");
const INTERCEPT: &str = include_str!("../../../../../examples/policies/intercept.yaml");

#[test]
fn a_sliding_window_opens_exactly_when_it_says() {
    let rig = Rig::new(TEN_A_MINUTE);
    let call = || rig.call("insert_and_execute_cell", json!({}));
    rig.wait(50.0);
    for _ in 0..10 {
        assert_eq!(call(), "allow");
        rig.wait(2.0);
    }
    assert_eq!(
        call(),
        "Policy denied: the limit \"insert_and_execute_cell_rate\" of 10 per minute is reached. \
         Try again in 40 seconds."
    );
    rig.wait(39.5);
    assert!(call().ends_with("in 1 second."));
    rig.wait(0.5);
    assert_eq!(call(), "allow");
    assert!(call().ends_with("in 2 seconds."));
}

#[test]
fn a_hundred_callers_with_their_own_connections_get_ten_calls() {
    let rig = Rig::new(TEN_A_MINUTE);
    let start = std::sync::Barrier::new(100);
    let caller = || {
        let gate = rig.another_gate();
        start.wait();
        decide(&gate, ("ada", "default"), "insert_and_execute_cell", &json!({}), None)
    };
    let replies: Vec<_> = std::thread::scope(|scope| {
        let callers: Vec<_> = (0..100).map(|_| scope.spawn(caller)).collect();
        callers.into_iter().map(|caller| caller.join().unwrap()).collect()
    });
    assert_eq!(replies.iter().filter(|reply| *reply == "allow").count(), 10);
}

#[test]
fn intercept_windows_follow_the_clock_and_count_the_call_itself() {
    let rig = Rig::new(INTERCEPT);
    let call = |timeout| rig.call("execute_ipython_cell", json!({"timeout": timeout}));
    rig.wait(3_500.0);
    assert_eq!(call(json!(799.1)), "allow");
    assert!(call(json!(101)).ends_with("of 900 per hour is reached. Try again in 100 seconds."));
    assert_eq!(call(json!(100)), "allow");
    rig.wait(100.0);
    assert!(call(json!(901)).contains("counts 901, which is more than"));
    assert!(call(json!(1e300)).contains("which is more than"));
    for bad in [json!(-1), json!("5"), json!(null)] {
        assert!(call(bad).contains("args.timeout must be a number, 0 or more"));
    }
    assert_eq!(call(json!(900)), "allow");
}

#[test]
fn an_intercept_rule_can_read_another_tools_counter() {
    let rig = Rig::new(
        "version: '1'
tools:
  git.push:
    rules: [{name: test first, conditions: [{path: state.ci.test.runs, op: gte, value: 1}]}]
  ci.test:
    rules:
      - name: few
        conditions: [{path: state.ci.test.runs, op: lt, value: 2}]
        state: {counter: runs, window: hour}",
    );
    assert!(rig.call("git.push", json!({})).contains("test first"));
    assert_eq!(rig.call("ci.test", json!({})), "allow");
    assert!(rig.call("ci.test", json!({})).contains("of 1 per hour"));
    assert_eq!(rig.call("git.push", json!({})), "allow");
}

#[test]
fn neither_a_wider_window_nor_a_clock_set_back_refunds_quota() {
    let rig = Rig::tool("{rate_limit: {max: 1, window: 60}}");
    assert_eq!(rig.call("t", json!({})), "allow");
    *rig.now.lock().unwrap() -= Duration::from_secs(600);
    assert!(rig.call("t", json!({})).ends_with("660 seconds."));
    rig.wait(2_400.0);
    rig.edit("{version: 1, default: deny, tools: {t: {rate_limit: {max: 1, window: hour}}}}");
    assert!(rig.call("t", json!({})).ends_with("1800 seconds."));
}

#[test]
fn counters_that_cannot_be_written_refuse_the_call() {
    let rig = Rig::tool("{rate_limit: {max: 5, window: 60}}");
    let database = rusqlite::Connection::open(rig.path("state/policy.sqlite")).unwrap();
    let full = "CREATE TRIGGER full BEFORE INSERT ON charges BEGIN SELECT RAISE(FAIL, 'full'); END";
    database.execute_batch(full).unwrap();
    assert!(rig.call("t", json!({})).ends_with("cannot be updated: full"));
    database.execute_batch("DROP TRIGGER full").unwrap();
    assert_eq!(rig.call("t", json!({})), "allow");
}

/// Random policies and traffic, against a model that keeps every admitted call. The gate must
/// admit a call exactly when it fits every limit, so none is exceeded and no quota is lost.
#[test]
fn a_call_is_admitted_exactly_when_it_fits_every_limit() {
    let (mut admissions, mut refusals) = (0, 0);
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let fixed = seed % 3 == 0;
        let limits: Vec<_> =
            (0..random.usize(1..6)).map(|_| Limit::new(&mut random, fixed)).collect();
        let rig = Rig::new(&policy(&limits, fixed));
        let mut gates = [rig.another_gate(), rig.another_gate()];
        let mut admitted: Vec<Attempt> = Vec::new();
        let mut time = 0;
        for step in 0..300 {
            let pause =
                random.choice([0, 0, 0, 1, 250, 999, 1_000, 7_000, 60_000, 900_000]).unwrap();
            *rig.now.lock().unwrap() += Duration::from_millis(pause);
            time += pause;
            if random.u8(..100) == 0 {
                gates[0] = rig.another_gate();
            }
            let attempt = Attempt {
                time,
                grant: random.choice(["ada", "bo"]).unwrap(),
                session: random.choice(["one", "two"]).unwrap(),
                tool: random.choice(["a", "b"]).unwrap(),
                cost: random.u64(..5),
            };
            let fits = |time| {
                let attempt = Attempt { time, ..attempt };
                limits.iter().all(|limit| limit.fits(&attempt, &admitted, &limits))
            };
            let (caller, arguments) =
                ((attempt.grant, attempt.session), json!({"cost": attempt.cost}));
            let reply = decide(&gates[random.usize(..2)], caller, attempt.tool, &arguments, None);
            assert_eq!(reply == "allow", fits(time), "seed {seed}, step {step}: {reply}");
            if let Some((_, wait)) = reply.split_once("Try again in ") {
                let wait = 1000 * wait.split(' ').next().unwrap().parse::<u64>().unwrap();
                assert!(fits(time + wait) && !fits(time + wait - 1000), "seed {seed}: {reply}");
                refusals += 1;
            } else if reply == "allow" {
                admitted.push(attempt);
                admissions += 1;
            }
        }
    }
    assert!(admissions > 2000 && refusals > 2000, "{admissions} admitted, {refusals} refused");
}

#[derive(Clone, Copy)]
struct Attempt {
    time: u64,
    grant: &'static str,
    session: &'static str,
    tool: &'static str,
    cost: u64,
}

struct Limit {
    tool: &'static str,
    counter: String,
    weighted: bool,
    scope: &'static str,
    window: (&'static str, u64),
    fixed: bool,
    max: u64,
}

impl Limit {
    fn new(random: &mut fastrand::Rng, fixed: bool) -> Self {
        let windows = [("minute", 60), ("hour", 3_600), ("second", 1), ("7", 7)];
        let weighted = random.bool();
        Self {
            tool: random.choice(["a", "b", "*"]).unwrap(),
            // Gateway limits often share a counter. Intercept's never do.
            counter: format!("c{weighted}{}", if fixed { random.u64(..) } else { random.u64(..2) }),
            weighted,
            scope: if fixed {
                "global"
            } else {
                random.choice(["grant", "session", "global"]).unwrap()
            },
            window: windows[random.usize(..if fixed { 2 } else { 4 })],
            fixed,
            max: random.u64(1..12),
        }
    }

    fn applies(&self, attempt: &Attempt) -> bool {
        [attempt.tool, "*"].contains(&self.tool)
    }

    fn fits(&self, attempt: &Attempt, admitted: &[Attempt], limits: &[Self]) -> bool {
        let length = self.window.1 * 1000;
        let counts = |past: &&Attempt| {
            let in_window = match self.fixed {
                true => past.time / length == attempt.time / length,
                false => attempt.time - past.time < length,
            };
            let same_owner = match self.scope {
                "session" => (past.grant, past.session) == (attempt.grant, attempt.session),
                "grant" => past.grant == attempt.grant,
                _ => true,
            };
            let charges = |limit: &Self| limit.counter == self.counter && limit.applies(past);
            in_window && same_owner && limits.iter().any(charges)
        };
        let amount = |attempt: &Attempt| if self.weighted { attempt.cost } else { 1 };
        let used: u64 = admitted.iter().chain([attempt]).filter(counts).map(amount).sum();
        !self.applies(attempt) || used <= self.max
    }

    fn to_json(&self) -> serde_json::Value {
        let mut counting = json!({"counter": self.counter, "window": self.window.0});
        if self.weighted {
            counting["increment_from"] = "args.cost".into();
        }
        if self.fixed {
            let path = format!("state.{}.{}", self.tool.replace('*', "_global"), self.counter);
            let condition = json!({"path": path, "op": "lte", "value": self.max});
            return json!({"name": "rule", "state": counting, "conditions": [condition]});
        }
        counting["max"] = self.max.into();
        counting["scope"] = self.scope.into();
        counting
    }
}

fn policy(limits: &[Limit], fixed: bool) -> String {
    let [a, b, all] = ["a", "b", "*"].map(|tool| {
        let own: Vec<_> =
            limits.iter().filter(|limit| limit.tool == tool).map(Limit::to_json).collect();
        json!({ if fixed { "rules" } else { "limits" }: own })
    });
    let mut policy = json!({"version": "1", "default": "deny", "tools": {"a": a, "b": b}});
    *(if fixed { &mut policy["tools"]["*"] } else { &mut policy["all_tools"] }) = all;
    policy.to_string()
}
