//! Saves the last finished state of each branch, while cells go on.

use std::mem;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::Serialize;
use serde_json::json;
use takeback_files::archive::{self, Cache, Cut};
use takeback_snapshot::protocol::Wake;
use takeback_wire::saved::{LeftOut, SaveError, Summary, Unfinished};
use takeback_wire::{Access, Digest, ImageError, Node, Refusal, SnapshotError, TRUNK};
use tokio::sync::mpsc;

use super::host::Host;
use super::manifest::{self, Blob, FORMAT, Manifest, Root, Step};
use super::{Earlier, layer};
use crate::context::Context;
use crate::frozen::Frozen;
use crate::image::{self, Piece};
use crate::kernel::{Blame, Command, Kernel, PATIENCE, WakeOptions};
use crate::sandbox::{Captured, Sandbox};
use crate::state::State;
use crate::stored::{Image, QUEUED_PIECES, Stored};

/// A save pins no snapshot, so that it costs no cell its memory. It starts again if one is dropped.
const MAX_ATTEMPTS: usize = 3;
const SPARE_TASKS: u64 = 16;
const MAX_LISTED_PATHS: usize = 5;

pub(super) async fn save(
    sandbox: &Sandbox,
    workspace: bool,
    earlier: &mut Earlier,
    host: &mut Host<'_>,
) -> Result<Summary, Refusal> {
    for _ in 0..MAX_ATTEMPTS {
        earlier.images.retain(|(frozen, _)| frozen.strong_count() > 0);
        let (context, images, left_out) = (&*sandbox.context, Vec::new(), Vec::new());
        let save = Save { context, earlier, host, images, left_out, unreadable: Vec::new() };
        match save.run(sandbox, workspace).await {
            Err(Refusal::Save(SaveError::SnapshotDropped)) => {}
            done => return done,
        }
    }
    Err(SaveError::SnapshotDropped.into())
}

struct Save<'a, 'host> {
    context: &'a Context,
    earlier: &'a mut Earlier,
    host: &'a mut Host<'host>,
    /// Those that are in the save so far.
    images: Vec<(Rc<Image>, manifest::Image)>,
    left_out: Vec<LeftOut>,
    unreadable: Vec<PathBuf>,
}

impl Save<'_, '_> {
    async fn run(mut self, sandbox: &Sandbox, with_workspace: bool) -> Result<Summary, Refusal> {
        let (context, settings) = (self.context, &self.context.settings);
        let captured = sandbox.capture().await;
        let branches =
            captured.iter().filter_map(|it| Some((it.kept.author, it.files.clone()?))).collect();
        let cut =
            Cut { point: context.files.now().await, history: context.files.history(), branches };
        let trunk = captured.first().filter(|first| first.number == TRUNK);
        let present = trunk.ok_or(Refusal::UnknownBranch)?.kept.present.clone();
        let states = captured.iter().flat_map(|branch| branch.kept.states());
        let steps = context.tree.leading_to(states.map(|state| state.id));
        let own_steps = context.tree.leading_to([present.id]).into_iter();
        let (cells, failed): (Vec<_>, Vec<_>) =
            own_steps.filter_map(|node| Some((node.code?, node.failed))).unzip();

        let (packages, _) = self.folder(layer(settings), None, |it| &mut it.packages).await?;
        let (home, _) = self.folder(&settings.home, None, |it| &mut it.home).await?;
        let (mut workspace, mut has_workspace) = (None, false);
        if with_workspace {
            let saved = self.folder(&settings.workspace, Some(cut.clone()), |it| &mut it.workspace);
            let (blob, is_empty) = saved.await?;
            (workspace, has_workspace) = (Some(blob), !is_empty);
        }
        let past = self.past(cut, &captured).await?;
        if let count @ 1.. = self.unreadable.len() {
            let paths = self.unreadable.iter().take(MAX_LISTED_PATHS);
            let paths = paths.map(|path| path.display().to_string()).collect();
            self.left_out.push(LeftOut::Files { paths, count });
        }

        let (branches, no_process) = match self.branches(&captured).await {
            Ok(branches) => (branches, None),
            Err(refusal) => (Vec::new(), Some(lasting_cause(refusal)?)),
        };
        let variables = self.variables(&present).await;
        let numbers = branches.iter().skip(1).map(|branch| branch.number).collect();
        let named = branches.iter().take(1).flat_map(|trunk| &trunk.named);
        let snapshots = named.map(|(name, _)| name.clone()).collect();
        let unfinished = captured.iter().filter_map(|it| unfinished(it, &branches)).collect();
        let manifest = Manifest {
            python_version: sandbox.started.borrow().python_version.clone(),
            layer: layer(settings).to_owned(),
            packages,
            home,
            workspace,
            past,
            images: mem::take(&mut self.images).into_iter().map(|(_, image)| image).collect(),
            branches,
            last_branch: sandbox.last_branch.get(),
            steps: steps.into_iter().map(step).collect(),
            next_id: context.tree.new_id(),
            variables,
            unfinished,
            left_out: mem::take(&mut self.left_out),
        };
        let root = Root { format: FORMAT, manifest: self.document(&manifest).await? };
        let &[root] = &self.document(&root).await?[..] else { return Err(Refusal::AnswerTooLarge) };
        let Manifest { variables, unfinished, left_out, .. } = manifest;
        Ok(Summary {
            root,
            state: present.id,
            cells,
            failed_cells: (0..failed.len()).filter(|&index| failed[index]).collect(),
            unfinished: unfinished.into_iter().find(|(branch, _)| *branch == TRUNK).unzip().1,
            variables,
            snapshots,
            branches: numbers,
            has_workspace,
            no_process,
            left_out,
        })
    }

