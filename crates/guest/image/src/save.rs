//! Reads a clone of a frozen process into an image.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use takeback_wire::ImageError;
use takeback_wire::saved::MAX_PIECE_BYTES;

use crate::Result;
use crate::agent::Agent;
use crate::files::{open_plain, without_mark};
use crate::format::{Area, Backing, Extent, FileKind, Image, KeptFile, Name, Stamp, Target, Vdso};
use crate::maps::{Mapping, Pages, add_page};
use crate::pieces::{self, Sink, Writer};
use crate::processor::{PAGE, Processor};
use crate::surroundings::{Clocks, Folders, Surroundings};

const LARGE_PIECE: u64 = MAX_PIECE_BYTES as u64;
const SMALL_PIECE: u64 = 32 << 10;
/// A larger file that is mapped as shared and read-only is data, and is referred to by its path.
const MAX_SHARED_LIBRARY_BYTES: u64 = 64 << 20;
/// Grows down, reserves no swap, has huge pages or not, is wiped in a fork, is left out of dumps.
const KEPT_FLAGS: [&str; 6] = ["gd", "nr", "hg", "nh", "wf", "dd"];

/// `socket` leads to the agent in the process `pid`, which exits when this returns.
pub fn save(pid: i32, socket: UnixStream, surroundings: Surroundings, sink: Sink) -> Result<Image> {
    let mut agent = Agent::new(socket)?;
    let [seam, entry, channel] = agent.read_words()?;
    // A cell may have hidden its process's files in /proc.
    agent.attempt(libc::SYS_prctl, &[libc::PR_SET_DUMPABLE as u64, 1]);
    // Once it answers, it writes to no page that it has not written already.
    let program_break = agent.ask(libc::SYS_brk, &[0])??;
    let folder = PathBuf::from(format!("/proc/{pid}"));
    let mut reader = Reader {
        page_map: File::open(folder.join("pagemap")).ok(),
        agent,
        writer: Writer::new(sink),
        folders: &surroundings.folders,
        files: Vec::new(),
        known: HashMap::new(),
    };
    let read = (|| {
        let descriptors = reader.descriptors(&folder, channel as i32)?;
        let mappings = Mapping::all(pid)?;
        let vdso = Vdso::read(&mut reader.agent, &mappings)?;
        let vdso = vdso.map(|(vdso, code)| reader.writer.put(0, code).map(|_| vdso)).transpose()?;
        let is_linuxs =
            |it: &Mapping| it.is_vdso() || it.is_named("[vsyscall") || it.is_named("[uprobes");
        let own = mappings.iter().filter(|mapping| !is_linuxs(mapping));
        let areas = own.map(|mapping| reader.area(mapping)).collect::<Result<_>>()?;
        let working_folder = fs::read_link(folder.join("cwd"))?;
        Ok(Image {
            seam: seam as u32,
            processor: Processor::of_this_machine(),
            surroundings: surroundings.clone(),
            clocks: Clocks::now(),
            entry,
            channel: channel as i32,
            working_folder: Name::of(without_mark(&working_folder).unwrap_or(&working_folder)),
            layout: layout(&folder, program_break)?,
            auxiliary_vector: fs::read(folder.join("auxv")).unwrap_or_default(),
            vdso,
            areas,
            descriptors,
            files: std::mem::take(&mut reader.files),
        })
    })();
    // A process that is being killed seems to have no memory and no files, which is no error.
    if !matches!(read, Err(ImageError::Interrupted)) {
        reader.agent.finish()?;
    }
    read
}

struct Reader<'a, 'b> {
    agent: Agent,
    page_map: Option<File>,
    writer: Writer<'b>,
    folders: &'a Folders,
    files: Vec<KeptFile>,
    /// By its inode and path: each kept file's index, and whether all of it has been read.
    known: HashMap<(u64, PathBuf), (usize, bool)>,
}

