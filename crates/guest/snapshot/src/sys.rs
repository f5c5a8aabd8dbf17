//! Raw x86-64 Linux system calls. libc is off limits: it takes locks and runs at-fork hooks.

use alloc::format;
use alloc::vec::Vec;
use core::arch::{asm, naked_asm};

pub(crate) type Result<T> = core::result::Result<T, Errno>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Errno(pub i32);

pub(crate) const EINTR: Errno = Errno(4);
pub(crate) const EINVAL: Errno = Errno(22);
pub(crate) const ENOSYS: Errno = Errno(38);
pub(crate) const ETIMEDOUT: Errno = Errno(110);
pub(crate) const ECONNREFUSED: Errno = Errno(111);

pub(crate) const O_RDONLY: usize = 0;
pub(crate) const O_ACCMODE: usize = 3;
pub(crate) const O_APPEND: usize = 0o2000;
pub(crate) const O_NONBLOCK: usize = 0o4000;
pub(crate) const O_CLOEXEC: usize = 0o2000000;
pub(crate) const O_PATH: usize = 0o10000000;

pub(crate) const F_GETFD: usize = 1;
pub(crate) const F_GETFL: usize = 3;
pub(crate) const F_SETFL: usize = 4;

pub(crate) const PAGE: usize = 4096;

pub(crate) mod number {
    pub(crate) const READ: usize = 0;
    pub(crate) const WRITE: usize = 1;
    pub(crate) const OPEN: usize = 2;
    pub(crate) const CLOSE: usize = 3;
    pub(crate) const STAT: usize = 4;
    pub(crate) const FSTAT: usize = 5;
    pub(crate) const POLL: usize = 7;
    pub(crate) const LSEEK: usize = 8;
    pub(crate) const MMAP: usize = 9;
    pub(crate) const MPROTECT: usize = 10;
    pub(crate) const MUNMAP: usize = 11;
    pub(crate) const BRK: usize = 12;
    pub(crate) const RT_SIGACTION: usize = 13;
    pub(crate) const RT_SIGPROCMASK: usize = 14;
    pub(crate) const RT_SIGRETURN: usize = 15;
    pub(crate) const PREAD: usize = 17;
    pub(crate) const SCHED_YIELD: usize = 24;
    pub(crate) const MINCORE: usize = 27;
    pub(crate) const MADVISE: usize = 28;
    pub(crate) const NANOSLEEP: usize = 35;
    pub(crate) const GETITIMER: usize = 36;
    pub(crate) const SETITIMER: usize = 38;
    pub(crate) const GETPID: usize = 39;
    pub(crate) const SOCKET: usize = 41;
    pub(crate) const CONNECT: usize = 42;
    pub(crate) const RECVFROM: usize = 45;
    pub(crate) const RECVMSG: usize = 47;
    pub(crate) const BIND: usize = 49;
    pub(crate) const LISTEN: usize = 50;
    pub(crate) const GETSOCKNAME: usize = 51;
    pub(crate) const GETPEERNAME: usize = 52;
    pub(crate) const SHUTDOWN: usize = 48;
    pub(crate) const SOCKETPAIR: usize = 53;
    pub(crate) const SETSOCKOPT: usize = 54;
    pub(crate) const GETSOCKOPT: usize = 55;
    pub(crate) const CLONE: usize = 56;
    pub(crate) const FCNTL: usize = 72;
    pub(crate) const FLOCK: usize = 73;
    pub(crate) const UNLINK: usize = 87;
    pub(crate) const READLINK: usize = 89;
    pub(crate) const UMASK: usize = 95;
    pub(crate) const GETRLIMIT: usize = 97;
    pub(crate) const SETPGID: usize = 109;
    pub(crate) const SETSID: usize = 112;
    pub(crate) const SIGALTSTACK: usize = 131;
    pub(crate) const SETPRIORITY: usize = 141;
    pub(crate) const PRCTL: usize = 157;
    pub(crate) const ARCH_PRCTL: usize = 158;
    pub(crate) const SETRLIMIT: usize = 160;
    pub(crate) const GETTID: usize = 186;
    pub(crate) const FUTEX: usize = 202;
    pub(crate) const GETDENTS: usize = 217;
    pub(crate) const SET_TID_ADDRESS: usize = 218;
    pub(crate) const CLOCK_GETTIME: usize = 228;
    pub(crate) const CLOCK_NANOSLEEP: usize = 230;
    pub(crate) const EXIT_GROUP: usize = 231;
    pub(crate) const EPOLL_CTL: usize = 233;
    pub(crate) const TGKILL: usize = 234;
    pub(crate) const SET_ROBUST_LIST: usize = 273;
    pub(crate) const GET_ROBUST_LIST: usize = 274;
    pub(crate) const TEE: usize = 276;
    pub(crate) const TIMERFD_CREATE: usize = 283;
    pub(crate) const TIMERFD_SETTIME: usize = 286;
    pub(crate) const TIMERFD_GETTIME: usize = 287;
    pub(crate) const EVENTFD: usize = 290;
    pub(crate) const EPOLL_CREATE: usize = 291;
    pub(crate) const DUP3: usize = 292;
    pub(crate) const PIPE2: usize = 293;
    pub(crate) const RT_TGSIGQUEUEINFO: usize = 297;
    pub(crate) const RSEQ: usize = 334;
    pub(crate) const PROCESS_MADVISE: usize = 440;
}

