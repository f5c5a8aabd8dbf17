//! The process that an image is read into. It starts as a static program that is only the agent,
//! made for each image at an address that the image leaves free.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::MemfdFlags;
use takeback_wire::{ImageError, ImageStep};

use crate::Result;
use crate::agent::Agent;
use crate::format::{Image, Vdso, overlap};
use crate::maps::Mapping;
use crate::plan::Plan;
use crate::processor::{ADDRESSES, ELF_MACHINE, FREE_ADDRESS, PAGE};

/// A page of code, a page for the agent, and scratch memory.
pub(crate) const LENGTH: u64 = 16 << 20;
/// Below the program, for a vDSO that must get out of the way.
const PARKING: u64 = 2 << 20;
/// Linux starts the program's heap within a gigabyte of its end.
const ROOM: u64 = 1 << 36;

/// It has nothing in the image's way, and no descriptor but its socket.
pub struct Restorer {
    pub(crate) agent: Agent,
    pub(crate) start: u64,
    /// Above all of the image's numbers, so that each new descriptor is number 0.
    pub(crate) socket: u64,
    pub(crate) vdso: Option<Vdso>,
}

impl Restorer {
    /// The program, to be run with a stream socket as its standard input.
    pub fn program(plan: &Plan) -> Result<File> {
        let create =
            |flags| rustix::fs::memfd_create("takeback-restorer", MemfdFlags::CLOEXEC | flags);
        // Linux has known the first flag since 6.3.
        let created = create(MemfdFlags::EXEC).or_else(|_| create(MemfdFlags::empty()));
        let mut file = File::from(created.map_err(io::Error::from)?);
        file.write_all(&elf(address(&plan.image)?, takeback_snapshot::restorer()))?;
        Ok(file)
    }

    /// Takes charge of the running program. None if Linux has put something where the image must
    /// go, and will not move it: the next start will have it elsewhere.
    pub fn prepare(plan: &Plan, pid: i32, socket: UnixStream) -> Result<Option<Self>> {
        let image = &plan.image;
        let highest = image.descriptors.last().map_or(0, |(number, _)| *number).max(image.channel);
        let (agent, start) = (Agent::new(socket)?, address(image)?);
        let mut this = Self { agent, start, socket: highest.max(2) as u64 + 1, vdso: None };
        let scratch = this.scratch();
        let agent = &mut this.agent;
        agent.write_memory(scratch, b"takeback-frozen\0")?;
        agent.attempt(libc::SYS_prctl, &[libc::PR_SET_NAME as u64, scratch]);
        agent.attempt(libc::SYS_setsid, &[]);
        agent.require(ImageStep::Descriptors, libc::SYS_dup3, &[0, this.socket, 0]);
        // The word after the agent's command.
        agent.write_memory(start + PAGE + 64, &this.socket.to_ne_bytes())?;
        (0..3).for_each(|number| agent.attempt(libc::SYS_close, &[number]));
        agent.finish()?;

        let mappings = Mapping::all(pid)?;
        for stack in mappings.iter().filter(|mapping| mapping.is_named("[stack")) {
            agent.require(
                ImageStep::Memory,
                libc::SYS_munmap,
                &[stack.range.start, stack.length()],
            );
        }
        let mut vdso = Vdso::read(agent, &mappings)?.map(|(vdso, _)| vdso);
        let has_old_layout = this.set_layout(image)?;
        if let Some(new) = &mut vdso {
            let is_in_the_way = image.ranges().any(|range| overlap(range, &new.span()));
            // With a layout of its own, the process could still be told where Linux first put it.
            let must_move = has_old_layout || is_in_the_way;
            let is_parked = must_move && new.move_to(start - PARKING, &mut this.agent)?;
            match &image.vdso {
                _ if is_in_the_way && !is_parked => return Ok(None),
                Some(old) if is_parked && old.is_same_as(new) => {
                    new.move_to(old.span().start, &mut this.agent)?;
                }
                _ => {}
            }
        }
        Ok(Some(Self { vdso, ..this }))
    }

