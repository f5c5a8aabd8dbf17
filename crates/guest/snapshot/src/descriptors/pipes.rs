//! Pipes: made afresh in a clone, with the data that was waiting in them.

use alloc::vec::Vec;

use super::Descriptor;
use crate::report::{Loss, Report};
use crate::sys::{self, syscall};

#[derive(Default)]
pub(super) struct Pipes(Vec<Pipe>);

struct Pipe {
    ends: Vec<Descriptor>,
    capacity: usize,
    pending: Option<Vec<u8>>,
    /// Nobody had the other end any more, so a clone that lacks it has lost nothing.
    hung_up: bool,
}

const F_SETPIPE_SZ: usize = 1031;
const F_GETPIPE_SZ: usize = 1032;

impl Pipes {
    pub(super) fn add(&mut self, end: Descriptor) {
        let known =
            self.0.iter().position(|pipe| pipe.ends[0].stat.identity() == end.stat.identity());
        let index = known.unwrap_or_else(|| {
            let capacity = sys::fcntl(end.fd, F_GETPIPE_SZ, 0).unwrap_or(1 << 16);
            let hung_up = sys::is_hung_up(end.fd);
            self.0.push(Pipe { ends: Vec::new(), capacity, pending: None, hung_up });
            self.0.len() - 1
        });
        let pipe = &mut self.0[index];
        pipe.ends.push(end);
        if pipe.pending.is_none() && !end.is_writable() {
            pipe.pending = peek(end.fd, pipe.capacity).ok();
        }
    }

    pub(super) fn attach(&self, report: &mut Report) {
        for pipe in &self.0 {
            let writers = pipe.ends.iter().filter(|end| end.is_writable()).count();
            let is_one_sided = writers == 0 || writers == pipe.ends.len();
            if pipe.recreate().is_err() || (is_one_sided && !pipe.hung_up) {
                report.add(Loss::Pipe, pipe.ends[0].fd, b"");
            }
        }
    }
}

impl Pipe {
    fn recreate(&self) -> sys::Result<()> {
        let [reader, writer] = sys::pipe()?;
        let _ = sys::fcntl(writer.0, F_SETPIPE_SZ, self.capacity);
        sys::write(writer.0, self.pending.as_deref().unwrap_or_default())?;
        for end in &self.ends {
            end.restore(if end.is_writable() { &writer } else { &reader });
        }
        Ok(())
    }
}

/// Reads what waits in a pipe without taking it out.
fn peek(fd: i32, capacity: usize) -> sys::Result<Vec<u8>> {
    const SPLICE_F_NONBLOCK: usize = 2;
    let [reader, writer] = sys::pipe()?;
    let _ = sys::fcntl(writer.0, F_SETPIPE_SZ, capacity);
    // SAFETY: takes no address.
    unsafe { syscall!(TEE, fd, writer.0, capacity, SPLICE_F_NONBLOCK) }?;
    Ok(sys::read_to_end(reader.0))
}
