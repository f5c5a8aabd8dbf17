//! One Python process: starting or waking it, and talking to it.

mod ending;
mod ends;
mod pieces;
mod run;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use include_dir::{Dir, include_dir};
use rustix::pipe::PipeFlags;
use serde::Deserialize;
use serde_json::{Value, json};
use takeback_snapshot::protocol::Wake;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

pub(super) use self::ending::Ending;
use self::ends::Ends;
pub(super) use self::run::GRACE;
use super::context::Context;
use super::frozen::Frozen;
use super::output::Collector;
use super::processes::{Processes, Tracked};
use takeback_wire::{Access, FailedPreload, Loss, Output, Raised, Refusal, SnapshotError, clock};

const BOOT: &str = include_str!("../../python/boot.py");
static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/takeback_kernel");

/// A clone that has not answered by now is taken to be stuck.
const WAKE_DEADLINE: Duration = Duration::from_secs(20);

/// The process is killed when this is dropped, with all that it started.
pub(super) struct Kernel {
    process: Rc<Tracked>,
    processes: Rc<Processes>,
    ends: Rc<Ends>,
    reader: JoinHandle<()>,
    messages: mpsc::Receiver<(Message, Vec<u8>)>,
    is_ended: bool,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Message {
    /// A module of `--preload` is about to be imported.
    Importing {
        module: String,
    },
    Ready(Ready),
    Woke(Woke),
    Output {
        output: Output,
    },
    /// Background work has made the last snapshot stale, so the command was not run.
    Stirred,
    Done(Done),
}

#[derive(Debug, Deserialize)]
pub(super) struct Ready {
    pub python: String,
    pub failed_preloads: Vec<FailedPreload>,
}

#[derive(Debug, Default, Deserialize)]
pub(super) struct Woke {
    pub losses: Vec<Loss>,
    pub names: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Done {
    pub cells: u32,
    pub value: Value,
    pub error: Option<Raised>,
    pub exited: bool,
    #[serde(skip)]
    pub blob: Vec<u8>,
}

/// What a clone is told as it wakes.
#[derive(Clone, Copy)]
pub(super) struct Greeting {
    pub purpose: Wake,
    pub seed: Option<u64>,
    pub list_names: bool,
    /// A thread that has crashed since the snapshot, and would do so again unless it is stopped.
    pub crashed_thread: Option<u64>,
}

impl Greeting {
    pub(super) fn new(purpose: Wake, seed: Option<u64>) -> Self {
        Self { purpose, seed, list_names: false, crashed_thread: None }
    }
}

impl Kernel {
    /// Starts Python afresh.
    pub(super) async fn spawn(
        context: &Context,
        output: Rc<Collector>,
    ) -> Result<(Self, Ready), Refusal> {
        let python = context.settings.python.display();
        let mut kernel = Self::start_python(context, output.clone())
            .map_err(|error| Refusal::io(Access::Run, &python, &error))?;
        let modules = context.settings.modules.iter();
        let mut sources = modules.map(|(path, source)| (path.clone(), source.as_str())).collect();
        collect_sources(&SOURCES, &mut sources);
        let library = takeback_snapshot::SHARED_OBJECT;
        let settings = takeback_wire::encode(
            &json!({"sources": sources, "preload": context.settings.preload}),
            library.len(),
        );
        // If Python has died already, its last words below say more than this error would.
        let _ = kernel.ends.send(&[&settings.unwrap_or_default(), library].concat(), None).await;
        let _vigil = context.watchdog.vigil();
        let after = context.settings.preload_timeout;
        let Ok(message) = clock::timeout(after, kernel.next_message()).await else {
            return Err(Refusal::StartTimedOut { module: kernel.ends.importing.take(), after });
        };
        let (printed, _) = output.finish();
        match message {
            Some((Message::Ready(ready), _)) => Ok((kernel, ready)),
            _ => {
                let failure = kernel.died(kernel.death(), None).into();
                Err(Refusal::PythonNotStarted { python: python.to_string(), failure, printed })
            }
        }
    }