impl Reader<'_, '_> {
    /// A frozen process has only handles that name a file, placeholders, and our two sockets.
    fn descriptors(&mut self, process: &Path, channel: i32) -> Result<Vec<(i32, Target)>> {
        let identity = |file: &fs::Metadata| (file.dev(), file.ino());
        let program = identity(&fs::metadata(process.join("exe"))?);
        let mut all = Vec::new();
        for entry in fs::read_dir(process.join("fd"))? {
            let link = entry?.path();
            let number = link.file_name().and_then(|name| name.to_str()?.parse().ok());
            let (Some(number), shown) = (number, fs::read_link(&link)?) else { continue };
            if number == channel || shown.to_string_lossy().starts_with("socket:") {
                continue;
            }
            let Ok(file) = fs::metadata(&link) else {
                all.push((number, Target::Placeholder));
                continue;
            };
            let is_named =
                fs::symlink_metadata(&shown).is_ok_and(|it| identity(&it) == identity(&file));
            let is_temporary = self.folders.is_temporary(&shown);
            let target = match is_named {
                _ if identity(&file) == program => Target::Placeholder,
                true if is_temporary && file.is_dir() => Target::Folder(Name::of(&shown)),
                true if is_temporary && file.is_file() => {
                    self.keep(&link, &shown, FileKind::Temporary)?
                }
                false if file.is_file() && without_mark(&shown).is_some() => {
                    self.keep(&link, &shown, FileKind::of_unnamed(&shown, self.folders))?
                }
                _ => Target::Path(Name::of(&shown)),
            };
            all.push((number, target));
        }
        all.sort_by_key(|(number, _)| *number);
        Ok(all)
    }

    /// One that cannot be read is lost, as it would be to a clone, which opens it anew.
    fn keep(&mut self, way_in: &Path, shown: &Path, kind: FileKind) -> Result<Target> {
        let Ok(file) = open_plain(way_in) else { return Ok(Target::Placeholder) };
        let key = (file.metadata()?.ino(), shown.to_owned());
        if !self.known.contains_key(&key) {
            let mut kept = KeptFile::new(shown, kind);
            kept.read(&file, &mut self.writer)?;
            self.known.insert(key.clone(), (self.files.len(), true));
            self.files.push(kept);
        }
        Ok(Target::Kept(self.known[&key].0))
    }

    fn area(&mut self, mapping: &Mapping) -> Result<Area> {
        if mapping.has("io") || mapping.has("pf") {
            return Err(ImageError::MapsDevice { path: mapping.path.display().to_string() });
        }
        let mut area = Area {
            range: mapping.range.clone(),
            protection: mapping.protection,
            flags: KEPT_FLAGS
                .into_iter()
                .filter(|flag| mapping.has(flag))
                .map(str::to_owned)
                .collect(),
            backing: Backing::Zeros,
            pages: Vec::new(),
            guards: Vec::new(),
        };
        if mapping.protection & libc::PROT_READ as u32 == 0 {
            let arguments = [mapping.range.start, mapping.length(), libc::PROT_READ as u64];
            self.agent.attempt(libc::SYS_mprotect, &arguments);
        }
        let is_named = mapping.is_named("/") && without_mark(&mapping.path).is_none();
        let file = is_named.then(|| fs::metadata(&mapping.path).ok()).flatten();
        let is_library = !mapping.has("mw")
            && mapping.length() <= MAX_SHARED_LIBRARY_BYTES
            && !self.folders.is_writable(&mapping.path)
            && is_named;
        if mapping.is_shared && !is_library {
            let (target, offset) = (self.shared(mapping, file.is_some())?, mapping.offset);
            area.backing = Backing::Shared { target, offset, may_write: mapping.has("mw") };
            return Ok(area);
        }

        let Pages { mut written, mut guards, may_hide_guards } =
            mapping.pages(self.page_map.as_ref())?;
        if may_hide_guards {
            let [readable, unreadable] = self.probe(&written)?;
            written = readable;
            guards.extend(unreadable.into_iter().filter(|_| mapping.inode == 0));
        }
        area.guards = guards;
        area.pages = self.read(&written, piece_size(mapping), 0, mapping.inode == 0)?;
        if mapping.inode != 0 {
            let [rest, _] = self.probe(&gaps(&mapping.range, &written))?;
            // Cut by the place in the file, so that sessions share it wherever they have it.
            let skew = (mapping.range.start % LARGE_PIECE + LARGE_PIECE
                - mapping.offset % LARGE_PIECE)
                % LARGE_PIECE;
            let contents = self.read(&rest, LARGE_PIECE, skew, false)?;
            let stamp = file.filter(|file| file.ino() == mapping.inode).as_ref().map(Stamp::of);
            let path = Name::of(without_mark(&mapping.path).unwrap_or(&mapping.path));
            area.backing = Backing::Library { path, offset: mapping.offset, stamp, contents };
        }
        Ok(area)
    }

