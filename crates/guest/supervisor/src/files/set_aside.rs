//! The way to the folder of set-aside copies, which cells can read and cannot change.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use landlock::{
    ABI, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    path_beneath_rules,
};
use takeback_files::{SetAside, SpaceNeeded};
use takeback_shared::set_aside::lacking_space;
use takeback_wire::set_aside::{receive, send};
use takeback_wire::{CHUNK_BYTES, Header, Link, Sender, SetAsideFolder, Shortfall, StreamKind};
use tokio::runtime::Handle;

/// Call it on the main thread, before Python starts. What it returns blocks, so is for other threads.
pub(super) fn connect(folder: &SetAsideFolder, host: Link) -> io::Result<SetAside> {
    match folder {
        SetAsideFolder::Host(_) => Ok(to_host(host)),
        SetAsideFolder::Pod(folder) => to_own_thread(folder.clone()),
    }
}

/// None if the disks have room for a restore.
pub(super) fn shortfall(needed: SpaceNeeded, workspace: &Path, copies: &Path) -> Option<Shortfall> {
    let device = |path: &Path| rustix::fs::stat(path).ok().map(|found| found.st_dev);
    let lacking = |path: &Path, bytes| File::open(path).map_or(0, |at| lacking_space(at, bytes));
    let bytes = if device(workspace) == device(copies) {
        lacking(workspace, needed.in_workspace + needed.set_aside)
    } else {
        lacking(workspace, needed.in_workspace) + lacking(copies, needed.set_aside)
    };
    let largest = needed.largest.iter().map(|(size, path)| (*size, path.display().to_string()));
    (bytes > 0).then(|| Shortfall { bytes, largest: largest.collect() })
}

fn to_host(host: Link) -> SetAside {
    let runtime = Handle::current();
    Arc::new(move |originals| {
        let mut stream = runtime.block_on(host.open())?;
        runtime.block_on(Sender::new(&mut stream).send(&Header::new(StreamKind::SetAside), &[]))?;
        send(&runtime, stream, originals)
    })
}

/// Landlock binds a thread and all that it starts later, so the thread that is started first is
/// the only part of the pod that can write to the folder.
fn to_own_thread(folder: PathBuf) -> io::Result<SetAside> {
    let (streams, accepted) = mpsc::channel();
    let (runtime, home) = (Handle::current(), folder.clone());
    std::thread::Builder::new().name("set-aside".into()).spawn(move || {
        accepted.into_iter().for_each(|stream| drop(receive(&runtime, stream, &home)));
    })?;
    let others = std::fs::read_dir("/")?.flatten().map(|entry| entry.path());
    if let Err(error) =
        write_only_to(others.filter(|path| path.is_dir() && !folder.starts_with(path)))
    {
        tracing::warn!("This node has no Landlock, so cells can change set-aside copies: {error}");
    }
    let runtime = Handle::current();
    Ok(Arc::new(move |originals| {
        let (ours, theirs) = tokio::io::duplex(CHUNK_BYTES);
        streams.send(theirs).map_err(|_| io::ErrorKind::BrokenPipe)?;
        send(&runtime, ours, originals)
    }))
}

fn write_only_to(folders: impl Iterator<Item = PathBuf>) -> Result<(), RulesetError> {
    // Earlier versions let any file be emptied, and the first lets none move to another folder.
    let writing = AccessFs::from_write(ABI::V3);
    let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let rules = rules.handle_access(writing)?.create()?;
    rules.add_rules(path_beneath_rules(folders, writing))?.restrict_self().map(drop)
}
