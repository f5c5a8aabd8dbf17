//! The system calls that a sandbox may not make, and why.
//!
//! The program is assembled here because it needs two things that seccompiler lacks: a different
//! error for each rule, and a range, to refuse every call that is newer than this list.

use std::os::fd::{FromRawFd, OwnedFd};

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

/// A test of the low 32 bits of an argument, given by its position.
enum Test {
    Is(u32, u32),
    IsNot(u32, u32),
    HasAny(u32, u32),
}

/// `mseal`. Later calls, and those of the x32 interface, look as if the kernel lacked them.
const NEWEST_CALL: u32 = 462;

/// Stands for the caller where a pidfd is expected.
const PIDFD_SELF: i32 = -10000;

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
    // The keeper makes these sockets, and ties them to the loopback device.
    Rule {
        calls: &[libc::SYS_socket],
        when: &[Test::IsNot(0, libc::AF_UNIX as u32), Test::IsNot(0, libc::AF_NETLINK as u32)],
        action: libc::SECCOMP_RET_USER_NOTIF,
    },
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

/// Filters this process and all that it starts.
pub(super) fn install(rules: &[&[Rule]]) -> anyhow::Result<()> {
    load(rules, 0).map(drop)
}

/// Also returns the descriptor on which the calls that are left to the keeper arrive.
pub(super) fn install_with_requests(rules: &[&[Rule]]) -> anyhow::Result<OwnedFd> {
    let descriptor = load(rules, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?.try_into()?;
    // SAFETY: with that flag the call returns a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn load(rules: &[&[Rule]], flags: libc::c_ulong) -> anyhow::Result<c_long> {
    let mut instructions = assemble(rules.iter().copied().flatten(), architecture()?);
    let program =
        libc::sock_fprog { len: instructions.len().try_into()?, filter: instructions.as_mut_ptr() };
    // SAFETY: rustix does not wrap this call. The kernel copies the program, which outlives it.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    check(result).context("cannot install the seccomp filter")?;
    Ok(result)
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
fn architecture() -> anyhow::Result<u32> {
    match std::env::consts::ARCH {
        "x86_64" => Ok(0xc000_003e),
        "aarch64" => Ok(0xc000_00b7),
        "riscv64" => Ok(0xc000_00f3),
        other => anyhow::bail!("the local sandbox does not run on {other}; use --sandbox docker"),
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
                });
            }
            program.push(answer(rule.action));
        }
    }
    program.push(answer(libc::SECCOMP_RET_ALLOW));
    program
}
