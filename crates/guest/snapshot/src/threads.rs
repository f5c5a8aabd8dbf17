//! Parks every other thread inside a signal handler, and recreates them in a clone.

use alloc::vec::Vec;
use core::arch::asm;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

use crate::read_only;
use crate::sys::{self, sigreturn, syscall};

/// Where glibc keeps a thread's restartable-sequence area, relative to its thread pointer.
#[derive(Clone, Copy)]
pub(crate) struct Rseq {
    pub offset: isize,
    /// Zero if glibc registered none.
    pub size: usize,
}

impl Rseq {
    /// Registers the area of the calling thread, which glibc made.
    pub(crate) fn register(self, thread_pointer: usize) {
        const SIGNATURE: usize = 0x5305_3053;
        if self.size != 0 {
            let area = thread_pointer.wrapping_add_signed(self.offset);
            // SAFETY: the area is the one that glibc had registered.
            let _ = unsafe { syscall!(RSEQ, area, self.size.max(32), 0, SIGNATURE) };
        }
    }
}

/// While this lives, the calling thread is the only one that runs.
pub(crate) struct Parked {
    round: u32,
    caller: Registration,
}

/// A parked thread. It lies in the handler's frame on that thread's stack.
pub(crate) struct Thread {
    pub tid: i32,
    pub in_system_call: bool,
    next: *const Thread,
    round: u32,
    /// The `ucontext_t` that the kernel saved: every register, the signal mask and signal stack.
    frame: usize,
    name: [u8; 16],
    registration: Registration,
}

impl Parked {
    /// Parks all other threads, at a moment when each is in a system call if one comes soon.
    ///
    /// A thread gets a new id in a clone, and glibc's recursive mutexes and read-write locks
    /// record their owner's id. A thread that waits in a system call rarely holds one.
    pub(crate) fn all() -> sys::Result<Self> {
        let tasks = sys::open(b"/proc/self/task", sys::O_RDONLY)?;
        for pause in [50, 150, 400] {
            let parked = Self::now(tasks.0)?;
            if parked.threads().all(|thread| thread.in_system_call) {
                return Ok(parked);
            }
            drop(parked);
            sys::sleep_microseconds(pause);
        }
        Self::now(tasks.0)
    }

    /// Comes first in a clone. Threads that are started go on from where they were once this is
    /// dropped, and their records must not be read after they are started.
    pub(crate) fn adopt(&self, rseq: Rseq) {
        self.caller.adopt();
        RSEQ_OFFSET.store(rseq.offset as usize, Relaxed);
        RSEQ_SIZE.store(rseq.size, Relaxed);
    }

    pub(crate) fn threads(&self) -> impl Iterator<Item = &Thread> {
        // SAFETY: each record lies on the stack of a thread that waits until `self` is dropped,
        // or that has not been started. `successors` reads `next` before it yields a record.
        let follow = |thread: *const Thread| unsafe { thread.as_ref() };
        core::iter::successors(follow(FIRST.load(Acquire)), move |thread| follow(thread.next))
    }

    fn now(tasks: i32) -> sys::Result<Self> {
        let caller = Registration::of_this_thread();
        if caller.tid_field == 0 {
            return Err(sys::ENOSYS);
        }
        let round = RELEASED.load(Relaxed) + 1;
        with_list(|| {
            FIRST.store(ptr::null_mut(), Relaxed);
            OPEN_ROUND.store(round, Relaxed);
        });
        let parked = Self { round, caller };
        let deadline = sys::monotonic_microseconds() + DEADLINE_MICROSECONDS;
        let (pid, mut signalled, mut settled_at) = (sys::pid(), Vec::new(), None);
        let mut handler = None;
        loop {
            let arrivals = ARRIVALS.load(Acquire);
            let mut waiting = sys::numbered_entries(tasks)?;
            let count = waiting.len();
            waiting.retain(|tid| *tid != pid && !parked.threads().any(|thread| thread.tid == *tid));
            if waiting.is_empty() {
                // A listing can skip a thread while another exits, so two in a row must agree.
                if settled_at.replace(count) == Some(count) {
                    return Ok(parked);
                }
                continue;
            }
            settled_at = None;
            if handler.is_none() {
                handler = Some(Handler::install()?);
            }
            for tid in waiting {
                if !signalled.contains(&tid) && signal(pid, tid, round).is_ok() {
                    signalled.push(tid);
                }
            }
            if sys::monotonic_microseconds() > deadline {
                return Err(sys::ETIMEDOUT);
            }
            // A thread that exits instead of parking wakes nobody, hence the short wait.
            futex_wait(&ARRIVALS, arrivals, Some(&[0, 200_000]));
        }
    }
}

