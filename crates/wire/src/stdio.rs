//! Standard input and output without Tokio's hop to a blocking thread, where their kind allows.

use tokio::io::{AsyncRead, AsyncWrite};

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

#[cfg(unix)]
pub fn streams() -> (Reader, Writer) {
    use std::os::fd::{AsFd, BorrowedFd};
    use tokio::net::UnixStream;
    use tokio::net::unix::pipe::{Receiver, Sender};

    fn socket(fd: BorrowedFd) -> Option<UnixStream> {
        let socket = std::os::unix::net::UnixStream::from(fd.try_clone_to_owned().ok()?);
        socket.local_addr().ok()?;
        socket.set_nonblocking(true).ok()?;
        UnixStream::from_std(socket).ok()
    }

    let (input, output) = (std::io::stdin(), std::io::stdout());
    let reader: Reader =
        match input.as_fd().try_clone_to_owned().and_then(Receiver::from_owned_fd) {
            Ok(pipe) => Box::new(pipe),
            Err(_) => socket(input.as_fd())
                .map_or(Box::new(tokio::io::stdin()), |socket| Box::new(socket)),
        };
    let writer: Writer = match output.as_fd().try_clone_to_owned().and_then(Sender::from_owned_fd) {
        Ok(pipe) => Box::new(pipe),
        Err(_) => {
            socket(output.as_fd()).map_or(Box::new(tokio::io::stdout()), |socket| Box::new(socket))
        }
    };
    (reader, writer)
}

#[cfg(not(unix))]
pub fn streams() -> (Reader, Writer) {
    (Box::new(tokio::io::stdin()), Box::new(tokio::io::stdout()))
}