/// One argument of a system call. A reference stands for its address.
pub(crate) trait Argument {
    fn word(self) -> usize;
}

impl Argument for usize {
    fn word(self) -> usize {
        self
    }
}

impl Argument for i32 {
    fn word(self) -> usize {
        self as usize
    }
}

impl<T: ?Sized> Argument for &T {
    fn word(self) -> usize {
        core::ptr::from_ref(self).cast::<u8>() as usize
    }
}

impl<T: ?Sized> Argument for &mut T {
    fn word(self) -> usize {
        core::ptr::from_mut(self).cast::<u8>() as usize
    }
}

/// Makes a system call. Unsafe to use, as [`raw`] is.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)*) => {
        $crate::sys::raw($crate::sys::number::$name, &[$($crate::sys::Argument::word($argument)),*])
    };
}
pub(crate) use syscall;

/// # Safety
/// Each address among the arguments must be valid for what the kernel does with it.
#[inline(always)]
pub(crate) unsafe fn raw(number: usize, arguments: &[usize]) -> Result<usize> {
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: the x86-64 system call convention; the caller vouches for the arguments.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") at(0), in("rsi") at(1),
            in("rdx") at(2), in("r10") at(3), in("r8") at(4), in("r9") at(5),
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    if (-4095..0).contains(&result) { Err(Errno(-result as i32)) } else { Ok(result as usize) }
}

/// A descriptor that is closed when dropped.
pub(crate) struct Owned(pub i32);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: takes no address.
        let _ = unsafe { syscall!(CLOSE, self.0) };
    }
}

pub(crate) fn owned(result: Result<usize>) -> Result<Owned> {
    result.map(|fd| Owned(fd as i32))
}

/// The kernel's `struct stat`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Stat {
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    pub mode: u32,
    owner: [u32; 3],
    pub special_device: u64,
    pub size: u64,
    blocks: [u64; 2],
    accessed: [i64; 2],
    pub modified: [i64; 2],
    rest: [i64; 5],
}

impl Stat {
    pub(crate) fn identity(&self) -> (u64, u64) {
        (self.device, self.inode)
    }
}

pub(crate) fn fstat(fd: i32) -> Result<Stat> {
    let mut stat = Stat::default();
    // SAFETY: `Stat` has the kernel's layout.
    unsafe { syscall!(FSTAT, fd, &mut stat) }.map(|_| stat)
}

pub(crate) fn stat(path: &[u8]) -> Result<Stat> {
    let (path, mut stat) = (terminated(path), Stat::default());
    // SAFETY: the path ends in a zero, and `Stat` has the kernel's layout.
    unsafe { syscall!(STAT, &path[..], &mut stat) }.map(|_| stat)
}

pub(crate) fn open(path: &[u8], flags: usize) -> Result<Owned> {
    let path = terminated(path);
    // SAFETY: the path ends in a zero.
    owned(unsafe { syscall!(OPEN, &path[..], flags | O_CLOEXEC) })
}