impl Thread {
    /// Its `pthread_t`, by which Python knows it in every clone.
    pub(crate) fn ident(&self) -> usize {
        self.registration.thread_pointer
    }

    /// Whether it cannot run until another thread of this process wakes it: it waits on a private
    /// futex, with no timeout, and the word still has the value that it waits on.
    ///
    /// If that is so of all threads, none can have run by any later time, however briefly.
    pub(crate) fn is_blocked(&self) -> bool {
        let words = registers(self.frame);
        is_restarting(&words)
            && words[RAX] == sys::number::FUTEX
            && [PRIVATE_WAIT, PRIVATE_WAIT_BITSET].contains(&(words[RSI] & 0xff))
            && words[R10] == 0
            // SAFETY: the thread is about to wait on this word, so it is mapped.
            && unsafe { (words[RDI] as *const u32).read_volatile() } == words[RDX] as u32
    }

    /// Whether it is blocked on a semaphore or a condition, as one that waits for work is. glibc's
    /// other kind of wait is for a mutex, such as the GIL's own, which is soon let go.
    pub(crate) fn is_idle(&self) -> bool {
        self.is_blocked() && registers(self.frame)[RSI] & 0xff == PRIVATE_WAIT_BITSET
    }

    /// In a resumed process: moves the deadline of its wait from the old monotonic clock to this
    /// machine's. After a reboot it would otherwise wait for the old uptime to come round again.
    pub(crate) fn shift_deadline(&self, nanoseconds: i64) {
        const BILLION: i64 = 1_000_000_000;
        let words = registers(self.frame);
        // `select` on nothing is how Python 3.10 sleeps. Its deadline is out of reach, so the sleep
        // ends now.
        let is_select = [RDI, RSI, RDX, R10].iter().all(|register| words[*register] == 0);
        if was_interrupted(&words) && is_select && nanoseconds < 0 {
            // SAFETY: the frame is that of a thread that does not run.
            unsafe { *(self.frame as *mut usize).add(RAX) = 0 };
        }
        let deadline = match words[RAX] {
            _ if !is_restarting(&words) => return,
            sys::number::FUTEX if words[RSI] as u32 as usize == PRIVATE_WAIT_BITSET => words[R10],
            sys::number::CLOCK_NANOSLEEP => words[RDX],
            _ => return,
        };
        if is_on_stack(deadline, &words) {
            // SAFETY: the call was given a `struct timespec` there, and the thread does not run.
            let time = unsafe { &mut *(deadline as *mut [i64; 2]) };
            let old = time[0].saturating_mul(BILLION).saturating_add(time[1]);
            let new = old.saturating_add(nanoseconds).max(0);
            *time = [new / BILLION, new % BILLION];
        }
    }

