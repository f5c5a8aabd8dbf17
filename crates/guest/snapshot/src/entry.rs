//! The functions that the kernel calls through `ctypes.PyDLL`, which keeps the GIL.

use alloc::vec::Vec;

use crate::arena::ARENA;
use crate::descriptors::{Plumbing, Table};
use crate::protocol::{EXPORT, Wake, WakeRequest};
use crate::report::{Loss, Report};
use crate::sys::{self, Owned, syscall};
use crate::threads::{Parked, Rseq};
use crate::{blame, export, hot_pages, mappings, object_heap, read_only};

/// Mirrored by `_Arguments` in the kernel's `snapshot.py`.
#[repr(C)]
pub struct Arguments {
    /// The socket that the frozen copy listens on. The caller closes it afterwards.
    channel: i32,
    control: i32,
    output: i32,
    rseq_size: u32,
    rseq_offset: isize,
    /// Set in a woken clone, and valid until the next snapshot.
    report: *const u8,
    report_length: usize,
    python: blame::Python,
    /// Whether the event loop has anything to wait for.
    has_tasks: bool,
    /// The address of glibc's `__curbrk`, or 0.
    known_break: usize,
}

impl Arguments {
    fn rseq(&self) -> Rseq {
        Rseq { offset: self.rseq_offset, size: self.rseq_size as usize }
    }
}

#[allow(clippy::large_enum_variant, reason = "a frozen process must not grow its arena")]
enum Request {
    Wake(WakeRequest, Plumbing),
    Export(Owned),
}

/// Leaves a frozen copy of this process behind.
///
/// Returns 0 in the original, a negated `errno` if there is no copy, and a [`Wake`] in each clone
/// that the copy later wakes.
///
/// # Safety
/// Call it on the main thread, and never while another function of this library runs.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn takeback_freeze(arguments: &mut Arguments) -> i32 {
    let mask = sys::set_signal_mask(u64::MAX);
    // SAFETY: the last call has returned, and all that outlived it was the report.
    let result = unsafe { ARENA.reset() }.and_then(|()| freeze(arguments));
    sys::set_signal_mask(mask);
    match result {
        Ok(wake) => wake.map_or(0, |wake| wake as i32),
        Err(error) => -error.0,
    }
}

/// Has a thread that crashes say so on `control`. A handler that is set later must chain to ours.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub extern "C" fn takeback_watch_crashes(control: i32) {
    blame::watch_crashes(control);
}

/// Says that the calling thread is about to end the process.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub extern "C" fn takeback_name_culprit() {
    blame::name_culprit();
}

/// Stops the calling thread, for good, from changing files. Returns 0 or a negated `errno`.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub extern "C" fn takeback_make_thread_read_only() -> i32 {
    read_only::confine_thread().map_or_else(|error| -error.0, |()| 0)
}

/// Notes which pages have been written since the last snapshot. See [`hot_pages`].
///
/// # Safety
/// As for [`takeback_freeze`].
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn takeback_learn_hot_pages() {
    // SAFETY: as in `takeback_freeze`.
    if unsafe { ARENA.reset() }.is_ok() {
        hot_pages::learn();
    }
}

/// The `alloc` of a `PyObjectArenaAllocator`. Returns null if there is no memory.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub extern "C" fn takeback_allocate_object_arena(_context: usize, size: usize) -> usize {
    object_heap::allocate(size).unwrap_or(0)
}

fn freeze(arguments: &mut Arguments) -> sys::Result<Option<Wake>> {
    let parked = Parked::all()?;
    let mut table = Table::survey(arguments.channel, arguments.control, arguments.output)?;
    let alarm = alarm();
    if sys::clone_as_sibling()? != 0 {
        drop(parked);
        hot_pages::copy_ahead();
        return Ok(None);
    }

    // From here on this is not the caller's process, so a failure must not return to the caller.
    let name = rename(b"takeback-frozen\0");
    // SAFETY: takes no address. A group of its own keeps the cell's signals away from the copy.
    let _ = unsafe { syscall!(SETPGID, 0, 0) };
    if table.detach().is_err() {
        sys::exit(1);
    }
    let is_busy =
        arguments.has_tasks || alarm != [0; 4] || parked.threads().any(|each| !each.is_blocked());
    let mut report = Report::default();
    // Goes round again in each process that is resumed from an image of this one.
    let (request, plumbing) = loop {
        let mut ready = Vec::from(sys::pid().to_ne_bytes());
        ready.extend([table.claims_anything(), is_busy].map(u8::from));
        ready.extend_from_slice(table.write_locked_path().unwrap_or_default());
        let _ = sys::write(arguments.channel, &ready);
        match sleep_until_cloned(arguments.channel) {
            Request::Wake(request, plumbing) => break (request, plumbing),
            Request::Export(socket) => {
                table.note_versions();
                // The number means something else in a resumed process.
                let socket = core::mem::ManuallyDrop::new(socket).0;
                let Arguments { channel, known_break, .. } = *arguments;
                let resumed = export::serve(socket, channel, arguments.rseq(), known_break);
                table.adopt();
                if resumed.clock_shift != 0 {
                    parked.threads().for_each(|each| each.shift_deadline(resumed.clock_shift));
                }
                report.add(Loss::Resumed, -1, &resumed.notes);
            }
        }
    };
    rename(&name);
    if take_over(arguments, &request, plumbing, &table, &parked, &mut report).is_err() {
        sys::exit(1);
    }
    if !request.wake.is_throwaway() {
        // SAFETY: four words have the layout of `struct itimerval`.
        let _ = unsafe { syscall!(SETITIMER, 0, &alarm, 0) };
    }
    let report = report.0.leak();
    (arguments.report, arguments.report_length) = (report.as_ptr(), report.len());
    Ok(Some(request.wake))
}

