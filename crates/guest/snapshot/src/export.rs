//! A clone's part in being saved, and its first steps when it is resumed in another process.
//!
//! The supervisor brings back the memory and the descriptors' numbers. What Linux keeps about the
//! process beside those is noted here, in memory, and put back here.

use alloc::vec::Vec;

use crate::agent::{takeback_agent_return, takeback_agent_serve};
use crate::protocol::{Arrival, SEAM};
use crate::sys::{self, syscall};
use crate::threads::Rseq;

/// What a resumed process is told.
pub(crate) struct Resumed {
    /// In nanoseconds: what to add to a time of the old monotonic clock.
    pub clock_shift: i64,
    /// For the kernel's Python.
    pub notes: Vec<u8>,
}

/// Lets the supervisor read this process through `socket`, and exits. Returns in each process that
/// is made from what it read, where the frozen process's `channel` has its old number.
///
/// `known_break` is the address of libc's record of the program break, or 0.
pub(crate) fn serve(socket: i32, channel: i32, rseq: Rseq, known_break: usize) -> Resumed {
    let settings = Settings::of_this_process();
    let greeting = [SEAM as usize, takeback_agent_return as *const () as usize, channel as usize];
    let _ = sys::write(socket, greeting.map(usize::to_ne_bytes).as_flattened());
    let mut buffer = [0, 0, 0, 0, 0, 0, 0, 0, socket as usize];
    // SAFETY: the agent changes no memory but the buffer, unless the supervisor has it do so.
    let address = unsafe { takeback_agent_serve(&mut buffer) };

    sys::set_signal_mask(u64::MAX);
    settings.apply(known_break);
    rseq.register(settings.thread_pointer);
    // SAFETY: the supervisor has put an `Arrival` there, with the notes behind it. They lie in the
    // restorer, which has done its work, and are copied before that is unmapped.
    unsafe {
        let arrival = *(address as *const Arrival);
        let start = (address + size_of::<Arrival>()) as *const u8;
        let notes = core::slice::from_raw_parts(start, arrival.notes_length as usize).to_vec();
        let _ = syscall!(MUNMAP, arrival.restorer as usize, arrival.restorer_length as usize);
        let _ = syscall!(CLOSE, arrival.socket as i32);
        Resumed { clock_shift: arrival.clock_shift, notes }
    }
}

/// `RLIMIT_STACK` and `RLIMIT_NOFILE`, which programs raise for themselves.
const LIMITS: [usize; 2] = [3, 7];

struct Settings {
    thread_pointer: usize,
    /// The kernel's `struct sigaction` for each signal, from 1.
    actions: [[usize; 4]; 64],
    /// A `stack_t`.
    signal_stack: [usize; 3],
    file_mode_mask: usize,
    soft_limits: [u64; LIMITS.len()],
    program_break: usize,
    extended_registers: u64,
}

const ARCH_SET_FS: usize = 0x1002;
const ARCH_GET_FS: usize = 0x1003;
const ARCH_GET_XCOMP_PERM: usize = 0x1022;
const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
/// AMX's registers, which a process must ask for.
const TILE_DATA: usize = 18;

impl Settings {
    fn of_this_process() -> Self {
        let (mut thread_pointer, mut extended_registers) = (0usize, 0u64);
        let (mut actions, mut signal_stack) = ([[0usize; 4]; 64], [0usize; 3]);
        // SAFETY: each address is that of a value with the layout that its call writes.
        unsafe {
            let _ = syscall!(ARCH_PRCTL, ARCH_GET_FS, &mut thread_pointer);
            let _ = syscall!(ARCH_PRCTL, ARCH_GET_XCOMP_PERM, &mut extended_registers);
            for (signal, action) in (1usize..).zip(&mut actions) {
                let _ = syscall!(RT_SIGACTION, signal, 0, action, 8);
            }
            let _ = syscall!(SIGALTSTACK, 0, &mut signal_stack);
            Self {
                thread_pointer,
                actions,
                signal_stack,
                file_mode_mask: syscall!(UMASK, 0).unwrap_or(0o22),
                soft_limits: LIMITS.map(|kind| limit(kind)[0]),
                program_break: syscall!(BRK, 0).unwrap_or(0),
                extended_registers,
            }
        }
    }

    fn apply(&self, known_break: usize) {
        // SAFETY: these are the values that the kernel gave, and the memory is as it was then.
        unsafe {
            let _ = syscall!(ARCH_PRCTL, ARCH_SET_FS, self.thread_pointer);
            if self.extended_registers >> TILE_DATA & 1 != 0 {
                let _ = syscall!(ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, TILE_DATA);
            }
            for (signal, action) in (1usize..).zip(&self.actions) {
                let _ = syscall!(RT_SIGACTION, signal, action, 0, 8);
            }
            let _ = syscall!(SIGALTSTACK, &self.signal_stack, 0);
            let _ = syscall!(UMASK, self.file_mode_mask);
            for (kind, soft) in LIMITS.into_iter().zip(self.soft_limits) {
                let hard = limit(kind)[1];
                let _ = syscall!(SETRLIMIT, kind, &[soft.min(hard), hard]);
            }
            // Where the break could not be set, it lies above the old heap. libc now asks for it
            // again, and `malloc` takes the gap for memory that other code has claimed.
            if known_break != 0 && syscall!(BRK, 0) != Ok(self.program_break) {
                *(known_break as *mut usize) = 0;
            }
        }
    }
}

/// The soft limit, and the hard one.
fn limit(kind: usize) -> [u64; 2] {
    let mut both = [0u64; 2];
    // SAFETY: two words have the layout of `struct rlimit`.
    let _ = unsafe { syscall!(GETRLIMIT, kind, &mut both) };
    both
}