    /// Starts it in a clone, and returns its new id.
    pub(crate) fn start(&self, is_read_only: bool) -> sys::Result<i32> {
        // VM, FS, FILES, SIGHAND, THREAD, SYSVSEM and SETTLS, as `pthread_create` has them.
        const SHARED: usize = 0x100 | 0x200 | 0x400 | 0x800 | 0x1_0000 | 0x4_0000 | 0x8_0000;
        const CLONE_PARENT_SETTID: usize = 0x10_0000;
        let Registration { thread_pointer, tid_field, .. } = self.registration;
        let flags = if tid_field == 0 { SHARED } else { SHARED | CLONE_PARENT_SETTID };
        let stack = (ptr::from_ref(self) as usize - 256) & !15;
        let result: isize;
        // SAFETY: the new thread runs on its old stack, below its record, where only the frames
        // of a wait that no longer exists lie. It never returns into this function.
        unsafe {
            asm!("syscall", "test rax, rax", "jnz 2f", "mov rdi, r12", "mov rsi, r13",
                "call {resume}", "2:", resume = sym resume,
                inlateout("rax") sys::number::CLONE => result, in("rdi") flags, in("rsi") stack,
                in("rdx") tid_field, in("r10") 0usize, in("r8") thread_pointer, in("r12") self,
                in("r13") usize::from(is_read_only), lateout("rcx") _, lateout("r11") _,
                options(nostack));
        }
        if result < 0 { Err(sys::Errno(-result as i32)) } else { Ok(result as i32) }
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        with_list(|| OPEN_ROUND.store(0, Relaxed));
        RELEASED.store(self.round, Release);
        futex_wake(&RELEASED);
    }
}

/// glibc uses this signal for `setuid`, and so lets no thread block it.
const SIGNAL: i32 = 33;
/// glibc's own handler ignores all but `SI_TKILL`, so a signal of ours that comes late is harmless.
const SI_QUEUE: i32 = -1;
const DEADLINE_MICROSECONDS: u64 = 2_000_000;
/// Where glibc keeps a thread's id. Checked against `gettid` before it is relied on.
const TID_OFFSET: usize = 0x2d0;
// Operations on a futex.
const PRIVATE_WAIT: usize = 128;
const PRIVATE_WAIT_BITSET: usize = 128 | 9;
// Where a `ucontext_t` has each register.
const R9: usize = 6;
const R10: usize = 7;
const RDI: usize = 13;
const RSI: usize = 14;
const RDX: usize = 17;
const RAX: usize = 18;
const RCX: usize = 19;
const RSP: usize = 20;
const RIP: usize = 21;

/// The round that threads may still join, or 0.
static OPEN_ROUND: AtomicU32 = AtomicU32::new(0);
/// The last round whose threads may go on.
static RELEASED: AtomicU32 = AtomicU32::new(0);
static ARRIVALS: AtomicU32 = AtomicU32::new(0);
static FIRST: AtomicPtr<Thread> = AtomicPtr::new(ptr::null_mut());
static LIST_LOCK: AtomicBool = AtomicBool::new(false);
static GLIBC_HANDLER: AtomicUsize = AtomicUsize::new(0);
static RSEQ_OFFSET: AtomicUsize = AtomicUsize::new(0);
static RSEQ_SIZE: AtomicUsize = AtomicUsize::new(0);

/// What the kernel knows of a thread outside its registers, and a clone does not inherit.
struct Registration {
    thread_pointer: usize,
    /// Zero for a thread that glibc did not make.
    tid_field: usize,
    /// Cleared when the thread exits, which is what `pthread_join` waits for.
    clear_on_exit: usize,
    robust_list: [usize; 2],
}

impl Registration {
    fn of_this_thread() -> Self {
        const PR_GET_TID_ADDRESS: usize = 40;
        let thread_pointer: usize;
        // SAFETY: by the x86-64 ABI, the thread control block starts with its own address.
        unsafe { asm!("mov {}, fs:0", out(reg) thread_pointer, options(nostack, readonly)) };
        let field = thread_pointer + TID_OFFSET;
        // SAFETY: the offset lies within glibc's thread control block.
        let tid_field = if unsafe { *(field as *const i32) } == sys::tid() { field } else { 0 };
        // Kernels without the `prctl` leave the guess in place, which holds up to glibc 2.42.
        let (mut clear_on_exit, mut head, mut length) = (tid_field, 0usize, 0usize);
        // SAFETY: each call writes one word to each address given.
        unsafe {
            let _ = syscall!(PRCTL, PR_GET_TID_ADDRESS, &mut clear_on_exit);
            let _ = syscall!(GET_ROBUST_LIST, 0, &mut head, &mut length);
        }
        Self { thread_pointer, tid_field, clear_on_exit, robust_list: [head, length] }
    }

