//! Helpers that the host and the guest both need, and that know neither.

#[cfg(unix)]
pub mod entry;
pub mod paths;
pub mod replace;
pub mod set_aside;
pub mod text;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays usable if another holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