    pub(crate) fn scratch(&self) -> u64 {
        self.start + 2 * PAGE
    }

    /// It becomes descriptor 0.
    pub(crate) fn give(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        self.agent.give(file, self.socket, self.scratch())
    }

    /// Returns whether the file is now descriptor 0. It is opened with no more rights than cells have.
    pub(crate) fn open(&mut self, path: &Path, flags: i32) -> Result<bool> {
        let arguments = [libc::AT_FDCWD as u64, self.put_path(path)?, flags as u64];
        Ok(self.agent.ask(libc::SYS_openat, &arguments)?.is_ok())
    }

    pub(crate) fn put_path(&mut self, path: &Path) -> Result<u64> {
        let bytes = [path.as_os_str().as_encoded_bytes(), &[0]].concat();
        self.put(&bytes)
    }

    /// Returns their address, which is good until the next use of the scratch memory.
    pub(crate) fn put(&mut self, bytes: &[u8]) -> Result<u64> {
        if bytes.len() as u64 > LENGTH - 2 * PAGE {
            return Err(ImageError::Damaged);
        }
        self.agent.write_memory(self.scratch(), bytes).map(|()| self.scratch())
    }

    /// Tells Linux where the heap, the stack and the arguments are. It needs no privilege, but a
    /// kernel built without `CONFIG_CHECKPOINT_RESTORE` refuses.
    fn set_layout(&mut self, image: &Image) -> Result<bool> {
        const BYTES: u64 = 104;
        const SAME_PROGRAM: u64 = (u32::MAX as u64) << 32;
        let vector = &image.auxiliary_vector;
        let words = image
            .layout
            .into_iter()
            .chain([self.scratch() + BYTES, vector.len() as u64 | SAME_PROGRAM]);
        let bytes: Vec<_> =
            words.flat_map(u64::to_ne_bytes).chain(vector.iter().copied()).collect();
        let arguments =
            [libc::PR_SET_MM as u64, libc::PR_SET_MM_MAP as u64, self.put(&bytes)?, BYTES];
        Ok(self.agent.ask(libc::SYS_prctl, &arguments)?.is_ok())
    }
}

/// It lies above the old heap, as `malloc` can bear a program break that has jumped only upwards.
fn address(image: &Image) -> Result<u64> {
    let lowest = (image.program_break() + ROOM).max(FREE_ADDRESS).next_multiple_of(ROOM);
    let is_free =
        |start: &u64| !image.ranges().any(|it| overlap(it, &(start - PARKING..start + ROOM / 2)));
    (lowest..ADDRESSES - ROOM)
        .step_by(ROOM as usize)
        .find(is_free)
        .ok_or(ImageError::AddressesInUse)
}

fn elf(start: u64, code: &[u8]) -> Vec<u8> {
    const HEADERS: u64 = 64 + 3 * 56;
    const LOAD: u64 = 1;
    const STACK: u64 = 0x6474_e551;
    let segment = |kind: u64, flags: u64, address, in_file, in_memory| {
        [kind | flags << 32, 0, address, address, in_file, in_memory, PAGE]
    };
    let length = HEADERS + code.len() as u64;
    let header = [
        u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
        0,
        // An executable, for this processor, in version 1.
        2 | u64::from(ELF_MACHINE) << 16 | 1 << 32,
        start + HEADERS,
        // The places of the segments and the sections, the sizes of the headers, and their count.
        64,
        0,
        64 << 32 | 56 << 48,
        3,
    ];
    let segments = [
        segment(LOAD, 0b101, start, length, length),
        segment(LOAD, 0b110, start + PAGE, 0, LENGTH - PAGE),
        // Without it, an older Linux makes all memory executable.
        segment(STACK, 0b110, 0, 0, 0),
    ];
    let words = header.iter().chain(segments.as_flattened());
    words.flat_map(|word| word.to_le_bytes()).chain(code.iter().copied()).collect()
}
