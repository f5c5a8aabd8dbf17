//! What a frozen process and the supervisor say to each other, over a `SOCK_SEQPACKET` pair.
//!
//! - Once frozen, it sends its pid (four bytes, native order), a byte that is 1 if waking it
//!   claims files, locks or ports, a byte that is 1 if it has work that goes on by itself, and the
//!   path of a file that it had locked for writing, if any.
//! - To wake a clone, the supervisor sends a [`WakeRequest`] with two descriptors: the new control
//!   socket and the new output pipe. The answer is the clone's pid, or a negated `errno`.
//! - To save it, the supervisor sends the byte [`EXPORT`] with one descriptor, a stream socket. The
//!   answer is the same. The clone writes three words there: [`SEAM`], the address at which a
//!   resumed process starts, and this channel's number. It then obeys [`Order`]s.
//! - It exits when the socket closes.
//!
//! A live process writes [`record`]s to its control socket, where no Python code is needed for it.

/// The version of all that this file describes. Saved sessions hold the library of the release that
/// wrote them, so the supervisor must go on speaking each older version. See `docs/saved-format.md`.
pub const SEAM: u32 = 1;
pub const EXPORT: u8 = 0x80;

/// Starts a record of a pid, and the id of the thread that is ending that process.
pub const CULPRIT: [u8; 8] = *b"\xffculprit";
/// Starts a record of a thread's id in a clone, and the id that it had in the snapshot.
pub const RENAMED: [u8; 8] = *b"\xffrenamed";
pub const MAX_SUSPECTS: usize = 64;

/// Asks a frozen process for a clone.
pub struct WakeRequest {
    pub wake: Wake,
    /// Stops every busy thread, unless a new suspect is among them.
    pub stop_all_if_unexplained: bool,
    pub suspects: [Suspect; MAX_SUSPECTS],
}

/// A thread that has brought a process down, and is to be stopped. The default is no thread.
#[derive(Clone, Copy, Default)]
pub struct Suspect {
    pub tid: i32,
    /// How many times it has done so.
    pub strikes: u8,
    /// Whether the latest of them is the reason for this wake.
    pub is_new: bool,
}

/// What a clone is for, which decides what it may take over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Wake {
    /// Takes the place of a process that has ended: retakes locks and ports.
    Replace = 1,
    /// Runs beside its parent, so it gives up handles with which the two would overwrite each other.
    Branch = 2,
    /// Is thrown away after one call. Takes no locks or ports, and its open files are read-only.
    Copy = 3,
    /// As `Copy`, and cannot change any file, signal a process or reach the network.
    Look = 4,
}

/// The first byte of a command to the agent. A command has eight words: this one, the number of a
/// system call, and six arguments. An answer has two: the command's first, and the call's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Order {
    /// If the call fails, the agent answers and exits.
    Require = 0,
    /// There is no answer.
    Attempt = 1,
    Ask = 2,
    /// The call is `read` or `write`, repeated until all bytes have crossed. The descriptor -1
    /// stands for the agent's socket.
    Transfer = 3,
    /// In place of a call's number it has an address.
    Jump = 4,
}

/// A resumed process starts with the address of this. Notes for the kernel's Python follow it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arrival {
    /// The memory and the descriptor that the restorer leaves behind.
    pub restorer: u64,
    pub restorer_length: u64,
    pub socket: u64,
    /// In nanoseconds: what to add to a time of the old monotonic clock.
    pub clock_shift: i64,
    pub notes_length: u64,
}

impl Arrival {
    pub fn encode(&self) -> impl Iterator<Item = u8> {
        let Self { restorer, restorer_length, socket, clock_shift, notes_length } = *self;
        let words = [restorer, restorer_length, socket, clock_shift as u64, notes_length];
        words.into_iter().flat_map(u64::to_ne_bytes)
    }
}

impl Wake {
    pub fn is_throwaway(self) -> bool {
        matches!(self, Self::Copy | Self::Look)
    }
}

impl WakeRequest {
    pub const BYTES: usize = 2 + 6 * MAX_SUSPECTS;

    pub fn encode(&self) -> impl Iterator<Item = u8> {
        let suspects = self.suspects.into_iter().flat_map(|Suspect { tid, strikes, is_new }| {
            tid.to_ne_bytes().into_iter().chain([strikes, is_new.into()])
        });
        [self.wake as u8, self.stop_all_if_unexplained.into()].into_iter().chain(suspects)
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let wakes = [Wake::Replace, Wake::Branch, Wake::Copy, Wake::Look];
        let wake = wakes.into_iter().find(|wake| *wake as u8 == bytes[0])?;
        let suspects = core::array::from_fn(|index| {
            let [a, b, c, d, strikes, is_new] =
                core::array::from_fn(|at| bytes[2 + 6 * index + at]);
            Suspect { tid: i32::from_ne_bytes([a, b, c, d]), strikes, is_new: is_new != 0 }
        });
        Some(Self { wake, stop_all_if_unexplained: bytes[1] != 0, suspects })
    }
}

pub fn record(mark: [u8; 8], [first, second]: [i32; 2]) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes[..8].copy_from_slice(&mark);
    bytes[8..12].copy_from_slice(&first.to_ne_bytes());
    bytes[12..].copy_from_slice(&second.to_ne_bytes());
    bytes
}

/// The numbers of each [`record`] with this mark.
pub fn records(mark: [u8; 8], bytes: &[u8]) -> impl Iterator<Item = [i32; 2]> {
    let found = bytes.windows(16).filter(move |window| window.starts_with(&mark));
    found.map(|window| {
        [8, 12].map(|start| i32::from_ne_bytes(core::array::from_fn(|at| window[start + at])))
    })
}
