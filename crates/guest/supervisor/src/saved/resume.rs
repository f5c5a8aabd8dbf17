//! Makes a sandbox that has done no work into the one that was saved.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::{fs, iter, mem};

use takeback_files::archive::{self, Archive, Existing, NextPiece, Past};
use takeback_snapshot::protocol::Wake;
use takeback_wire::saved::{Resume, Resumed, ResumedBranch, SaveError};
use takeback_wire::{Access, Digest, Label, Loss, Node, Refusal, Started, TRUNK};
use tokio::sync::mpsc;

use super::host::Host;
use super::manifest::{self, Manifest, Root, Step};
use super::{Earlier, layer, on_thread};
use crate::branch::{Branch, Kept, Named};
use crate::context::Context;
use crate::files::FilePoint;
use crate::frozen::{Frozen, Pin};
use crate::sandbox::Sandbox;
use crate::state::State;
use crate::stored::{self, Image, QUEUED_PIECES, Spool, Stored};

const MAX_SCRIPT_BYTES: u64 = 1 << 20;

pub(super) async fn resume(
    sandbox: &Sandbox,
    trunk: &mut Branch,
    request: Resume,
    earlier: &mut Earlier,
    host: &mut Host<'_>,
) -> Result<Resumed, Refusal> {
    let context = &sandbox.context;
    let root: Root = host.get_document(&[request.root]).await?;
    let mut manifest: Manifest = host.get_document(&root.manifest).await?;
    if request.process {
        if manifest.branches.is_empty() {
            return Err(SaveError::NoProcess.into());
        }
        context.require_snapshots()?;
    }
    // Before any process: it finds its libraries and its open files there.
    restore_folders(context, &manifest, request.workspace, host).await?;
    let left_out = mem::take(&mut manifest.left_out);
    let mut unfinished = mem::take(&mut manifest.unfinished);
    if !request.process {
        unfinished.iter_mut().for_each(|(_, cell)| cell.snapshot = None);
        if trunk.pid().is_none() {
            let started = trunk.start_python().await?;
            sandbox.started.replace(started);
        }
        let started = sandbox.started.borrow().clone();
        let (label, (snapshots, losses, variables)) = (Label::CleanStart, Default::default());
        let branches = vec![ResumedBranch { branch: TRUNK, label, snapshots, losses }];
        return Ok(Resumed { started, branches, variables, unfinished, left_out });
    }

    let points = restore_past(context, &manifest, host).await?;
    let images = restore_images(context, &manifest, earlier, host).await?;
    context.tree.replace(mem::take(&mut manifest.steps).into_iter().map(node), manifest.next_id);
    let state = |saved: &manifest::State| {
        let manifest::State { id, label, cells, seed, image, files } = *saved;
        let frozen = images.in_memory.get(&image).map(|(frozen, _)| frozen.clone());
        let files = files.and_then(|tick| points.get(&tick).cloned());
        State { id, label, cells, frozen, seed, files }
    };
    let named = |(name, saved): &(String, manifest::State)| {
        let (mut state, stored) = (state(saved), images.on_disk.get(&saved.image).cloned());
        state.frozen.take_if(|_| stored.is_some());
        (name.clone(), Named::pinned(state, stored))
    };
    let wake = if request.is_trial { Wake::Look } else { Wake::Replace };
    let (mut branches, mut reports) = (Vec::new(), Vec::new());
    for saved in &manifest.branches {
        let (present, named) = (state(&saved.present), saved.named.iter().map(named));
        let kept = Kept {
            author: saved.author,
            present,
            named: named.collect(),
            cancelled: saved.cancelled.clone(),
            unfinished: unfinished
                .iter()
                .find(|(branch, _)| *branch == saved.number)
                .cloned()
                .unzip()
                .1,
        };
        let (branch, mut losses) = Branch::resume(context.clone(), kept, wake).await?;
        if !saved.subprocesses.is_empty() {
            losses.insert(0, Loss::SubprocessesEnded { names: saved.subprocesses.clone() });
        }
        let snapshots = saved.named.iter().map(|(name, _)| name.clone()).collect();
        let label = saved.present.label;
        reports.push(ResumedBranch { branch: saved.number, label, snapshots, losses });
        branches.extend((!request.is_trial).then_some((saved.number, saved.parent, branch)));
    }

    let Manifest { python_version, variables, last_branch, .. } = manifest;
    let present = earlier.images.first().map(|(frozen, _)| frozen.clone());
    earlier.variables = (present.unwrap_or_default(), variables.clone());
    let started = Started { python_version, ..Started::default() };
    sandbox.started.replace(started.clone());
    sandbox.last_branch.set(last_branch);
    sandbox.replace_branches(branches);
    Ok(Resumed { started, branches: reports, variables, unfinished, left_out })
}

/// Where each image has been put, by its index.
#[derive(Default)]
struct Images {
    in_memory: HashMap<usize, (Rc<Frozen>, Pin)>,
    on_disk: HashMap<usize, Rc<Stored>>,
}

async fn restore_folders(
    context: &Context,
    manifest: &Manifest,
    with_workspace: bool,
    host: &mut Host<'_>,
) -> Result<(), Refusal> {
    let settings = &context.settings;
    let workspace = manifest.workspace.as_ref().filter(|_| with_workspace);
    // What a new layer holds leads to today's interpreter and environment.
    let folders = [
        (layer(settings), Some(&manifest.packages), Existing::Keep),
        (&*settings.home, Some(&manifest.home), Existing::Replace),
        (&*settings.workspace, workspace, Existing::Keep),
    ];
    for (folder, blob, existing) in folders {
        let Some(blob) = blob else { continue };
        let (saved, path) = (host.get_document::<Archive>(blob).await?, folder.to_owned());
        let wanted = saved.wanted();
        let unpack = move |next: NextPiece| archive::unpack(&path, &saved, existing, next);
        feed(host, &wanted, folder, unpack).await?;
    }
    let today = layer(settings);
    if manifest.layer != today {
        let moved = repoint_commands(&manifest.layer, today);
        moved.map_err(|error| Refusal::io(Access::Write, today.display(), &error))?;
    }
    Ok(())
}

