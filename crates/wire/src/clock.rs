//! Deadlines on a clock that stands still while this process is stopped or its machine suspended.
//!
//! Nobody could have answered during such a pause, so it must not count against them.

use std::io;
use std::time::Duration;

use tokio::time::Instant;

const TICK: Duration = Duration::from_secs(1);

/// Counts from the first time that it is polled.
pub async fn sleep(mut left: Duration) {
    while !left.is_zero() {
        let (tick, before) = (left.min(TICK), Instant::now());
        tokio::time::sleep(tick).await;
        left = left.saturating_sub(counted(tick, before.elapsed()));
    }
}

pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> io::Result<T> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = sleep(limit) => Err(io::ErrorKind::TimedOut.into()),
    }
}

/// A tick that ends far too late held a pause. None of it counts, so that what came during the
/// pause is read before any deadline passes.
fn counted(asked: Duration, elapsed: Duration) -> Duration {
    if elapsed > asked + TICK { Duration::ZERO } else { elapsed }
}

#[test]
fn a_pause_does_not_count_and_a_busy_moment_does() {
    assert_eq!(counted(TICK, Duration::from_secs(130)), Duration::ZERO);
    assert_eq!(counted(TICK, Duration::from_millis(1300)), Duration::from_millis(1300));
}
