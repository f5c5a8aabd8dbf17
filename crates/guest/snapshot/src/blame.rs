//! Says which thread ended the process, and keeps that thread from doing so again in a clone.

use alloc::format;
use alloc::vec::Vec;
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

use crate::protocol::{CULPRIT, RENAMED, Wake, WakeRequest, record};
use crate::report::{Loss, Report};
use crate::sys::{self, syscall};
use crate::threads::{Parked, Thread};

/// `PyThreadState_SetAsyncExc`, and the exceptions that the kernel's `snapshot.py` gives it.
#[repr(C)]
pub(crate) struct Python {
    set_async_exception: extern "C" fn(usize, usize) -> i32,
    stop: usize,
    halt: usize,
    pause: usize,
}

static CONTROL: AtomicI32 = AtomicI32::new(-1);

pub(crate) fn watch_crashes(control: i32) {
    const NODEFER_RESETHAND: usize = 0x4000_0000 | 0x8000_0000;
    extern "C" fn crash(signal: i32) {
        name_culprit();
        // SAFETY: takes no address. The signal's action is the default again, so this is the end.
        let _ = unsafe { syscall!(TGKILL, sys::pid(), sys::tid(), signal) };
    }
    CONTROL.store(control, Relaxed);
    // SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
    for signal in [4, 6, 7, 8, 11] {
        // SAFETY: the handler makes only system calls.
        let _ = unsafe { sys::set_handler(signal, crash as *const () as usize, NODEFER_RESETHAND) };
    }
}

pub(crate) fn name_culprit() {
    let _ = sys::write(CONTROL.load(Relaxed), &record(CULPRIT, [sys::pid(), sys::tid()]));
}

/// In a clone, starts each thread again, and raises an exception in those that must not go on.
///
/// Python code would be too late for that: it gives up the GIL to any thread that waits for it.
pub(crate) fn start_threads(
    parked: &Parked,
    request: &WakeRequest,
    python: &Python,
    report: &mut Report,
) -> sys::Result<()> {
    // False for a thread that Python does not know.
    let raise = |ident, exception| (python.set_async_exception)(ident, exception) != 0;
    // A busy thread may wake any other.
    let is_read_only =
        request.wake == Wake::Copy && parked.threads().any(|each| !each.is_blocked());
    let (mut names, mut busy) = (Vec::new(), Vec::new());
    let mut start = |thread: &Thread, report: &mut Report| -> sys::Result<()> {
        let (former, ident, is_idle) = (thread.tid, thread.ident(), thread.is_idle());
        let tid = thread.start(is_read_only)?;
        names.extend(record(RENAMED, [tid, former]));
        let kind = if is_idle { Loss::IdleThread } else { Loss::BusyThread };
        report.add(kind, tid, format!("{ident}").as_bytes());
        Ok(())
    };
    // An idle thread will do nothing by itself, so it cannot be the cause of anything.
    let mut suspects = Vec::new();
    for thread in parked.threads() {
        match request.suspects.iter().find(|suspect| suspect.tid == thread.tid) {
            _ if thread.is_idle() => {}
            Some(suspect) => {
                suspects.push((thread, suspect));
                continue;
            }
            None => busy.push(thread.ident()),
        }
        start(thread, report)?;
    }
    let mut is_explained = false;
    for (thread, suspect) in suspects {
        // One that came back from a first exception has caught it, or never left a native call.
        let ident = thread.ident();
        let is_python = raise(ident, if suspect.strikes > 1 { python.halt } else { python.stop });
        let is_left_out = (is_python || request.stop_all_if_unexplained)
            && suspect.strikes > 1 + u8::from(thread.in_system_call);
        if !is_left_out {
            start(thread, report)?;
        }
        if is_python || is_left_out {
            is_explained |= suspect.is_new;
            report.add(Loss::StoppedThread, -1, format!("{ident}").as_bytes());
        }
    }
    if is_explained {
        report.add(Loss::Explained, -1, b"");
    }
    for ident in busy {
        if request.wake.is_throwaway() {
            raise(ident, python.pause);
        } else if request.stop_all_if_unexplained && !is_explained && raise(ident, python.stop) {
            report.add(Loss::SuspectedThread, -1, format!("{ident}").as_bytes());
        }
    }
    let _ = sys::write(CONTROL.load(Relaxed), &names);
    Ok(())
}