    /// Makes the calling thread the one that was recorded.
    fn adopt(&self) {
        // SAFETY: these addresses belong to the control block that the thread now runs on.
        unsafe {
            if self.tid_field != 0 {
                *(self.tid_field as *mut i32) = sys::tid();
            }
            let _ = syscall!(SET_TID_ADDRESS, self.clear_on_exit);
            let _ = syscall!(SET_ROBUST_LIST, self.robust_list[0], self.robust_list[1]);
        }
    }
}

/// Our handler, in place of glibc's until this is dropped.
struct Handler([usize; 4]);

impl Handler {
    fn install() -> sys::Result<Self> {
        const SIGINFO_RESTART: usize = 0x4 | 0x1000_0000;
        // SAFETY: the handler makes only system calls. libc's wrapper refuses this signal.
        let old = unsafe { sys::set_handler(SIGNAL, park as *const () as usize, SIGINFO_RESTART) }?;
        GLIBC_HANDLER.store(old[0], Relaxed);
        Ok(Self(old))
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: this is the action that the kernel gave us.
        let _ = unsafe { syscall!(RT_SIGACTION, SIGNAL, &self.0, 0, 8) };
    }
}

/// The kernel's `siginfo_t`: the code is word 2, and a queued value word 6.
type SignalInfo = [i32; 32];

fn signal(pid: i32, tid: i32, round: u32) -> sys::Result<usize> {
    let mut info: SignalInfo = [0; 32];
    (info[0], info[2], info[4], info[6]) = (SIGNAL, SI_QUEUE, pid, round as i32);
    // SAFETY: `info` has the size of `siginfo_t`.
    unsafe { syscall!(RT_TGSIGQUEUEINFO, pid, tid, SIGNAL, &info) }
}

extern "C" fn park(signal: i32, info: &SignalInfo, frame: usize) {
    if info[2] != SI_QUEUE {
        if let handler @ 2.. = GLIBC_HANDLER.load(Relaxed) {
            // SAFETY: glibc installs this handler with `SA_SIGINFO`, so it has this signature.
            let handler: extern "C" fn(i32, &SignalInfo, usize) =
                unsafe { core::mem::transmute(handler) };
            handler(signal, info, frame);
        }
        return;
    }
    restart_timed_wait(frame);
    let mut thread = Thread {
        next: ptr::null(),
        round: info[6] as u32,
        tid: sys::tid(),
        frame,
        in_system_call: is_in_system_call(frame),
        name: [0; 16],
        registration: Registration::of_this_thread(),
    };
    const PR_GET_NAME: usize = 16;
    // SAFETY: a name is sixteen bytes.
    let _ = unsafe { syscall!(PRCTL, PR_GET_NAME, &mut thread.name) };
    let joined = with_list(|| {
        let open = OPEN_ROUND.load(Relaxed) == thread.round;
        if open {
            thread.next = FIRST.load(Relaxed);
            FIRST.store(&raw mut thread, Release);
        }
        open
    });
    if joined {
        ARRIVALS.fetch_add(1, Release);
        futex_wake(&ARRIVALS);
        wait_for_release(thread.round, u64::MAX);
    }
}

fn is_in_system_call(frame: usize) -> bool {
    let words = registers(frame);
    is_restarting(&words) || was_interrupted(&words)
}

/// The call's number is gone from the registers then, so only its arguments tell which it was.
fn was_interrupted(words: &[usize; 22]) -> bool {
    words[RCX] == words[RIP] && words[RAX] as isize == -(sys::EINTR.0 as isize)
}

fn is_on_stack(address: usize, words: &[usize; 22]) -> bool {
    address.wrapping_sub(words[RSP]) < 1 << 16 && address.is_multiple_of(8)
}