    /// Also says whether it is empty.
    async fn folder(
        &mut self,
        folder: &Path,
        cut: Option<Cut>,
        cache_in: fn(&mut Earlier) -> &mut Cache,
    ) -> Result<(Blob, bool), Refusal> {
        let (mut cache, path) = (mem::take(cache_in(self.earlier)), folder.to_owned());
        let processes = self.context.files.lister_of_processes();
        let packing = self.host.serve(move |sink| {
            let packed = archive::pack(&path, cut.as_ref(), &processes, &mut cache, sink);
            let encoded = packed.and_then(|packed| {
                let bytes = serde_json::to_vec(&packed.archive)?;
                Ok((bytes, packed.archive.is_empty(), packed.unreadable))
            });
            (encoded, cache)
        });
        let ((encoded, cache), served) = packing.await;
        *cache_in(self.earlier) = cache;
        served?;
        let (bytes, is_empty, unreadable) =
            encoded.map_err(|error| Refusal::io(Access::Read, folder.display(), &error))?;
        self.unreadable.extend(unreadable.iter().map(|path| folder.join(path)));
        Ok((self.host.put_blob(&bytes).await?, is_empty))
    }

    async fn past(&mut self, cut: Cut, captured: &[Captured]) -> Result<Option<Blob>, Refusal> {
        let named = captured.iter().flat_map(|branch| &branch.kept.named);
        let points: Vec<_> = named.filter_map(|(_, named)| named.state.files.clone()).collect();
        if points.is_empty() {
            return Ok(None);
        }
        let mut cache = mem::take(&mut self.earlier.past);
        let packing = self.host.serve(move |sink| (cut.past(&points, &mut cache, sink), cache));
        let ((past, cache), served) = packing.await;
        self.earlier.past = cache;
        served?;
        match past.map_err(|error| Refusal::io(Access::Read, "the history of /app", &error))? {
            Some(past) => self.document(&past).await.map(Some),
            None => {
                let is_wanted = self.context.settings.limits.file_history_bytes > 0;
                self.left_out.extend(is_wanted.then_some(LeftOut::FileHistory));
                Ok(None)
            }
        }
    }

    async fn branches(&mut self, captured: &[Captured]) -> Result<Vec<manifest::Branch>, Refusal> {
        self.context.require_snapshots()?;
        let mut branches = Vec::new();
        for branch in captured {
            branches.push(self.branch(branch).await?);
        }
        Ok(branches)
    }

    async fn branch(&mut self, captured: &Captured) -> Result<manifest::Branch, Refusal> {
        let Captured { number, parent, ref kept, ref subprocesses, .. } = *captured;
        let present = manifest::State { files: None, ..self.state(&kept.present, None).await? };
        let mut named = Vec::new();
        for (name, snapshot) in &kept.named {
            match self.state(&snapshot.state, snapshot.stored.as_deref()).await {
                Err(Refusal::Save(SaveError::SnapshotDropped)) => {
                    self.left_out.push(LeftOut::Snapshot { name: name.clone() });
                }
                state => named.push((name.clone(), state?)),
            }
        }
        let (author, cancelled, subprocesses) =
            (kept.author, kept.cancelled.clone(), subprocesses.clone());
        Ok(manifest::Branch { number, parent, author, present, named, cancelled, subprocesses })
    }

    async fn state(
        &mut self,
        state: &State,
        stored: Option<&Stored>,
    ) -> Result<manifest::State, Refusal> {
        let State { id, label, cells, seed, .. } = *state;
        let image = match stored {
            Some(stored) => self.stored(stored).await?,
            None => match state.snapshot().await {
                Ok((frozen, _)) => self.frozen(frozen).await?,
                Err(SnapshotError::Gone) => return Err(SaveError::SnapshotDropped.into()),
                Err(cause) => return Err(Refusal::NoSnapshot { label, cause }),
            },
        };
        let known = self.images.iter().position(|(other, _)| Rc::ptr_eq(other, &image));
        let index = known.unwrap_or(self.images.len());
        if known.is_none() {
            let manifest = self.host.put_blob(&image.manifest).await?;
            let digests: Vec<[u8; 32]> = image.pieces.iter().map(|digest| digest.0).collect();
            let pieces = self.host.put_blob(digests.as_flattened()).await?;
            self.images.push((image, manifest::Image { manifest, pieces }));
        }
        let files = state.files.as_ref().map(|point| point.tick());
        Ok(manifest::State { id, label, cells, seed, image: index, files })
    }

