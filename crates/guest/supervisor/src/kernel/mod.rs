//! One Python process: starting or waking it, and talking to it.

mod blame;
mod ending;
mod ends;
mod inside;
mod pieces;
mod protocol;
mod run;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::rc::Rc;
use std::time::{Duration, Instant};

use include_dir::{Dir, include_dir};
use rustix::pipe::PipeFlags;
use serde::Serialize;
use takeback_snapshot::protocol::Wake;
use takeback_wire::{Access, Refusal, SnapshotError, clock};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

pub(super) use self::blame::Blame;
pub(super) use self::ending::Ending;
use self::ends::Ends;
pub(super) use self::inside::BusyKernel;
pub(super) use self::protocol::{Command, Done, Ready, VERSION, Woke};
use self::protocol::{Greeting, Message};
pub(super) use self::run::{GRACE, Grace};
use super::context::Context;
use super::frozen::Frozen;
use super::output::Collector;
use super::processes::{Processes, Tracked};

/// Python that has not answered by now is taken to be kept from it, and not just slow.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

const BOOT: &str = include_str!("../../python/boot.py");
static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/takeback_kernel");

const START_DEADLINE: Duration = Duration::from_secs(120);
/// Each after the first stops a thread that brought the one before it down.
const MAX_WAKES: usize = 5;

/// The process is killed when this is dropped, with all that it started.
pub(super) struct Kernel {
    process: Rc<Tracked>,
    processes: Rc<Processes>,
    ends: Rc<Ends>,
    reader: JoinHandle<()>,
    messages: mpsc::Receiver<(Message, Vec<u8>)>,
    is_ended: bool,
    /// Its count of writes at its latest snapshot, if it has work in the background.
    writes: Option<u64>,
}

/// How to wake a clone.
#[derive(Clone, Copy)]
pub(super) struct WakeOptions {
    pub wake: Wake,
    pub seed: Option<u64>,
    pub list_names: bool,
}

impl WakeOptions {
    pub(super) fn new(wake: Wake, seed: Option<u64>) -> Self {
        Self { wake, seed, list_names: false }
    }
}

impl Kernel {
    /// Starts Python afresh.
    pub(super) async fn spawn(
        context: &Context,
        output: Rc<Collector>,
    ) -> Result<(Self, Ready), Refusal> {
        let python = context.settings.python.display();
        context.watchdog.wait_for_room().await;
        let mut kernel = Self::start_python(context, output.clone())
            .map_err(|error| Refusal::io(Access::Run, &python, &error))?;
        let (settings, mut sources) = (&context.settings, BTreeMap::new());
        collect_sources(&SOURCES, &mut sources);
        let library = takeback_snapshot::SHARED_OBJECT;
        let sources = takeback_wire::encode(&sources, library.len()).unwrap_or_default();
        let _watch = context.watchdog.watch(kernel.pid());
        let (mut module, mut after) = (None, settings.preload_timeout.max(START_DEADLINE));
        // If Python has died already, its last words below say more than these errors would.
        let _ = clock::timeout(after, async {
            kernel.ends.send(&[&sources, library].concat(), None).await?;
            kernel.send(&Command::Load { modules: &settings.modules }, None).await?;
            kernel.send(&Command::Start { preload: &settings.preload }, None).await
        })
        .await;
        let ready = loop {
            match clock::timeout(after, kernel.next_message()).await {
                Ok(Some((Message::Importing { module: next }, _))) => {
                    (module, after) = (Some(next), settings.preload_timeout);
                }
                Ok(Some((Message::Ready(ready), _))) => break Some(ready),
                Ok(_) => break None,
                Err(_) => return Err(Refusal::StartTimedOut { module, after }),
            }
        };
        let (printed, ..) = output.finish();
        let Some(ready) = ready else {
            let failure = kernel.died(kernel.death(), None).into();
            return Err(Refusal::PythonNotStarted { python: python.to_string(), failure, printed });
        };
        Ok((kernel, ready))
    }