/// Opens the same file anew, with an offset and locks of its own. Works for a deleted file too.
pub(crate) fn reopen(fd: i32, flags: usize) -> Result<Owned> {
    open(format!("/proc/self/fd/{fd}").as_bytes(), flags)
}

pub(crate) fn path_of(fd: i32) -> Vec<u8> {
    let (link, mut path) = (format!("/proc/self/fd/{fd}\0"), [0u8; PAGE]);
    // SAFETY: the link ends in a zero, and the buffer is as long as stated.
    let length = unsafe { syscall!(READLINK, link.as_bytes(), &mut path, path.len()) };
    path[..length.unwrap_or(0)].to_vec()
}

pub(crate) fn unlink(path: &[u8]) -> Result<usize> {
    let path = terminated(path);
    // SAFETY: the path ends in a zero.
    unsafe { syscall!(UNLINK, &path[..]) }
}

pub(crate) fn read(fd: i32, buffer: &mut [u8]) -> Result<usize> {
    let length = buffer.len();
    // SAFETY: the buffer is as long as stated.
    unsafe { syscall!(READ, fd, buffer, length) }
}

pub(crate) fn read_at(fd: i32, buffer: &mut [u8], offset: u64) -> Result<usize> {
    let length = buffer.len();
    // SAFETY: the buffer is as long as stated.
    unsafe { syscall!(PREAD, fd, buffer, length, offset as usize) }
}

pub(crate) fn read_to_end(fd: i32) -> Vec<u8> {
    let (mut all, mut chunk) = (Vec::new(), [0u8; PAGE]);
    while let Ok(length @ 1..) = read(fd, &mut chunk) {
        all.extend_from_slice(&chunk[..length]);
    }
    all
}

pub(crate) fn read_file(path: &[u8]) -> Vec<u8> {
    open(path, O_RDONLY).map(|file| read_to_end(file.0)).unwrap_or_default()
}

pub(crate) fn write(fd: i32, bytes: &[u8]) -> Result<usize> {
    // SAFETY: the buffer is as long as stated.
    unsafe { syscall!(WRITE, fd, bytes, bytes.len()) }
}

pub(crate) fn seek(fd: i32, offset: u64) -> Result<usize> {
    // SAFETY: takes no address.
    unsafe { syscall!(LSEEK, fd, offset as usize, 0) }
}

pub(crate) fn tell(fd: i32) -> u64 {
    // SAFETY: takes no address.
    unsafe { syscall!(LSEEK, fd, 0, 1) }.unwrap_or(0) as u64
}

/// Only for commands whose argument is a number.
pub(crate) fn fcntl(fd: i32, command: usize, argument: usize) -> Result<usize> {
    // SAFETY: takes no address.
    unsafe { syscall!(FCNTL, fd, command, argument) }
}

pub(crate) fn duplicate_onto(source: i32, target: i32, close_on_exec: bool) -> Result<usize> {
    // SAFETY: takes no address.
    unsafe { syscall!(DUP3, source, target, if close_on_exec { O_CLOEXEC } else { 0 }) }
}

/// A non-blocking pipe: the read end, then the write end.
pub(crate) fn pipe() -> Result<[Owned; 2]> {
    let mut ends = [0i32; 2];
    // SAFETY: the array holds the two descriptors.
    unsafe { syscall!(PIPE2, &mut ends, O_CLOEXEC | O_NONBLOCK) }.map(|_| ends.map(Owned))
}

/// Whether the other end of a pipe or socket has gone.
pub(crate) fn is_hung_up(fd: i32) -> bool {
    const ERROR_OR_HANG_UP: i32 = (0x8 | 0x10) << 16;
    let mut entry = [fd, 0];
    // SAFETY: two `i32` have the layout of one `struct pollfd`.
    let _ = unsafe { syscall!(POLL, &mut entry, 1, 0) };
    entry[1] & ERROR_OR_HANG_UP != 0
}