    async fn frozen(&mut self, frozen: &Rc<Frozen>) -> Result<Rc<Image>, Refusal> {
        let mut earlier = self.earlier.images.iter().rev();
        let known = earlier.find(|(other, _)| other.as_ptr() == Rc::as_ptr(frozen));
        if let Some((_, image)) = known
            && self.host.missing(&image.pieces).await?.is_empty()
        {
            return Ok(image.clone());
        }
        let (sender, pieces) = mpsc::channel(QUEUED_PIECES);
        let (manifest, pieces) =
            tokio::join!(image::save(self.context, frozen, sender), self.host.put_all(pieces));
        let pieces = pieces?;
        let manifest = manifest.map_err(|error| match frozen.may_wake() {
            true => Refusal::Image(error),
            false => SaveError::SnapshotDropped.into(),
        })?;
        let image = Rc::new(Image { manifest, pieces });
        self.earlier.images.push((Rc::downgrade(frozen), image.clone()));
        Ok(image)
    }

    async fn stored(&mut self, stored: &Stored) -> Result<Rc<Image>, Refusal> {
        let missing: Vec<Digest> =
            self.host.missing(&stored.image.pieces).await?.into_iter().collect();
        for batch in missing.chunks(QUEUED_PIECES / 2) {
            let read = |&digest| Ok(Piece { digest, bytes: stored.spool.read(&digest)? });
            self.host.put(batch.iter().map(read).collect::<Result<_, Refusal>>()?).await?;
        }
        Ok(stored.image.clone())
    }

    /// Where they cannot be listed now, those of the last save will do.
    async fn variables(&mut self, state: &State) -> Vec<String> {
        if let Some(frozen) = &state.frozen
            && self.earlier.variables.0.as_ptr() != Rc::as_ptr(frozen)
            && let Some(names) = list_variables(self.context, frozen).await
        {
            self.earlier.variables = (Rc::downgrade(frozen), names);
        }
        self.earlier.variables.1.clone()
    }

    async fn document(&mut self, document: &impl Serialize) -> Result<Blob, Refusal> {
        let bytes = serde_json::to_vec(document).map_err(|_| Refusal::AnswerTooLarge)?;
        self.host.put_blob(&bytes).await
    }
}

/// It names the state in which the cell stopped only if that is in the save.
fn unfinished(captured: &Captured, saved: &[manifest::Branch]) -> Option<(u32, Unfinished)> {
    let mut cell = captured.kept.unfinished.clone()?;
    let branch = saved.iter().find(|branch| branch.number == captured.number);
    let is_saved = |name: &String| {
        captured.kept.cancelled.as_ref() == Some(name)
            && branch.is_some_and(|branch| branch.named.iter().any(|(other, _)| other == name))
    };
    cell.snapshot = cell.snapshot.filter(is_saved);
    Some((captured.number, cell))
}

/// Where another try would do no better, the files and the cells' text are saved all the same.
fn lasting_cause(refusal: Refusal) -> Result<SnapshotError, Refusal> {
    match refusal {
        Refusal::SnapshotsOff(cause)
        | Refusal::Image(ImageError::Snapshot(cause @ SnapshotError::Unsupported)) => Ok(cause),
        Refusal::Image(ImageError::MapsDevice { path }) => Ok(SnapshotError::MapsDevice { path }),
        other => Err(other),
    }
}

/// Asks a throw-away copy, unless its threads could push a cell past the limit of processes.
async fn list_variables(context: &Context, frozen: &Frozen) -> Option<Vec<String>> {
    let tasks: u64 = context.processes.running().iter().map(|each| each.tasks).sum();
    if tasks * 2 + SPARE_TASKS > context.settings.limits.processes.into() {
        return None;
    }
    let (options, mut blame) = (WakeOptions::new(Wake::Look, None), Blame::default());
    let woken = Kernel::wake(context, frozen, options, &mut blame, context.new_collector());
    let (mut copy, _) = woken.await.ok()?;
    copy.make_expendable();
    let command =
        Command::Call { function: "variables.saved_names", arguments: &json!({}), in_fork: false };
    let done = copy.run(&command, None, Some(PATIENCE), None).await.into_done()?;
    serde_json::from_value(done.value).ok()
}

fn step(Node { state, parent, label, branch, code, failed, duration, .. }: Node) -> Step {
    Step { state, parent, label, branch, code, failed, duration }
}
