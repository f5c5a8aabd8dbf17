//! The real supervisor over the wire: a cell belongs to its branch, and not to whoever started it.

#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::json;
use takeback_wire::{
    BranchInfo, Cell, Channel, Event, Failure, JobId, LastCell, Link, Node, Operation, Outcome,
    Output, Part, Request, Restored, Saved, SetAsideFolder, Settings, Side, Started, TRUNK,
};
use tempfile::TempDir;
use tokio::process::{Child, Command};

const WAIT_FOR_GO: &str =
    "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)\n";

#[tokio::test]
async fn a_cell_outlives_its_channel_and_its_log_can_be_read_again_from_any_cursor() {
    let guest = Guest::start().await;
    guest.start_waiting_cell(1, "6 * 7").await;
    let branches: Vec<BranchInfo> = answer(guest.ask(&[Request::Branches]).await).await;
    assert_eq!(branches[0].job, Some(1));
    // It needs no live kernel, so it does not wait for the cell.
    let _: Saved = guest.run(2, Operation::Save { name: "before".to_owned() }).await;

    std::fs::write(guest.workspace.path().join("go"), "").unwrap();
    assert_eq!(guest.outcome(1).await.text, "waiting\n42");
    assert_eq!(guest.outcome(1).await.text, "waiting\n42");
    let mut first = guest.ask(&[Request::Watch { job: 1, cursor: 0 }]).await;
    let mut second = guest.ask(&[Request::Watch { job: 1, cursor: 1 }]).await;
    assert!(matches!(next::<Outcome>(&mut first).await, Event::Running { number: 1 }));
    let [one, other] = [next::<Outcome>(&mut first).await, next(&mut second).await];
    assert_eq!(format!("{one:?}"), format!("{other:?}"));
}

#[tokio::test]
async fn an_interrupt_and_a_new_deadline_come_on_channels_of_their_own() {
    let guest = Guest::start().await;
    guest.start_waiting_cell(1, "").await;
    let _open = guest.ask(&[Request::Interrupt { job: 1 }]).await;
    let failure = guest.outcome(1).await.failure;
    assert!(matches!(failure, Some(Failure::Raised(error)) if error.name == "KeyboardInterrupt"));

    guest.start_waiting_cell(2, "").await;
    let _open = guest.ask(&[Request::SetDeadline { job: 2, timeout: Some(Duration::ZERO) }]).await;
    assert!(matches!(guest.outcome(2).await.failure, Some(Failure::TimedOut { .. })));
}

#[tokio::test]
async fn a_job_that_is_sent_twice_runs_once_and_an_undo_leaves_the_tree_whole() {
    let guest = Guest::start().await;
    let _: Outcome = guest.run(1, cell("n = 0")).await;
    for _ in 0..2 {
        assert_eq!(guest.run::<Outcome>(2, cell("n += 1; n")).await.text, "1");
    }
    let _: Restored = guest.run(3, Operation::Undo { steps: 1, files: false }).await;
    let _: Outcome = guest.run(4, cell("n - 1")).await;

    let tree: Vec<Node> = answer(guest.ask(&[Request::Tree]).await).await;
    let root = Some(tree[0].state);
    let steps: Vec<_> =
        tree.iter().map(|node| (node.parent, node.code.as_deref(), &*node.output)).collect();
    assert_eq!(
        steps,
        [(None, Some("n = 0"), ""), (root, Some("n += 1; n"), "1"), (root, Some("n - 1"), "-1")]
    );
}

