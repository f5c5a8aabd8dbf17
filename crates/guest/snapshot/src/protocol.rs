//! What a frozen process and the supervisor say to each other, over a `SOCK_SEQPACKET` pair.
//!
//! - Once frozen, it sends its pid (four bytes, native order), a byte that is 1 if waking it
//!   claims files, locks or ports, and the path of a file that it had locked for writing, if any.
//! - To wake a clone, the supervisor sends one [`Wake`] byte with two descriptors: the new control
//!   socket and the new output pipe. The answer is the clone's pid, or a negated `errno`.
//! - It exits when the socket closes.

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

impl Wake {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Replace, Self::Branch, Self::Copy, Self::Look]
            .into_iter()
            .find(|wake| *wake as u8 == byte)
    }

    pub fn is_throwaway(self) -> bool {
        matches!(self, Self::Copy | Self::Look)
    }
}
