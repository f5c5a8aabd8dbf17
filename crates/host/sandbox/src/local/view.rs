//! What a local sandbox sees of the host.

use std::fs;
use std::path::{Path, PathBuf};

use takeback_wire::plan::{Access, Content, GUEST_ID, Step, USER};

use crate::Bind;
use crate::guest::HOME;
use crate::protect::{Cover, Protection};

/// Programs, libraries and the public data that they look for.
const SYSTEM: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/gnu/store",
    "/home/linuxbrew/.linuxbrew",
    "/etc/alternatives",
    "/etc/ca-certificates",
    "/etc/crypto-policies",
    "/etc/debian_version",
    "/etc/fonts",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/magic",
    "/etc/matplotlibrc",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/certs",
    "/etc/pki/tls/openssl.cnf",
    "/etc/protocols",
    "/etc/services",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/terminfo",
    "/etc/texmf",
    "/etc/timezone",
    "/var/cache/fontconfig",
    "/var/lib/texmf",
    // Numerical libraries size their thread pools and blocks from these.
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/kernel/mm/transparent_hugepage",
];

/// Folders in `/etc` whose names end in a version.
const VERSIONED: &[&str] = &["python3", "java-", "ImageMagick-"];

/// Parts of `/usr` where people keep settings and projects.
const PRIVATE: &[&str] = &["/usr/local/etc", "/usr/local/src", "/usr/src"];

pub(super) const DEVICES: &[&str] =
    &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// Read-only host paths, seen inside under the same names.
#[derive(Debug, Default)]
pub(super) struct System {
    /// Resolved, and none inside another.
    paths: Vec<PathBuf>,
    /// Other names that lead to them.
    links: Vec<(PathBuf, PathBuf)>,
    /// Folders inside them that are to be hidden.
    pub private: Vec<PathBuf>,
}

impl System {
    /// The system's paths and the `wanted` ones, as far as they exist.
    pub(super) fn survey(wanted: Vec<PathBuf>) -> Self {
        let versioned = fs::read_dir("/etc").into_iter().flatten().flatten().filter(|entry| {
            VERSIONED.iter().any(|name| entry.file_name().to_string_lossy().starts_with(name))
        });
        let names = SYSTEM.iter().map(PathBuf::from).chain(versioned.map(|entry| entry.path()));
        let found = names.chain(wanted).filter_map(|name| Some((name.canonicalize().ok()?, name)));
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let mut system = Self::arrange(found.collect(), home.as_deref());
        system.private.retain(|path| path.canonicalize().is_ok_and(|real| real == *path));
        system
    }

    pub(super) fn binds(&self) -> Vec<Bind> {
        self.paths.iter().map(|path| Bind::read_only(path, path)).collect()
    }

    /// Takes each path's resolved form and its name.
    fn arrange(mut found: Vec<(PathBuf, PathBuf)>, home: Option<&Path>) -> Self {
        // An editable install can put the home folder itself on the import path.
        found.retain(|(real, _)| {
            real.parent().is_some() && !home.is_some_and(|h| h.starts_with(real)) || real == "/usr"
        });
        found.sort();
        let mut system = Self::default();
        for (real, _) in &found {
            if !system.paths.iter().any(|outer| real.starts_with(outer)) {
                system.paths.push(real.clone());
            }
        }
        let private = PRIVATE.iter().map(Path::new).chain(home);
        let unused = private.filter(|path| !found.iter().any(|(real, _)| real.starts_with(path)));
        system.private = unused.filter(|p| p.starts_with("/usr")).map(Path::to_owned).collect();
        found.sort_by(|a, b| a.1.cmp(&b.1));
        for (real, name) in found {
            let mut shown = system.paths.iter().chain(system.links.iter().map(|(name, _)| name));
            if !shown.any(|outer| name.starts_with(outer)) {
                system.links.push((name, real));
            }
        }
        system
    }
}

/// The whole file tree, in the order in which to build it.
pub(super) fn steps(
    system: &System,
    binds: &[Bind],
    covers: &[Cover],
    shared_memory: u64,
) -> Vec<Step> {
    let step = |guest: &str, content| Step { guest: guest.into(), content };
    let link = |guest, target: &str| step(guest, Content::Link(target.into()));
    let text = |guest, text: String| step(guest, Content::Text(text));
    let mut steps = vec![
        step("/proc", Content::Processes),
        step("/dev/pts", Content::Terminals),
        step("/dev/shm", Content::SharedMemory { size: shared_memory }),
        link("/dev/ptmx", "pts/ptmx"),
        link("/dev/fd", "/proc/self/fd"),
        link("/dev/stdin", "/proc/self/fd/0"),
        link("/dev/stdout", "/proc/self/fd/1"),
        link("/dev/stderr", "/proc/self/fd/2"),
        link("/etc/mtab", "/proc/self/mounts"),
        link("/var/tmp", "/tmp"),
        text("/etc/passwd", format!("{USER}:x:{GUEST_ID}:{GUEST_ID}::{HOME}:/bin/sh\n")),
        text("/etc/group", format!("{USER}:x:{GUEST_ID}:\n")),
        text("/etc/hosts", format!("127.0.0.1 localhost {USER}\n::1 ip6-localhost\n")),
        text("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".into()),
    ];
    for device in DEVICES.iter().filter(|device| Path::new(device).exists()) {
        steps.push(step(device, Content::Host { path: device.into(), access: Access::Device }));
    }
    for (name, real) in &system.links {
        steps.push(Step { guest: name.clone(), content: Content::Link(real.clone()) });
    }

    for bind in binds {
        let access = if bind.writable { Access::Write } else { Access::Read };
        let content = Content::Host { path: bind.host.clone(), access };
        steps.push(Step { guest: bind.guest.clone(), content });
    }
    steps.extend(covers.iter().map(cover));
    steps.sort_by(|a, b| a.guest.cmp(&b.guest));
    steps
}

fn cover(cover: &Cover) -> Step {
    let content = match cover.protection {
        Protection::Pinned => Content::Pinned(Access::Write),
        Protection::ReadOnly => Content::Pinned(Access::Read),
        Protection::Hidden => Content::Masked,
    };
    Step { guest: cover.guest.clone(), content }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arrange(found: &[(&str, &str)], home: &str) -> System {
        let found = found.iter().map(|(real, name)| (real.into(), name.into())).collect();
        System::arrange(found, Some(home.as_ref()))
    }

    #[test]
    fn a_linked_folder_stays_a_link() {
        let system =
            arrange(&[("/usr", "/usr"), ("/usr/lib", "/lib"), ("/usr/lib/x", "/lib/x")], "/root");
        assert_eq!(system.paths, [Path::new("/usr")]);
        assert_eq!(system.links, [("/lib".into(), "/usr/lib".into())]);
    }

    #[test]
    fn the_home_folder_is_never_shown_whole() {
        let found = ["/", "/home", "/home/me", "/home/me/.pyenv/lib"].map(|path| (path, path));
        assert_eq!(arrange(&found, "/home/me").paths, [Path::new("/home/me/.pyenv/lib")]);
        assert!(
            arrange(&[("/usr", "/usr")], "/usr/home/me").private.contains(&"/usr/home/me".into())
        );
    }
}