/// An installed command starts with the path of its interpreter.
fn repoint_commands(old: &Path, new: &Path) -> io::Result<()> {
    let [from, to] = [old, new].map(|layer| layer.join("bin/python").display().to_string());
    for entry in fs::read_dir(new.join("bin"))? {
        let entry = entry?;
        if entry.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_SCRIPT_BYTES)
            && let Ok(script) = fs::read_to_string(entry.path())
            && script.starts_with("#!")
            && script.contains(&from)
        {
            fs::write(entry.path(), script.replace(&from, &to))?;
        }
    }
    Ok(())
}

/// Returns the point for each moment that a named snapshot has.
async fn restore_past(
    context: &Context,
    manifest: &Manifest,
    host: &mut Host<'_>,
) -> Result<HashMap<u64, FilePoint>, Refusal> {
    let named = manifest.branches.iter().flat_map(|branch| &branch.named);
    let ticks: Vec<u64> = named.filter_map(|(_, state)| state.files).collect();
    if ticks.is_empty() {
        return Ok(HashMap::new());
    }
    let mut points = None;
    if let Some(blob) = &manifest.past {
        let past: Past = host.get_document(blob).await?;
        let (history, wanted, ticks) = (context.files.history(), past.wanted(), ticks.clone());
        let import = move |next: NextPiece| past.import(&history, &ticks, next);
        points = feed(host, &wanted, &context.settings.workspace, import).await?;
    }
    let points = match points {
        Some(points) => points,
        None => vec![context.files.now().await; ticks.len()],
    };
    Ok(ticks.into_iter().zip(points).collect())
}

/// Those that a branch is in become processes, the trunk's first, and named ones go to the disk.
async fn restore_images(
    context: &Context,
    manifest: &Manifest,
    earlier: &mut Earlier,
    host: &mut Host<'_>,
) -> Result<Images, Refusal> {
    let mut images = Vec::new();
    for manifest::Image { manifest, pieces } in &manifest.images {
        let (manifest, digests) = (host.get_blob(manifest).await?, host.get_blob(pieces).await?);
        let pieces = digests.as_chunks().0.iter().copied().map(Digest).collect();
        images.push(Rc::new(Image { manifest, pieces }));
    }
    let presents: Vec<usize> = manifest.branches.iter().map(|it| it.present.image).collect();
    let named = manifest.branches.iter().flat_map(|branch| &branch.named);
    let mut named: BTreeSet<usize> = named.map(|(_, state)| state.image).collect();

    let (mut placed, mut spool) = (Images::default(), None);
    // One that a branch is in goes to the disk only so that it can make room for another.
    if named.iter().all(|index| presents.contains(index)) {
        named.clear();
    } else {
        for &index in &named {
            images[index].plan(context).await?;
        }
        let wanted = named.iter().flat_map(|&index| images[index].pieces.iter().copied());
        spool = Some(Rc::new(fill_spool(context, wanted.collect(), host).await?));
    }
    earlier.images.clear();
    for index in presents {
        let Entry::Vacant(place) = placed.in_memory.entry(index) else { continue };
        let plan = images[index].plan(context).await?;
        let frozen = stored::resume(context, plan, async |wanted, to| {
            host.get(wanted, spool.as_deref(), to).await
        });
        let frozen = frozen.await?;
        earlier.images.push((Rc::downgrade(&frozen), images[index].clone()));
        place.insert((frozen.clone(), frozen.pin()));
    }
    for (index, spool) in named.into_iter().zip(spool.iter().cycle()) {
        let frozen = placed.in_memory.get(&index).map(|(frozen, _)| frozen.clone());
        let stored = Stored::new(images[index].clone(), spool.clone(), frozen);
        placed.on_disk.insert(index, stored.into());
    }
    Ok(placed)
}

async fn fill_spool(
    context: &Context,
    wanted: BTreeSet<Digest>,
    host: &mut Host<'_>,
) -> Result<Spool, Refusal> {
    let (wanted, mut spool) = (Vec::from_iter(wanted), Spool::new(&context.settings.home)?);
    let ((sender, mut pieces), digests) = (mpsc::channel::<Vec<u8>>(QUEUED_PIECES), wanted.clone());
    let filling = on_thread(move || {
        for (digest, bytes) in digests.into_iter().zip(iter::from_fn(|| pieces.blocking_recv())) {
            spool.add(digest, &bytes)?;
        }
        Ok(spool)
    });
    let (got, spool) = tokio::join!(host.get(&wanted, None, sender), filling);
    got.and(spool)
}

/// Runs `work`, which writes to `folder`, on a thread that is given the `wanted` pieces.
async fn feed<T: Send + 'static>(
    host: &mut Host<'_>,
    wanted: &[Digest],
    folder: &Path,
    work: impl FnOnce(NextPiece) -> io::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    let (sender, mut pieces) = mpsc::channel(QUEUED_PIECES);
    let working = on_thread(move || {
        work(&mut || pieces.blocking_recv().ok_or_else(|| ErrorKind::UnexpectedEof.into()))
    });
    let (got, done) = tokio::join!(host.get(wanted, None, sender), working);
    got.and(done.map_err(|error| Refusal::io(Access::Write, folder.display(), &error)))
}

fn node(Step { state, parent, label, branch, code, failed, duration }: Step) -> Node {
    Node { state, parent, label, branch, job: 0, code, output: String::new(), failed, duration }
}