#[tokio::test]
async fn the_guest_knows_what_has_been_read_of_a_detached_cell_and_who_collected_it() {
    let guest = Guest::start().await;
    guest.start_waiting_cell(1, "6 * 7").await;
    let detach = |job| [Request::Detach { job, origin: json!("ours") }];
    assert!(answer::<bool>(guest.ask(&detach(1)).await).await);
    for expected in ["waiting", ""] {
        let part: Part = answer(guest.ask(&[Request::Read { job: 1 }]).await).await;
        assert_eq!((&*part.text, part.status.number), (expected, Some(1)));
    }
    // As from another host, whose own queue was free.
    let _behind = guest.begin(2, cell("'never'")).await;
    assert!(!answer::<bool>(guest.ask(&detach(2)).await).await);

    std::fs::write(guest.workspace.path().join("go"), "").unwrap();
    assert_eq!(guest.outcome(1).await.text, "42");
    for is_first in [true, false] {
        let last: LastCell = answer(guest.ask(&[Request::LastCell { branch: TRUNK }]).await).await;
        assert_eq!((last.job, last.origin), (1, is_first.then(|| json!("ours"))));
        assert_eq!(answer::<bool>(guest.ask(&[Request::Collect { job: 1 }]).await).await, is_first);
    }
    let tree: Vec<Node> = answer(guest.ask(&[Request::Tree]).await).await;
    assert_eq!(Vec::from_iter(tree.iter().map(|node| &*node.output)), ["waiting\n42"]);
}

/// With no walls around it. It ends all that it started when its input closes.
struct Guest {
    link: Link,
    workspace: TempDir,
    _supervisor: Child,
}

impl Guest {
    async fn start() -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_takeback"));
        let command = command.arg("supervisor").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (reader, writer) = (child.stdout.take().unwrap(), child.stdin.take().unwrap());
        let (link, _) = Link::start(reader, writer, Side::Host);
        let guest = Self { link, workspace: TempDir::new().unwrap(), _supervisor: child };
        let settings = Settings {
            // `scripts/setup` makes it.
            python: Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.venv/bin/python"),
            workspace: guest.workspace.path().to_owned(),
            preload_timeout: Duration::from_secs(120),
            home: "/nowhere".into(),
            snapshots: true,
            awaits_resume: false,
            limits: serde_json::from_value(json!({
                "memory_bytes": 1 << 30, "processes": 100, "output_characters": 1000,
                "undo_steps": 5, "file_history_bytes": 0,
            }))
            .unwrap(),
            set_aside: SetAsideFolder::Host("/nowhere".into()),
            binds: Vec::new(),
            environment: Default::default(),
            proxy: false,
            modules: Default::default(),
            preload: Vec::new(),
            debug: false,
        };
        let _: Started = answer(guest.ask(&[Request::Boot(settings.into())]).await).await;
        guest
    }

    async fn ask(&self, requests: &[Request]) -> Channel {
        let mut channel = Channel::new(self.link.open().await.unwrap());
        for request in requests {
            channel.sender.send(request, &[]).await.unwrap();
        }
        channel
    }

    async fn begin(&self, job: JobId, operation: Operation) -> Channel {
        let start = Request::Start { job, branch: TRUNK, operation };
        self.ask(&[start, Request::Watch { job, cursor: 0 }]).await
    }

    async fn run<T: DeserializeOwned>(&self, job: JobId, operation: Operation) -> T {
        answer(self.begin(job, operation).await).await
    }

    /// Closes its channel once the cell is running.
    async fn start_waiting_cell(&self, job: JobId, then: &str) {
        let mut channel = self.begin(job, cell(&format!("{WAIT_FOR_GO}{then}"))).await;
        loop {
            if let Event::Output(Output::Stream { text, .. }) = next::<Outcome>(&mut channel).await
                && text.ends_with('\n')
            {
                break;
            }
        }
    }

    async fn outcome(&self, job: JobId) -> Outcome {
        answer(self.ask(&[Request::Watch { job, cursor: 0 }]).await).await
    }
}

fn cell(code: &str) -> Operation {
    Operation::Execute(Cell { code: code.to_owned(), rich: true, ..Cell::default() })
}

async fn next<T: DeserializeOwned>(channel: &mut Channel) -> Event<T> {
    let message = tokio::time::timeout(Duration::from_secs(120), channel.receiver.receive());
    match message.await.unwrap().unwrap().0 {
        Event::Refused(refusal) => panic!("{refusal:?}"),
        event => event,
    }
}

async fn answer<T: DeserializeOwned>(mut channel: Channel) -> T {
    loop {
        if let Event::Answer(answer) = next(&mut channel).await {
            return answer;
        }
    }
}
