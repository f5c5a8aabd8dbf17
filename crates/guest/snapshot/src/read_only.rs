//! A seccomp filter under which code can look but not touch.
//!
//! It guards against accidents, such as a `__repr__` that deletes a file. It is no sandbox.

use crate::sys::{self, syscall};

/// Applies to the calling thread and whatever it starts from now on.
pub(crate) fn confine_thread() -> sys::Result<()> {
    const PR_SET_NO_NEW_PRIVS: usize = 38;
    const PR_SET_SECCOMP: usize = 22;
    let header = [PROGRAM.len(), PROGRAM.as_ptr() as usize];
    // SAFETY: the header has the layout of `struct sock_fprog`, and points at a static program.
    unsafe {
        syscall!(PRCTL, PR_SET_NO_NEW_PRIVS, 1)?;
        syscall!(PRCTL, PR_SET_SECCOMP, 2, &header).map(drop)
    }
}

const REFUSED: [u32; 33] = [
    76, 77, 285, // truncate, ftruncate, fallocate
    82, 264, 316, // rename, renameat, renameat2
    83, 258, 84, // mkdir, mkdirat, rmdir
    85, 437, 133, 259, // creat, openat2, mknod, mknodat
    86, 265, 88, 266, // link, linkat, symlink, symlinkat
    87, 263, // unlink, unlinkat
    90, 91, 268, 452, // chmod, fchmod, fchmodat, fchmodat2
    92, 260, 235, 280, // chown, fchownat, utimes, utimensat
    62, 129, 424, // kill, rt_sigqueueinfo, pidfd_send_signal
    42, 49, 50, // connect, bind, listen
];

/// `open` and `openat`, each with the place of its flags in `struct seccomp_data`.
const OPENS: [(u32, u32); 2] = [(2, 24), (257, 32)];

/// `O_WRONLY`, `O_RDWR`, `O_CREAT` and `O_TRUNC`.
const WRITING: u32 = 0o1 | 0o2 | 0o100 | 0o1000;

const LENGTH: usize = 1 + REFUSED.len() + 3 * OPENS.len() + 2;

/// The kernel's `struct sock_filter`: an operation, jumps if true and if false, and a constant.
#[derive(Clone, Copy)]
#[repr(C)]
struct Instruction(u16, u8, u8, u32);

static PROGRAM: [Instruction; LENGTH] = {
    const LOAD: u16 = 0x20;
    const IF_EQUAL: u16 = 0x15;
    const IF_ANY_BIT: u16 = 0x45;
    const RETURN: u16 = 0x06;
    const fn to_refusal(from: usize) -> u8 {
        (LENGTH - 2 - from) as u8
    }
    let mut program = [Instruction(LOAD, 0, 0, 0); LENGTH];
    let mut at = 1;
    while at <= REFUSED.len() {
        program[at] = Instruction(IF_EQUAL, to_refusal(at), 0, REFUSED[at - 1]);
        at += 1;
    }
    while at < LENGTH - 2 {
        let (call, flags) = OPENS[(at - 1 - REFUSED.len()) / 3];
        let refuse = to_refusal(at + 2);
        program[at] = Instruction(IF_EQUAL, 0, 2, call);
        program[at + 1] = Instruction(LOAD, 0, 0, flags);
        program[at + 2] = Instruction(IF_ANY_BIT, refuse, refuse - 1, WRITING);
        at += 3;
    }
    program[at] = Instruction(RETURN, 0, 0, 0x7fff_0000); // Allow.
    program[at + 1] = Instruction(RETURN, 0, 0, 0x0005_0000 | 30); // Fail with EROFS.
    program
};
