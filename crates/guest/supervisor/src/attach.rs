//! The `attach` command: runs in a pod, and joins its standard streams to the supervisor.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use anyhow::Context;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use takeback_wire::attach::{CERTIFICATES, Greeting, Join, SOCKET};

pub(crate) fn attach() -> anyhow::Result<()> {
    // Cells run as the same user. Until this line, what keeps them out of our /proc entry is that
    // the image's copy of this program is not readable.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let mut input = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let socket = SocketAddr::from_abstract_name(SOCKET)?;
    let mut supervisor = UnixStream::connect_addr(&socket).context("no supervisor is waiting")?;

    let variables = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .filter(|(name, _)| !name.starts_with("TAKEBACK_") && !name.starts_with("KUBERNETES_"))
        .filter(|(_, value)| !value.is_empty())
        .collect();
    let greeting = Greeting { variables };
    writeln!(output, "{}", serde_json::to_string(&greeting)?)?;
    let mut line = String::new();
    input.read_line(&mut line)?;
    let Join { key, certificates } = serde_json::from_str(&line)?;
    if let Some((certificates, mut file)) = certificates
        .and_then(|certificates| Some((certificates, File::create_new(CERTIFICATES).ok()?)))
    {
        file.write_all(certificates.as_bytes())?;
    }
    writeln!(supervisor, "{key}")?;

    let mut answers = supervisor.try_clone()?;
    std::thread::spawn(move || {
        let _ = relay(&mut input, &mut supervisor);
        std::process::exit(0)
    });
    Ok(relay(&mut answers, &mut output)?)
}

/// `io::copy` would splice, which holds a pipe's lock while it waits on the socket.
fn relay(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 128 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}
