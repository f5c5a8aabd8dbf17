//! System V shared memory, which belongs to no process and outlives the one that made it.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use procfs::{Current, FromRead, SharedMemorySegments, Shm};

/// Empty unless the sandbox has namespaces of its own, as the segments would be the host's.
pub(crate) struct Segments(Option<File>);

impl Segments {
    pub(crate) fn open() -> Self {
        let is_ours = rustix::process::getpid().is_init();
        Self(is_ours.then(|| File::open(SharedMemorySegments::PATH).ok()).flatten())
    }

    pub(crate) fn ids(&self) -> Vec<u64> {
        self.list().iter().map(|segment| segment.shmid).collect()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.list().iter().map(|segment| segment.rss + segment.swap).sum()
    }

    /// Removes those that are not among `earlier`, and whose maker has ended.
    #[allow(unsafe_code, reason = "rustix does not wrap System V calls")]
    pub(crate) fn remove_new_orphans(&self, earlier: &[u64]) {
        for Shm { shmid, cpid, .. } in self.list() {
            if !earlier.contains(&shmid) && !Path::new(&format!("/proc/{cpid}")).exists() {
                // SAFETY: this command ignores the buffer.
                unsafe { libc::shmctl(shmid as i32, libc::IPC_RMID, std::ptr::null_mut()) };
            }
        }
    }

    fn list(&self) -> Vec<Shm> {
        let Some(mut file) = self.0.as_ref().filter(|_| may_be_any()) else { return Vec::new() };
        let _ = file.rewind();
        SharedMemorySegments::from_read(file).map(|all| all.0).unwrap_or_default()
    }
}

/// Each cell waits for this question, and the list in `/proc` is slower to answer it.
#[allow(unsafe_code, reason = "rustix does not wrap System V calls")]
fn may_be_any() -> bool {
    const SHM_INFO: i32 = 14;
    // Room for a `struct shm_info`, whose first field is the number of segments.
    let mut info = [0i32; 32];
    // SAFETY: this command writes a `struct shm_info`, which is smaller than the buffer.
    let result = unsafe { libc::syscall(libc::SYS_shmctl, 0, SHM_INFO, info.as_mut_ptr()) };
    result < 0 || info[0] > 0
}