    fn shared(&mut self, mapping: &Mapping, is_named: bool) -> Result<Target> {
        let shown = &mapping.path;
        if is_named && self.folders.is_temporary(shown) {
            return self.keep(shown, shown, FileKind::Temporary);
        } else if is_named {
            return Ok(Target::Path(Name::of(shown)));
        }
        let (index, is_whole) =
            *self.known.entry((mapping.inode, shown.clone())).or_insert_with(|| {
                self.files.push(KeptFile::new(shown, FileKind::of_unnamed(shown, self.folders)));
                (self.files.len() - 1, false)
            });
        // With no descriptor, only what is mapped of it can ever be seen.
        if !is_whole {
            let [readable, _] = self.probe(std::slice::from_ref(&mapping.range))?;
            let contents = self.read(&readable, LARGE_PIECE, 0, true)?;
            let in_file = |address: u64| address - mapping.range.start + mapping.offset;
            let file = &mut self.files[index];
            file.size = file.size.max(readable.last().map_or(0, |last| in_file(last.end)));
            file.contents.extend(contents.iter().map(|it| Extent(in_file(it.0), it.1, it.2)));
        }
        Ok(Target::Kept(index))
    }

    /// Pieces end `skew` bytes past each multiple of `size`.
    fn read(
        &mut self,
        runs: &[Range<u64>],
        size: u64,
        skew: u64,
        omit_zeros: bool,
    ) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        for runs in runs.chunks(256) {
            runs.iter().for_each(|run| self.agent.request_memory(run));
            let ahead = size - skew;
            for part in
                runs.iter().flat_map(|run| pieces::cut(&(run.start + ahead..run.end + ahead), size))
            {
                let bytes = self.agent.read(part.end - part.start)?;
                if !(omit_zeros && pieces::is_zeros(&bytes)) {
                    extents.push(self.writer.put(part.start - ahead, bytes)?);
                }
            }
        }
        Ok(extents)
    }

    /// Parts the pages that can be read from guard pages and those past the end of a file.
    fn probe(&mut self, runs: &[Range<u64>]) -> Result<[Vec<Range<u64>>; 2]> {
        let (mut readable, mut unreadable) = (Vec::new(), Vec::new());
        for run in runs {
            let arguments = [run.start, run.end - run.start, libc::MADV_POPULATE_READ as u64];
            if self.agent.ask(libc::SYS_madvise, &arguments)?.is_ok() {
                readable.push(run.clone());
                continue;
            }
            for page in run.clone().step_by(PAGE as usize) {
                // It reads eight bytes, and blocks signals that are all blocked already.
                let arguments = [libc::SIG_BLOCK as u64, page, 0, 8];
                let can_read = self.agent.ask(libc::SYS_rt_sigprocmask, &arguments)?.is_ok();
                add_page(if can_read { &mut readable } else { &mut unreadable }, page);
            }
        }
        Ok([readable, unreadable])
    }
}

/// Any cell writes to a few hundred pages all over the heaps, and the next save stores each piece
/// that has one. A large block from `malloc`, such as an array, has a mapping of its own.
fn piece_size(mapping: &Mapping) -> u64 {
    const MAX_SMALL_PIECES: u64 = 4096;
    let is_heap = mapping.has("nr") || mapping.is_named("[heap]") || mapping.used < 8 << 20;
    let size = if is_heap { mapping.used / MAX_SMALL_PIECES } else { LARGE_PIECE };
    size.next_power_of_two().clamp(SMALL_PIECE, LARGE_PIECE)
}

fn gaps(whole: &Range<u64>, runs: &[Range<u64>]) -> Vec<Range<u64>> {
    let starts = [whole.start].into_iter().chain(runs.iter().map(|run| run.end));
    let ends = runs.iter().map(|run| run.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

fn layout(process: &Path, program_break: u64) -> io::Result<[u64; 11]> {
    let text = String::from_utf8_lossy(&fs::read(process.join("stat"))?).into_owned();
    let fields: Vec<_> = text.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    // By their numbers in `proc_pid_stat(5)`, of which the first two come before the bracket.
    let field = |number: usize| fields.get(number - 3).and_then(|it| it.parse().ok()).unwrap_or(0);
    let mut layout = [26, 27, 45, 46, 47, 47, 28, 48, 49, 50, 51].map(field);
    layout[5] = program_break;
    Ok(layout)
}