    pub(super) async fn wake(
        context: &Context,
        frozen: &Frozen,
        mut greeting: Greeting,
        output: Rc<Collector>,
    ) -> Result<(Self, Woke), SnapshotError> {
        for _ in 0..3 {
            let ([control, their_control], [reader, writer]) = plumbing()?;
            let before = Instant::now();
            let pid =
                frozen.wake(greeting.purpose, [their_control.as_fd(), writer.as_fd()]).await?;
            drop((their_control, writer));
            let process = context.processes.track_kernel(pid, before);
            let mut kernel = Self::adopt(context, process, control, reader, output.clone())?;
            let Greeting { seed, list_names, crashed_thread, .. } = greeting;
            let message =
                json!({"seed": seed, "list_names": list_names, "crashed_thread": crashed_thread});
            let probe = async {
                // If it has died already, its last words are still wanted.
                let _ = kernel.send(&message, None).await;
                kernel.next_message().await
            };
            match clock::timeout(WAKE_DEADLINE, probe).await {
                Ok(Some((Message::Woke(woke), _))) => return Ok((kernel, woke)),
                Ok(_) => greeting.crashed_thread = kernel.crashed_thread(),
                Err(_) => return Err(SnapshotError::CloneDidNotAnswer),
            }
            if greeting.crashed_thread.is_none() {
                break;
            }
        }
        Err(SnapshotError::CloneDied)
    }

    pub(super) fn pid(&self) -> i32 {
        self.process.pid
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.is_ended && self.process.status().is_none()
    }

    /// Kills it and its subprocesses. Returns their names, and something to wait for its exit with.
    pub(super) fn end(&mut self, with_daemons: bool) -> (Vec<String>, Rc<Tracked>) {
        self.is_ended = true;
        let names = self.processes.end_family(&self.process, with_daemons);
        self.ends.drain();
        (names, self.process.clone())
    }

    fn start_python(context: &Context, output: Rc<Collector>) -> io::Result<Self> {
        let ([control, their_control], [reader, writer]) = plumbing()?;
        let settings = &context.settings;
        let before = Instant::now();
        // The control socket goes in as standard input, and `boot.py` moves it.
        let child = Command::new(&settings.python)
            .args(["-u", "-c", BOOT])
            .env_clear()
            .env("PYTHONUNBUFFERED", "1")
            // `malloc` then asks for huge pages, of which a snapshot is far quicker.
            .env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
            .envs(&settings.environment)
            .current_dir(&settings.workspace)
            .stdin(Stdio::from(their_control))
            .stdout(Stdio::from(writer.try_clone()?))
            .stderr(Stdio::from(writer))
            .spawn()?;
        Self::adopt(
            context,
            context.processes.track_kernel(child.id() as i32, before),
            control,
            reader,
            output,
        )
    }

    fn adopt(
        context: &Context,
        process: Rc<Tracked>,
        control: OwnedFd,
        reader: OwnedFd,
        output: Rc<Collector>,
    ) -> io::Result<Self> {
        // Should the system run out of memory, a cell is the cheapest thing to lose.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", process.pid), "1000");
        let (ends, messages) = Ends::new(control, reader, output)?;
        let reader = tokio::task::spawn_local(ends.clone().follow());
        let processes = context.processes.clone();
        Ok(Self { process, processes, ends, reader, messages, is_ended: false })
    }

    async fn send(&self, command: &Value, descriptor: Option<OwnedFd>) -> io::Result<()> {
        self.ends.send(&takeback_wire::encode(command, 0)?, descriptor).await
    }

    /// None once the process has ended.
    async fn next_message(&mut self) -> Option<(Message, Vec<u8>)> {
        tokio::select! {
            biased;
            message = self.messages.recv() => message,
            () = self.process.exit() => {
                self.ends.drain();
                self.messages.try_recv().ok()
            }
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if !self.is_ended {
            self.end(false);
        }
        self.reader.abort();
    }
}

pub(super) fn call_command(function: &str, arguments: &Value) -> Value {
    json!({"do": "call", "function": function, "arguments": arguments})
}

/// A control socket and an output pipe, our end of each first.
fn plumbing() -> io::Result<([OwnedFd; 2], [OwnedFd; 2])> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    Ok(([ours.into(), theirs.into()], rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?.into()))
}

fn collect_sources(folder: &'static Dir, sources: &mut BTreeMap<String, &str>) {
    let files =
        folder.files().filter(|file| file.path().extension().is_some_and(|end| end == "py"));
    sources.extend(files.filter_map(|file| {
        Some((format!("takeback_kernel/{}", file.path().display()), file.contents_utf8()?))
    }));
    folder.dirs().for_each(|inner| collect_sources(inner, sources));
}
