//! Saves a whole session as pieces that the host keeps, and resumes one from them.

mod host;
mod manifest;
mod resume;
mod save;

use std::path::Path;
use std::rc::{Rc, Weak};

use takeback_files::archive::Cache;
use takeback_wire::saved::Resume;
use takeback_wire::{Channel, Settings};
use tokio::sync::Mutex;

use self::host::Host;
pub use self::manifest::{MANIFEST_SAMPLES, read_manifest};
use crate::branch::Branch;
use crate::frozen::Frozen;
use crate::sandbox::Sandbox;
use crate::stored::Image;

const USUAL_PIPE_BYTES: usize = 64 << 10;
const WIDE_PIPE_BYTES: usize = 512 << 10;

/// Does one save or resume at a time.
#[derive(Default)]
pub(crate) struct Saver(Mutex<Earlier>);

/// What need not be read again, if the host still has its pieces.
#[derive(Default)]
struct Earlier {
    images: Vec<(Weak<Frozen>, Rc<Image>)>,
    /// The trunk's variables, and the snapshot that they were found in.
    variables: (Weak<Frozen>, Vec<String>),
    packages: Cache,
    home: Cache,
    workspace: Cache,
    past: Cache,
}

impl Saver {
    pub(crate) async fn save(&self, sandbox: &Sandbox, workspace: bool, channel: Channel) {
        let (earlier, mut host) = (&mut *self.0.lock().await, Host::new(channel, sandbox));
        let summary = save::save(sandbox, workspace, earlier, &mut host).await;
        host.answer(summary).await;
    }

    pub(crate) async fn resume(&self, sandbox: &Sandbox, request: Resume, channel: Channel) {
        let (earlier, mut host) = (&mut *self.0.lock().await, Host::new(channel, sandbox));
        let resume = async |trunk: &mut Branch| {
            resume::resume(sandbox, trunk, request, earlier, &mut host).await
        };
        // A wider pipe takes far fewer switches between processes. Each user has only so much of
        // them, so it is not kept.
        let set_width = |bytes| rustix::pipe::fcntl_setpipe_size(rustix::stdio::stdin(), bytes);
        let _ = set_width(WIDE_PIPE_BYTES);
        let resumed = sandbox.while_unused(resume).await;
        let _ = set_width(USUAL_PIPE_BYTES);
        host.answer(resumed).await;
    }
}

/// The virtual environment that cells install packages into.
fn layer(settings: &Settings) -> &Path {
    settings.python.ancestors().nth(2).unwrap_or(&settings.python)
}

/// For work that blocks, and whose panic is ours.
async fn on_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
}