    /// The clone stops the work that `blame` names, and any that would keep it from answering.
    pub(super) async fn wake(
        context: &Context,
        frozen: &Frozen,
        WakeOptions { wake, seed, list_names }: WakeOptions,
        blame: &mut Blame,
        output: Rc<Collector>,
    ) -> Result<(Self, Woke), SnapshotError> {
        let woken = async {
            let ready = frozen.ready().await?;
            for _ in 0..if ready.is_busy { MAX_WAKES } else { 1 } {
                context.watchdog.wait_for_room().await;
                let ([control, their_control], [reader, writer]) = plumbing()?;
                let (request, before) = (blame.request(wake, ready.pid), Instant::now());
                let birth = context.processes.expect_birth();
                let pid = frozen.wake(&request, [their_control.as_fd(), writer.as_fd()]).await?;
                drop((their_control, writer));
                let process = context.processes.track_kernel(pid, before);
                drop(birth);
                let mut kernel = Self::adopt(context, process, control, reader, output.clone())?;
                let (stack, is_background) = (&blame.stack, blame.is_background);
                match kernel.greet(&Greeting { seed, list_names, stack, is_background }).await? {
                    Some(woke) => {
                        if frozen.is_resumed() {
                            let modules = &context.settings.modules;
                            kernel.send(&Command::Load { modules }, None).await?;
                        }
                        return Ok((kernel, woke));
                    }
                    None => blame.accuse(&kernel, true),
                }
            }
            Err(SnapshotError::CloneDied)
        };
        let woken: Result<(Self, Woke), _> = woken.await;
        blame.close(woken.as_ref().is_ok_and(|(_, woke)| woke.is_explained));
        woken
    }

    pub(super) fn pid(&self) -> i32 {
        self.process.pid
    }

    /// Has the watchdog end it first when memory runs short, whichever process has grown.
    pub(super) fn make_expendable(&self) {
        self.process.is_expendable.set(true);
    }

    /// One that the watchdog has ended may take a while to exit, and must be given no cell.
    pub(super) fn is_alive(&self) -> bool {
        !self.is_ended && self.process.status().is_none() && self.process.verdict.get().is_none()
    }

    /// Kills it and its subprocesses. Returns their names, and something to wait for its exit with.
    pub(super) fn end(&mut self, with_daemons: bool) -> (Vec<String>, Rc<Tracked>) {
        self.is_ended = true;
        let mut names = self.processes.end_family(&self.process, with_daemons);
        // A snapshot that has not reported looks like a subprocess.
        names.retain(|name| name != "takeback-frozen");
        self.ends.drain();
        (names, self.process.clone())
    }

    fn start_python(context: &Context, output: Rc<Collector>) -> io::Result<Self> {
        let ([control, their_control], [reader, writer]) = plumbing()?;
        let settings = &context.settings;
        let before = Instant::now();
        // The control socket goes in as standard input, and `boot.py` moves it.
        let child = crate::enter::confine(std::process::Command::new(&settings.python))?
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
        Ok(Self { process, processes, ends, reader, messages, is_ended: false, writes: None })
    }

    /// None if it has died, or if a thread keeps it from answering.
    async fn greet(&mut self, greeting: &Greeting<'_>) -> Result<Option<Woke>, SnapshotError> {
        // If it has died already, its last words are still wanted.
        let _ = self.send(greeting, None).await;
        for _ in 0..4 {
            match clock::timeout(PATIENCE, self.next_message()).await {
                Ok(Some((Message::Woke(woke), _))) if (1..=VERSION).contains(&woke.version) => {
                    self.note_background(woke.writes);
                    return Ok(Some(woke));
                }
                Ok(Some((Message::Woke(Woke { version: theirs, .. }), _))) => {
                    return Err(SnapshotError::OtherVersion { theirs, ours: VERSION });
                }
                Ok(_) => return Ok(None),
                Err(_) if self.find_blockers(false).await && self.messages.is_empty() => {
                    return Ok(None);
                }
                Err(_) => self.clear_suspects(),
            }
        }
        Err(SnapshotError::CloneDidNotAnswer)
    }

    async fn send(&self, message: &impl Serialize, descriptor: Option<OwnedFd>) -> io::Result<()> {
        self.ends.send(&takeback_wire::encode(message, 0)?, descriptor).await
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
