//! The system calls that a sandbox may not make, and why.
//!
//! The program is assembled here because it needs two things that seccompiler lacks: a different
//! error for each rule, and a range, to refuse every call that is newer than this list.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use anyhow::Context;
use libc::{c_long, sock_filter};

use super::check;

/// Calls that are refused for one reason.
pub(super) struct Rule {
    calls: &'static [c_long],
    /// All of these must hold.
    when: &'static [Test],
    action: u32,
}

/// Rules as the kernel takes them.
pub(super) struct Filter(Vec<sock_filter>);

/// A test of the low 32 bits of an argument, given by its position.
enum Test {
    Is(u32, u32),
    IsNot(u32, u32),
    HasAny(u32, u32),
    HasNone(u32, u32),
}

/// `mseal`. Later calls, and those of the x32 interface, look as if the kernel lacked them.
const NEWEST_CALL: u32 = 462;

/// libc lacks this number on some processors. It is the same on all.
pub(super) const FCHMODAT2: c_long = 452;

/// Stands for the caller where a pidfd is expected.
const PIDFD_SELF: i32 = -10000;

/// Requests of `fcntl` and `ioctl` that libc lacks.
const F_SETOWN_EX: u32 = 15;
const FIOSETOWN: u32 = 0x8901;
const SIOCSPGRP: u32 = 0x8902;
const FS_IOC_SETFLAGS: u32 = 0x4008_6602;
const FS_IOC_SETVERSION: u32 = 0x4008_7602;
const EXT4_IOC_SETVERSION: u32 = 0x4008_6604;
const FS_IOC_FSSETXATTR: u32 = 0x401c_5820;
const FS_IOC_ENABLE_VERITY: u32 = 0x4080_6685;
const FS_IOC_SET_ENCRYPTION_POLICY: u32 = 0x800c_6613;

/// With one of these flags, `open` reads no file.
const OPENS_NO_FILE: u32 = (libc::O_DIRECTORY | libc::O_PATH) as u32;

const NAMESPACES: u32 = (libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP) as u32;

pub(super) const ALWAYS: &[Rule] = &[
    // A new user namespace gives capabilities back, and with them much of the kernel's surface.
    refuse_when(&[libc::SYS_clone, libc::SYS_unshare], &[Test::HasAny(0, NAMESPACES)]),
    refuse(&[libc::SYS_setns]),
    // Its flags lie in memory, out of a filter's sight. On this error libc falls back to `clone`.
    Rule { calls: &[libc::SYS_clone3], when: &[], action: fail(libc::ENOSYS) },
    // One cell must not end all the snapshots that would bring the session back.
    refuse_when(&[libc::SYS_kill], &[Test::Is(0, -1_i32 as u32)]),
    // Nor may it reach into a snapshot or the supervisor.
    refuse(&[
        libc::SYS_ptrace,
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_pidfd_getfd,
    ]),
    refuse_when(&[libc::SYS_process_madvise], &[Test::IsNot(0, PIDFD_SELF as u32)]),
    // Keyrings have no namespace, and hold the user's secrets.
    refuse(&[libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key]),
    // Common ways into the kernel, which ordinary programs do without.
    refuse(&[
        libc::SYS_bpf,
        libc::SYS_perf_event_open,
        libc::SYS_userfaultfd,
        libc::SYS_fanotify_init,
    ]),
    // Its operations bypass this filter, and a ring cannot be copied into a snapshot.
    Rule {
        calls: &[libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register],
        when: &[],
        action: fail(libc::ENOSYS),
    },
    // The file tree is final.
    refuse(&[
        libc::SYS_mount,
        libc::SYS_umount2,
        libc::SYS_pivot_root,
        libc::SYS_chroot,
        libc::SYS_open_tree,
        libc::SYS_move_mount,
        libc::SYS_fsopen,
        libc::SYS_fsconfig,
        libc::SYS_fsmount,
        libc::SYS_fspick,
        libc::SYS_mount_setattr,
        libc::SYS_open_by_handle_at,
    ]),
    // These run the machine. Most need a capability too, so this is a second lock.
    refuse(&[
        libc::SYS_acct,
        libc::SYS_clock_settime,
        libc::SYS_delete_module,
        libc::SYS_finit_module,
        libc::SYS_init_module,
        libc::SYS_kexec_load,
        libc::SYS_quotactl,
        libc::SYS_reboot,
        libc::SYS_settimeofday,
        libc::SYS_swapoff,
        libc::SYS_swapon,
        libc::SYS_syslog,
        libc::SYS_vhangup,
    ]),
    #[cfg(target_arch = "x86_64")]
    refuse(&[libc::SYS_ioperm, libc::SYS_iopl, libc::SYS_kexec_file_load, libc::SYS_modify_ldt]),
    // These type into a terminal.
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, libc::TIOCSTI as u32)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, libc::TIOCLINUX as u32)]),
    // Other families load rarely used kernel code, and vsock ignores network namespaces.
    Rule {
        calls: &[libc::SYS_socket, libc::SYS_socketpair],
        when: &[
            Test::IsNot(0, libc::AF_UNIX as u32),
            Test::IsNot(0, libc::AF_INET as u32),
            Test::IsNot(0, libc::AF_INET6 as u32),
            Test::IsNot(0, libc::AF_NETLINK as u32),
        ],
        action: fail(libc::EAFNOSUPPORT),
    },
    // libc lists interfaces over the routing protocol, and needs no other.
    refuse_when(
        &[libc::SYS_socket],
        &[Test::Is(0, libc::AF_NETLINK as u32), Test::IsNot(2, libc::NETLINK_ROUTE as u32)],
    ),
];