/// The whole life of a frozen process. Returns only in a clone of it.
fn sleep_until_cloned(channel: i32) -> Request {
    loop {
        let Some(request) = receive(channel) else {
            // SAFETY: takes no address. Freeing a large copy should not slow a running cell.
            let _ = unsafe { syscall!(SETPRIORITY, 0, 0, 10) };
            sys::exit(0);
        };
        match sys::clone_as_sibling() {
            Ok(0) => return request,
            cloned => {
                drop(request);
                let _ = sys::write(channel, &cloned.unwrap_or_else(|error| -error.0).to_ne_bytes());
            }
        }
    }
}

fn take_over(
    arguments: &Arguments,
    request: &WakeRequest,
    plumbing: Plumbing,
    table: &Table,
    parked: &Parked,
    report: &mut Report,
) -> sys::Result<()> {
    const PR_SET_PDEATHSIG: usize = 1;
    const SIGKILL: usize = 9;
    // SAFETY: neither takes an address. The session is how the supervisor knows our children.
    unsafe {
        syscall!(SETSID)?;
        syscall!(PRCTL, PR_SET_PDEATHSIG, SIGKILL)?;
    }
    let wake = request.wake;
    let disabled = table.attach(wake, &plumbing, report);
    mappings::review(wake, &disabled, report);
    if wake == Wake::Look {
        // Before the threads exist, so that they inherit it.
        read_only::confine_thread()?;
    }
    parked.adopt(arguments.rseq());
    blame::start_threads(parked, request, &arguments.python, report)
}

fn receive(channel: i32) -> Option<Request> {
    const ONE_DESCRIPTOR: usize = 20;
    const TWO_DESCRIPTORS: usize = 24;
    let (mut bytes, mut rights) = ([0u8; WakeRequest::BYTES], [0usize; 3]);
    let vector = [&raw mut bytes as usize, WakeRequest::BYTES];
    let mut header =
        [0, 0, &raw const vector as usize, 1, &raw mut rights as usize, TWO_DESCRIPTORS, 0];
    // SAFETY: the arrays have the layouts of `msghdr`, `iovec` and a `cmsghdr` with its data.
    let length = unsafe { syscall!(RECVMSG, channel, &mut header, 0) }.ok()?;
    if bytes[0] == EXPORT && rights[0] == ONE_DESCRIPTOR {
        return Some(Request::Export(Owned(rights[2] as i32)));
    }
    if length != WakeRequest::BYTES || rights[0] != TWO_DESCRIPTORS {
        return None;
    }
    let (control, output) = (Owned(rights[2] as i32), Owned((rights[2] >> 32) as i32));
    Some(Request::Wake(WakeRequest::decode(&bytes)?, Plumbing { control, output }))
}

/// The pending `alarm`, which a clone does not inherit.
fn alarm() -> [u64; 4] {
    let mut timer = [0u64; 4];
    // SAFETY: four words have the layout of `struct itimerval`.
    let _ = unsafe { syscall!(GETITIMER, 0, &mut timer) };
    timer
}

/// Sets the name that `ps` shows, and returns the old one.
fn rename(name: &[u8; 16]) -> [u8; 16] {
    let mut old = [0u8; 16];
    // SAFETY: `PR_GET_NAME` and `PR_SET_NAME` each take sixteen bytes.
    unsafe {
        let _ = syscall!(PRCTL, 16, &mut old);
        let _ = syscall!(PRCTL, 15, name);
    }
    old
}