/// Linux restarts no wait that has a deadline. Python would work out the time that is left, and
/// `SimpleQueue.get` takes less than none, as in a clone that wakes late, to mean for ever. A wait
/// that stays in its call also keeps its deadline where a resume can find it.
fn restart_timed_wait(frame: usize) {
    const ANY_CLOCK: usize = 0xffff_feff;
    const MONOTONIC_ABSOLUTE: [u32; 2] = [1, 1];
    let words = registers(frame);
    let is_futex = words[RSI] & ANY_CLOCK == PRIVATE_WAIT_BITSET && words[R9] as u32 == u32::MAX;
    let is_sleep = [words[RDI] as u32, words[RSI] as u32] == MONOTONIC_ABSOLUTE && words[R10] == 0;
    let call = match was_interrupted(&words) {
        true if is_futex && is_on_stack(words[R10], &words) => sys::number::FUTEX,
        true if is_sleep && is_on_stack(words[RDX], &words) => sys::number::CLOCK_NANOSLEEP,
        _ => return,
    };
    // SAFETY: the frame is this thread's own. This is what Linux does to restart a call.
    unsafe {
        *(frame as *mut usize).add(RAX) = call;
        *(frame as *mut usize).add(RIP) -= 2;
    }
}

/// `syscall` leaves its return address in RCX. A call to be restarted is two bytes before that.
fn is_restarting(words: &[usize; 22]) -> bool {
    words[RCX] == words[RIP] + 2
}

fn registers(frame: usize) -> [usize; 22] {
    // SAFETY: a `ucontext_t` starts with five words and then the general registers.
    unsafe { *(frame as *const [usize; 22]) }
}

extern "C" fn resume(thread: &Thread, is_read_only: usize) -> ! {
    const PR_SET_NAME: usize = 15;
    thread.registration.adopt();
    if is_read_only != 0 {
        let _ = read_only::confine_thread();
    }
    // SAFETY: the name is sixteen bytes.
    let _ = unsafe { syscall!(PRCTL, PR_SET_NAME, &thread.name) };
    if thread.registration.tid_field != 0 {
        let rseq =
            Rseq { offset: RSEQ_OFFSET.load(Relaxed) as isize, size: RSEQ_SIZE.load(Relaxed) };
        rseq.register(thread.registration.thread_pointer);
    }
    // The main thread calls Python before it lets go, and we may hold a lock that it needs there.
    wait_for_release(thread.round, sys::monotonic_microseconds() + 1_000_000);
    // SAFETY: the frame is intact, and this is the stack pointer that a returning handler leaves.
    unsafe { asm!("mov rsp, {}", "jmp {}", in(reg) thread.frame, sym sigreturn, options(noreturn)) }
}

fn wait_for_release(round: u32, deadline_microseconds: u64) {
    loop {
        let released = RELEASED.load(Acquire);
        if released >= round || sys::monotonic_microseconds() >= deadline_microseconds {
            return;
        }
        futex_wait(&RELEASED, released, (deadline_microseconds != u64::MAX).then_some(&[1, 0]));
    }
}

/// Every holder has all signals blocked, so it cannot be parked while it holds the lock.
fn with_list<T>(change: impl FnOnce() -> T) -> T {
    while LIST_LOCK.swap(true, Acquire) {
        // SAFETY: takes no address.
        let _ = unsafe { syscall!(SCHED_YIELD) };
    }
    let result = change();
    LIST_LOCK.store(false, Release);
    result
}

fn futex_wait(word: &AtomicU32, seen: u32, timeout: Option<&[u64; 2]>) {
    let timeout = timeout.map_or(0, |timeout| ptr::from_ref(timeout) as usize);
    // SAFETY: the word and the timeout, if any, outlive the call. 128 is a private wait.
    let _ = unsafe { syscall!(FUTEX, word, 128, seen as usize, timeout) };
}

fn futex_wake(word: &AtomicU32) {
    // SAFETY: the word outlives the call. 129 is a private wake.
    let _ = unsafe { syscall!(FUTEX, word, 129, i32::MAX) };
}