/// What namespaces would have kept apart, and Landlock does not.
pub(super) const WITHOUT_NAMESPACES: &[Rule] = &[
    // The broker makes these sockets, and ties them to the loopback device.
    ask_when(
        &[libc::SYS_socket],
        &[Test::IsNot(0, libc::AF_UNIX as u32), Test::IsNot(0, libc::AF_NETLINK as u32)],
    ),
    // These signal a process, or set its priority or limits. An id of 0 stands for the caller.
    ask_when(
        &[
            libc::SYS_kill,
            libc::SYS_tkill,
            libc::SYS_tgkill,
            libc::SYS_rt_sigqueueinfo,
            libc::SYS_rt_tgsigqueueinfo,
            libc::SYS_prlimit64,
            libc::SYS_sched_setaffinity,
            libc::SYS_sched_setattr,
            libc::SYS_sched_setparam,
            libc::SYS_sched_setscheduler,
        ],
        &[Test::IsNot(0, 0)],
    ),
    ask_when(&[libc::SYS_setpriority, libc::SYS_ioprio_set], &[]),
    ask_when(&[libc::SYS_fcntl], &[Test::Is(1, libc::F_SETOWN as u32)]),
    // These name the process to signal in a way that could change once it has been judged.
    Rule { calls: &[libc::SYS_pidfd_send_signal], when: &[], action: fail(libc::ENOSYS) },
    refuse_when(&[libc::SYS_fcntl], &[Test::Is(1, F_SETOWN_EX)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, FIOSETOWN)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, SIOCSPGRP)]),
    // TCP Fast Open connects without `connect`, which is where Landlock checks the port.
    refuse_when(&[libc::SYS_sendmsg], &[Test::HasAny(2, libc::MSG_FASTOPEN as u32)]),
    refuse_when(
        &[libc::SYS_sendto, libc::SYS_sendmmsg],
        &[Test::HasAny(3, libc::MSG_FASTOPEN as u32)],
    ),
    // The user's other programs share memory and queues under numbers that can be guessed.
    refuse(&[
        libc::SYS_shmget,
        libc::SYS_shmat,
        libc::SYS_shmctl,
        libc::SYS_semget,
        libc::SYS_semop,
        libc::SYS_semtimedop,
        libc::SYS_semctl,
        libc::SYS_msgget,
        libc::SYS_msgsnd,
        libc::SYS_msgrcv,
        libc::SYS_msgctl,
        libc::SYS_mq_open,
        libc::SYS_mq_unlink,
    ]),
];

/// For a Landlock that cannot guard socket files. Docker's or the desktop's would run any command.
pub(super) const WITHOUT_UNIX_SOCKETS: &[Rule] = &[
    refuse_when(&[libc::SYS_socket], &[Test::Is(0, libc::AF_UNIX as u32)]),
    // One end of a datagram pair can be aimed at any socket file. Stream and packet pairs, which
    // cannot, lack this bit.
    refuse_when(&[libc::SYS_socketpair], &[Test::HasAny(1, libc::SOCK_DGRAM as u32)]),
];

/// The calls on paths that Landlock does not judge, or cannot judge finely enough.
pub(super) const PATHS: &[Rule] = &[
    // The broker gives cells their own part of /proc, and a /dev/shm of their own.
    ask_when(&[libc::SYS_openat], &[Test::HasNone(2, OPENS_NO_FILE)]),
    ask_when(&[libc::SYS_linkat, libc::SYS_unlinkat], &[Test::Is(0, libc::AT_FDCWD as u32)]),
    #[cfg(target_arch = "x86_64")]
    ask_when(&[libc::SYS_open], &[Test::HasNone(1, OPENS_NO_FILE)]),
    #[cfg(target_arch = "x86_64")]
    ask_when(&[libc::SYS_link, libc::SYS_unlink], &[]),
    // It changes attributes only of files that cells may write, and watches only what they may read.
    ask_when(
        &[
            libc::SYS_fchmod,
            libc::SYS_fchmodat,
            FCHMODAT2,
            libc::SYS_fchown,
            libc::SYS_fchownat,
            libc::SYS_utimensat,
            libc::SYS_inotify_add_watch,
        ],
        &[],
    ),
    #[cfg(target_arch = "x86_64")]
    ask_when(&[libc::SYS_chmod, libc::SYS_chown, libc::SYS_lchown], &[]),
    // libc makes `utimensat` of these.
    #[cfg(target_arch = "x86_64")]
    refuse(&[libc::SYS_utime, libc::SYS_utimes, libc::SYS_futimesat]),
    // An access list is a mode by another name. Programs that copy files expect this error.
    Rule {
        calls: &[
            libc::SYS_setxattr,
            libc::SYS_lsetxattr,
            libc::SYS_fsetxattr,
            libc::SYS_removexattr,
            libc::SYS_lremovexattr,
            libc::SYS_fremovexattr,
        ],
        when: &[],
        action: fail(libc::EOPNOTSUPP),
    },
    // These change a file that was opened only for reading.
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, FS_IOC_SETFLAGS)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, FS_IOC_SETVERSION)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, EXT4_IOC_SETVERSION)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, FS_IOC_FSSETXATTR)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, FS_IOC_ENABLE_VERITY)]),
    refuse_when(&[libc::SYS_ioctl], &[Test::Is(1, FS_IOC_SET_ENCRYPTION_POLICY)]),
];