/// The numbers that name the entries of an open folder under `/proc`.
pub(crate) fn numbered_entries(folder: i32) -> Result<Vec<i32>> {
    seek(folder, 0)?;
    let (mut numbers, mut buffer) = (Vec::new(), [0u8; 2048]);
    loop {
        // SAFETY: the buffer is as long as stated.
        let length = unsafe { syscall!(GETDENTS, folder, &mut buffer, buffer.len()) }?;
        if length == 0 {
            return Ok(numbers);
        }
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let (entry, next) = rest.split_at(u16::from_ne_bytes([rest[16], rest[17]]).into());
            let name = entry[19..].split(|byte| *byte == 0).next();
            numbers.extend(name.and_then(|name| parse(name, 10)).map(|number| number as i32));
            rest = next;
        }
    }
}

pub(crate) fn reserve(length: usize) -> Result<usize> {
    const PRIVATE_ANONYMOUS_UNRESERVED: usize = 0x2 | 0x20 | 0x4000;
    // SAFETY: the kernel picks an unused address.
    unsafe { syscall!(MMAP, 0, length, 3, PRIVATE_ANONYMOUS_UNRESERVED, -1, 0) }
}

/// Copies this process, as a child of our parent. Returns 0 in the copy.
pub(crate) fn clone_as_sibling() -> Result<i32> {
    const CLONE_PARENT: usize = 0x8000;
    const SIGCHLD: usize = 17;
    // SAFETY: no memory is shared, so this acts as `fork` does.
    unsafe { syscall!(CLONE, CLONE_PARENT | SIGCHLD) }.map(|pid| pid as i32)
}

/// Returns the action that was in force, as the kernel's `struct sigaction`.
///
/// # Safety
/// `handler` must be a function that may run at any point of any thread.
pub(crate) unsafe fn set_handler(signal: i32, handler: usize, flags: usize) -> Result<[usize; 4]> {
    const RESTORER_ONSTACK: usize = 0x0400_0000 | 0x0800_0000;
    let others = !(1usize << (signal - 1));
    let action = [handler, flags | RESTORER_ONSTACK, sigreturn as *const () as usize, others];
    let mut old = [0usize; 4];
    // SAFETY: four words have the layout of the kernel's `struct sigaction`.
    unsafe { syscall!(RT_SIGACTION, signal, &action, &mut old, 8) }.map(|_| old)
}

// SAFETY: the body is the whole of a signal restorer.
#[unsafe(naked)]
pub(crate) extern "C" fn sigreturn() -> ! {
    naked_asm!("mov eax, {}", "syscall", const number::RT_SIGRETURN)
}

/// Returns the mask that was in force.
pub(crate) fn set_signal_mask(mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both masks are the eight bytes stated.
    let _ = unsafe { syscall!(RT_SIGPROCMASK, 2, &mask, &mut old, 8) };
    old
}

pub(crate) fn pid() -> i32 {
    // SAFETY: takes no address.
    unsafe { syscall!(GETPID) }.unwrap_or(0) as i32
}

pub(crate) fn tid() -> i32 {
    // SAFETY: takes no address.
    unsafe { syscall!(GETTID) }.unwrap_or(0) as i32
}

pub(crate) fn monotonic_microseconds() -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: two words have the layout of `struct timespec`.
    let _ = unsafe { syscall!(CLOCK_GETTIME, 1, &mut time) };
    time[0] * 1_000_000 + time[1] / 1000
}

pub(crate) fn sleep_microseconds(microseconds: u64) {
    // SAFETY: two words have the layout of `struct timespec`.
    let _ = unsafe { syscall!(NANOSLEEP, &[0, microseconds * 1000], 0) };
}

pub(crate) fn exit(status: i32) -> ! {
    loop {
        // SAFETY: takes no address.
        let _ = unsafe { syscall!(EXIT_GROUP, status) };
    }
}

pub(crate) fn parse(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(core::str::from_utf8(digits).ok()?, radix).ok()
}

/// The words of each line of a file under `/proc`.
pub(crate) fn rows(text: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    text.split(|byte| *byte == b'\n')
        .map(|line| line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect())
}

fn terminated(path: &[u8]) -> Vec<u8> {
    [path, &[0]].concat()
}
