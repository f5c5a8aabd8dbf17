//! Reads an image into a restorer, which then is the frozen process.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use serde_json::json;
use takeback_snapshot::protocol::Arrival;
use takeback_wire::ImageStep;

use crate::Result;
use crate::agent::PATIENCE;
use crate::conduit::Conduit;
use crate::files::in_memory;
use crate::format::{Area, Backing, Extent, FileKind, Target};
use crate::pieces::{self, Source};
use crate::plan::Plan;
use crate::restorer::{LENGTH, Restorer};
use crate::surroundings::Clocks;

const READ_WRITE: u64 = (libc::PROT_READ | libc::PROT_WRITE) as u64;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
/// Memory is made ready this much at a time, so that it is still in the cache when it is filled.
const STEP: u64 = 2 << 20;
const MADV_GUARD_INSTALL: u64 = 102;
const ADVICE: [(&str, i32); 4] = [
    ("hg", libc::MADV_HUGEPAGE),
    ("nh", libc::MADV_NOHUGEPAGE),
    ("wf", libc::MADV_WIPEONFORK),
    ("dd", libc::MADV_DONTDUMP),
];

/// The process then reports on `channel`, as one that has just been frozen does.
pub fn resume(
    plan: &Plan,
    mut restorer: Restorer,
    channel: BorrowedFd<'_>,
    source: Source,
) -> Result<()> {
    let (conduit, reader) = Conduit::new(PATIENCE)?;
    let pipe = restorer.socket + 1;
    restorer.give(reader.as_fd())?;
    drop(reader);
    restorer.agent.require(ImageStep::Descriptors, libc::SYS_dup3, &[0, pipe, 0]);
    restorer.agent.attempt(libc::SYS_close, &[0]);
    let mut work = Work { plan, restorer, conduit, pipe, files: Vec::new(), missing: Vec::new() };
    work.vdso(source)?;
    for file in &plan.image.files {
        work.files.push(file.write(&plan.path(&file.path), &plan.here.folders, source)?);
    }
    for (area, library, extents) in plan.areas() {
        work.area(area, library, &extents, source)?;
    }
    work.restorer.agent.attempt(libc::SYS_close, &[pipe]);
    work.descriptors(channel)?;
    work.start()
}

struct Work<'a> {
    plan: &'a Plan,
    restorer: Restorer,
    conduit: Conduit,
    /// The number of its other end, in the restorer.
    pipe: u64,
    /// The image's own files, as far as they were made anew.
    files: Vec<Option<File>>,
    /// Files that were mapped by their path, and are gone.
    missing: Vec<PathBuf>,
}