/// Filters this process and all that it starts.
pub(super) fn install(rules: &[&[Rule]]) -> anyhow::Result<()> {
    let installed = Filter::new(rules).and_then(|filter| filter.load(0));
    installed.map(drop).context("cannot install the seccomp filter")
}

impl Filter {
    pub(super) fn new(rules: &[&[Rule]]) -> io::Result<Self> {
        Ok(Self(assemble(rules.iter().copied().flatten(), architecture()?)))
    }

    /// Returns the descriptor on which the calls for the broker arrive. It does not allocate.
    pub(super) fn install_with_listener(&self) -> io::Result<OwnedFd> {
        // A call that the broker has taken must not be started again after a signal.
        let once = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let descriptor = self.load(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | once)?;
        // SAFETY: with that flag the call returns a new descriptor, which nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) })
    }

    fn load(&self, flags: libc::c_ulong) -> io::Result<c_long> {
        let program =
            libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: rustix does not wrap this call. The kernel only reads the program, which
        // outlives the call.
        let result = unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
        };
        check(result).map(|()| result)
    }
}

const fn ask_when(calls: &'static [c_long], when: &'static [Test]) -> Rule {
    Rule { calls, when, action: libc::SECCOMP_RET_USER_NOTIF }
}

const fn fail(error: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | error as u32
}

const fn refuse(calls: &'static [c_long]) -> Rule {
    refuse_when(calls, &[])
}

const fn refuse_when(calls: &'static [c_long], when: &'static [Test]) -> Rule {
    Rule { calls, when, action: fail(libc::EPERM) }
}

/// The `AUDIT_ARCH` value of this build. All three are little-endian, as `assemble` assumes.
fn architecture() -> io::Result<u32> {
    match std::env::consts::ARCH {
        "x86_64" => Ok(0xc000_003e),
        "aarch64" => Ok(0xc000_00b7),
        "riscv64" => Ok(0xc000_00f3),
        other => Err(io::Error::other(format!("the sandbox does not run on {other}"))),
    }
}

fn assemble<'a>(rules: impl Iterator<Item = &'a Rule>, architecture: u32) -> Vec<sock_filter> {
    let instruction = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0, 0);
    let jump = |test, value, yes, no| instruction(libc::BPF_JMP | test, value, yes, no);
    let answer = |action| instruction(libc::BPF_RET, action, 0, 0);
    // Offsets in `struct seccomp_data`.
    let (load_call, load_architecture) = (load(0), load(4));
    let load_argument = |position: u32| load(16 + 8 * position);

    let mut program = vec![
        load_architecture,
        jump(libc::BPF_JEQ, architecture, 1, 0),
        answer(fail(libc::ENOSYS)),
        load_call,
        jump(libc::BPF_JGT, NEWEST_CALL, 0, 1),
        answer(fail(libc::ENOSYS)),
    ];
    for rule in rules {
        for call in rule.calls {
            // The distance to the next rule, which each test shortens.
            let mut rest = 2 * rule.when.len() as u8 + 1;
            program.extend([load_call, jump(libc::BPF_JEQ, *call as u32, 0, rest)]);
            for test in rule.when {
                rest -= 2;
                program.extend(match *test {
                    Test::Is(at, value) => [load_argument(at), jump(libc::BPF_JEQ, value, 0, rest)],
                    Test::IsNot(at, value) => {
                        [load_argument(at), jump(libc::BPF_JEQ, value, rest, 0)]
                    }
                    Test::HasAny(at, bits) => {
                        [load_argument(at), jump(libc::BPF_JSET, bits, 0, rest)]
                    }
                    Test::HasNone(at, bits) => {
                        [load_argument(at), jump(libc::BPF_JSET, bits, rest, 0)]
                    }
                });
            }
            program.push(answer(rule.action));
        }
    }
    program.push(answer(libc::SECCOMP_RET_ALLOW));
    program
}
