//! Saves a snapshot as an image, and resumes an image as a snapshot.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;

pub(crate) use takeback_image::Piece;
use takeback_image::{Folders, Image, Restorer, Surroundings};
use takeback_wire::{Digest, ImageError, ImageStep, Settings, SnapshotError};
use tokio::sync::{mpsc, oneshot};

use crate::context::Context;
use crate::frozen::Frozen;

/// Enough to give way to a cell, and too little to starve on a busy machine.
const SAVING_NICENESS: i32 = 5;
const MAX_STARTS: usize = 5;

/// An image that can resume here.
pub(crate) struct Plan(Arc<takeback_image::Plan>);

/// Returns the manifest. Each piece that it names has gone to `pieces`, once.
pub(crate) async fn save(
    context: &Context,
    frozen: &Frozen,
    pieces: mpsc::Sender<Piece>,
) -> Result<Vec<u8>, ImageError> {
    let (ours, theirs) = UnixStream::pair()?;
    let _ = rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4 << 20);
    let birth = context.processes.expect_birth();
    let pid = frozen.export(theirs.as_fd()).await?;
    drop(theirs);
    let _clone = context.freezer.stand_in(pid)?;
    drop(birth);
    let here = surroundings(&context.settings);
    on_a_thread(move || {
        for process in [None, rustix::process::Pid::from_raw(pid)] {
            // On Linux, no id means this thread alone.
            let _ = rustix::process::setpriority_process(process, SAVING_NICENESS);
        }
        let mut sink = |piece| pieces.blocking_send(piece).is_ok();
        takeback_image::save(pid, ours, here, &mut sink)?.encode()
    })
    .await
}

/// Changes nothing. The session's files should be back by now, as libraries are among them.
pub(crate) async fn plan(
    context: &Context,
    manifest: Vec<u8>,
    limit: u64,
) -> Result<Plan, ImageError> {
    if takeback_snapshot::restorer().is_empty() {
        return Err(SnapshotError::Unsupported.into());
    }
    let here = surroundings(&context.settings);
    let plan =
        on_a_thread(move || takeback_image::Plan::new(Image::decode(&manifest)?, here, limit));
    Ok(Plan(Arc::new(plan.await?)))
}

impl Plan {
    /// In the order in which [`Self::resume`] takes them. One may come several times.
    pub(crate) fn wanted(&self) -> Vec<Digest> {
        self.0.wanted()
    }

    pub(crate) async fn resume(
        self,
        context: &Context,
        mut pieces: mpsc::Receiver<Vec<u8>>,
    ) -> Result<Rc<Frozen>, ImageError> {
        let program = Restorer::program(&self.0)?;
        for _ in 0..MAX_STARTS {
            context.watchdog.wait_for_room().await;
            let (pid, socket) = start(&program, &context.settings).map_err(|error| {
                ImageError::Refused { step: ImageStep::Start, error: error.to_string() }
            })?;
            let stand_in = context.freezer.stand_in(pid)?;
            let _kept = stand_in.pin();
            let plan = self.0.clone();
            let Some(restorer) = on_a_thread(move || Restorer::prepare(&plan, pid, socket)).await?
            else {
                continue;
            };
            let ((frozen, channel), plan) = (context.freezer.prepare()?, self.0);
            let _kept_too = frozen.pin();
            frozen.mark_resumed();
            on_a_thread(move || {
                let mut source = || pieces.blocking_recv();
                takeback_image::resume(&plan, restorer, channel.as_fd(), &mut source)
            })
            .await?;
            // Or its memory would count twice.
            drop(stand_in);
            return match frozen.ready().await.map(drop) {
                Ok(()) => Ok(frozen),
                Err(_) => Err(ImageError::ProcessEnded),
            };
        }
        Err(ImageError::AddressesInUse)
    }
}

/// The restorer exits when its socket closes, and is waited for with our other children.
fn start(program: &File, settings: &Settings) -> io::Result<(i32, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let child =
        crate::enter::confine(Command::new(format!("/proc/self/fd/{}", program.as_raw_fd())))?
            .env_clear()
            .current_dir(&settings.workspace)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
    let _ = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000");
    Ok((child.id() as i32, ours))
}

fn surroundings(settings: &Settings) -> Surroundings {
    // As /proc shows them.
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let packages = real(settings.python.ancestors().nth(2).unwrap_or(&settings.python));
    // Without namespaces, a sandbox's folders lie side by side.
    let own = |name: &str, otherwise: &str| -> PathBuf {
        let beside = Some(real(&settings.home).with_file_name(name)).filter(|path| path.is_dir());
        let is_in_place = settings.home.parent() == settings.python.ancestors().nth(3);
        beside.filter(|_| is_in_place).unwrap_or_else(|| otherwise.into())
    };
    let folders = Folders {
        workspace: real(&settings.workspace),
        home: real(&settings.home),
        packages,
        temporary: own("tmp", "/tmp"),
        shared_memory: own("shm", "/dev/shm"),
        binds: settings.binds.iter().map(|path| real(path)).collect(),
    };
    let environment = settings.environment.clone();
    Surroundings { commands: crate::kernel::VERSION, folders, environment }
}

/// Not the runtime's pool: the work may lower its thread's priority, which cannot be raised again.
async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ImageError> + Send + 'static,
) -> Result<T, ImageError> {
    let (sender, result) = oneshot::channel();
    std::thread::Builder::new()
        .name("image".to_owned())
        .spawn(move || drop(sender.send(work())))?;
    result.await.unwrap_or(Err(ImageError::Interrupted))
}