impl Work<'_> {
    fn vdso(&mut self, source: Source) -> Result<()> {
        let Some(old) = &self.plan.image.vdso else { return Ok(()) };
        let mut code = pieces::take(source, &old.code)?;
        let new = self.restorer.vdso.take();
        if new.as_ref().is_some_and(|new| new.code.0 == old.code.0) {
            return Ok(());
        }
        old.forward(&mut code, new.as_ref());
        // A thread that was inside the old code finds zeros for its data, and asks Linux instead.
        for (_, range) in &old.areas {
            self.map(range, READ_WRITE, ANONYMOUS, 0);
        }
        self.restorer.agent.write_memory(old.code.0, &code)?;
        self.protect(&old.code.range(), (libc::PROT_READ | libc::PROT_EXEC) as u64);
        Ok(())
    }

    fn area(
        &mut self,
        area: &Area,
        library: Option<&File>,
        extents: &[&Extent],
        source: Source,
    ) -> Result<()> {
        let (range, protection) = (&area.range, u64::from(area.protection));
        let flag = |name, flag| if area.has(name) { flag } else { 0 };
        let flags = flag("nr", libc::MAP_NORESERVE) | flag("gd", libc::MAP_GROWSDOWN);
        let at_first = if extents.is_empty() { protection } else { READ_WRITE };
        match (&area.backing, library) {
            (Backing::Library { offset, .. }, Some(library)) => {
                self.restorer.give(library.as_fd())?;
                self.map(range, at_first, flags | libc::MAP_PRIVATE, *offset);
            }
            (Backing::Shared { target, offset, may_write }, _) => {
                if !self.open(target, if *may_write { libc::O_RDWR } else { libc::O_RDONLY })? {
                    // To touch it is then a crash, as for a file that was cut short, and no wrong result.
                    let path = self.path(target);
                    self.restorer.give(in_memory(&path)?.as_fd())?;
                    self.missing.push(path);
                }
                self.map(range, at_first, flags | libc::MAP_SHARED, *offset);
            }
            // Never a private mapping of the image: `MADV_DONTNEED` must give zeros, not old data.
            _ => self.map(range, at_first, flags | ANONYMOUS, 0),
        }
        let agent = &mut self.restorer.agent;
        for (_, advice) in ADVICE.iter().filter(|(name, _)| area.has(name)) {
            agent.attempt(
                libc::SYS_madvise,
                &[range.start, range.end - range.start, *advice as u64],
            );
        }
        let is_in_step =
            |a: &&Extent, b: &&Extent| a.range().end == b.0 && a.0 / STEP == b.0 / STEP;
        for run in extents.chunk_by(is_in_step) {
            self.fill(run, source)?;
        }
        if at_first != protection {
            self.protect(range, protection);
        }
        for guard in &area.guards {
            let agent = &mut self.restorer.agent;
            let arguments = [guard.start, guard.end - guard.start, MADV_GUARD_INSTALL];
            if agent.ask(libc::SYS_madvise, &arguments)?.is_err() {
                self.protect(guard, libc::PROT_NONE as u64);
            }
        }
        Ok(())
    }

    /// The extents adjoin each other.
    fn fill(&mut self, extents: &[&Extent], source: Source) -> Result<()> {
        let agent = &mut self.restorer.agent;
        let range = extents[0].0..extents[extents.len() - 1].range().end;
        // One call is cheaper than a fault for each page.
        let arguments = [range.start, range.end - range.start, libc::MADV_POPULATE_WRITE as u64];
        agent.attempt(libc::SYS_madvise, &arguments);
        agent.fill_from(self.pipe, &range)?;
        for extent in extents {
            let bytes = pieces::take(source, extent)?;
            self.conduit.send(bytes).map_err(|error| agent.last_words(error))?;
        }
        Ok(())
    }

    /// The snapshot library judges each file, and reports one for which it finds a placeholder.
    fn descriptors(&mut self, channel: BorrowedFd<'_>) -> Result<()> {
        let image = &self.plan.image;
        let mut all: Vec<_> =
            image.descriptors.iter().map(|(number, target)| (*number, Some(target))).collect();
        all.push((image.channel, None));
        all.sort_by_key(|(number, _)| -number);
        for (number, target) in all {
            match target {
                None => self.restorer.give(channel)?,
                Some(target) if self.open(target, libc::O_PATH)? => {}
                Some(_) => {
                    let path = self.restorer.put_path(Path::new("/proc/self/exe"))?;
                    let arguments = [libc::AT_FDCWD as u64, path, libc::O_PATH as u64];
                    self.restorer.agent.require(
                        ImageStep::Descriptors,
                        libc::SYS_openat,
                        &arguments,
                    );
                }
            }
            if number != 0 {
                let agent = &mut self.restorer.agent;
                agent.require(ImageStep::Descriptors, libc::SYS_dup3, &[0, number as u64, 0]);
                agent.attempt(libc::SYS_close, &[0]);
            }
        }
        Ok(())
    }

    fn start(mut self) -> Result<()> {
        let Plan { image, here, moves, .. } = self.plan;
        let folder = self.plan.path(&image.working_folder);
        if here.folders.is_temporary(&folder) {
            let _ = fs::create_dir_all(&folder);
        }
        let path = self.restorer.put_path(&folder)?;
        let is_entered = self.restorer.agent.ask(libc::SYS_chdir, &[path])?.is_ok();
        let clock_shift = image.clocks.shift_to(Clocks::now());
        // The kernel's `recovery/resumed.py` reads these, as it was when the session began.
        let notes = json!({
            "moves": serde_json::to_value(moves).unwrap_or_default(),
            "old_environment": image.surroundings.environment,
            "environment": here.environment,
            "clock_shift": clock_shift,
            "missing": self.missing.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
            "lost_folder": (!is_entered).then(|| folder.to_string_lossy()),
        });
        let notes = notes.to_string().into_bytes();
        let arrival = Arrival {
            restorer: self.restorer.start,
            restorer_length: LENGTH,
            socket: self.restorer.socket,
            clock_shift,
            notes_length: notes.len() as u64,
        };
        let address = self.restorer.put(&arrival.encode().chain(notes).collect::<Vec<_>>())?;
        self.restorer.agent.jump(image.entry, address)
    }

    /// Returns whether the restorer now has it as descriptor 0.
    fn open(&mut self, target: &Target, flags: i32) -> Result<bool> {
        let path = self.path(target);
        match target {
            Target::Placeholder => return Ok(false),
            Target::Folder(_) if self.plan.here.folders.is_temporary(&path) => {
                let _ = fs::create_dir_all(&path);
            }
            Target::Kept(index) if self.plan.image.files[*index].kind != FileKind::Temporary => {
                let Some(file) = &self.files[*index] else { return Ok(false) };
                if flags == libc::O_PATH {
                    let link = format!("/proc/self/fd/{}", file.as_raw_fd());
                    let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC;
                    let name = rustix::fs::open(link, flags, rustix::fs::Mode::empty());
                    self.restorer.give(name.map_err(std::io::Error::from)?.as_fd())?;
                } else {
                    self.restorer.give(file.as_fd())?;
                }
                return Ok(true);
            }
            _ => {}
        }
        // Opening a pipe that stands in a file's place must not wait.
        self.restorer.open(&path, flags | libc::O_NONBLOCK)
    }

    fn path(&self, target: &Target) -> PathBuf {
        match target {
            Target::Placeholder => PathBuf::new(),
            Target::Path(name) | Target::Folder(name) => self.plan.path(name),
            Target::Kept(index) => self.plan.path(&self.plan.image.files[*index].path),
        }
    }

    /// A file is descriptor 0, which this closes.
    fn map(&mut self, range: &Range<u64>, protection: u64, flags: i32, offset: u64) {
        let has_file = flags & libc::MAP_ANONYMOUS == 0;
        let (flags, file) =
            (flags | libc::MAP_FIXED_NOREPLACE, if has_file { 0 } else { u64::MAX });
        let arguments =
            [range.start, range.end - range.start, protection, flags as u64, file, offset];
        self.restorer.agent.require(ImageStep::Memory, libc::SYS_mmap, &arguments);
        if has_file {
            self.restorer.agent.attempt(libc::SYS_close, &[0]);
        }
    }

    fn protect(&mut self, range: &Range<u64>, protection: u64) {
        let arguments = [range.start, range.end - range.start, protection];
        self.restorer.agent.require(ImageStep::Memory, libc::SYS_mprotect, &arguments);
    }
}
