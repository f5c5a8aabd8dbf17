//! Our ends of a kernel's socket and pipe. Both are read between cells too, so that neither
//! background work nor a crash ever blocks on them.

use std::cell::RefCell;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, mpsc};

use super::pieces::{Piece, Splitter};
use super::protocol::Message;
use crate::frozen::send_with;
use crate::output::Collector;

/// Enough for every module of `--preload` to be announced at once.
const MAX_MESSAGES: usize = 256;
const MAX_LAST_WORDS: usize = 1 << 20;

type Messages = mpsc::Receiver<(Message, Vec<u8>)>;

pub(super) struct Ends {
    /// Carries commands one way and, from a dying kernel, Python's stacks the other.
    control: UnixStream,
    /// Held for a whole command, since a look inside a cell sends one beside the cell's own.
    sending: Mutex<()>,
    pipe: pipe::Receiver,
    splitter: RefCell<Splitter>,
    forward: mpsc::Sender<(Message, Vec<u8>)>,
    pub output: Rc<Collector>,
    pub last_words: RefCell<Vec<u8>>,
}

impl Ends {
    pub(super) fn new(
        control: OwnedFd,
        pipe: OwnedFd,
        output: Rc<Collector>,
    ) -> io::Result<(Rc<Self>, Messages)> {
        rustix::io::ioctl_fionbio(&control, true)?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let (forward, messages) = mpsc::channel(MAX_MESSAGES);
        let ends = Self {
            control: UnixStream::from_std(control.into())?,
            sending: Mutex::new(()),
            pipe: pipe::Receiver::from_owned_fd_unchecked(pipe)?,
            splitter: RefCell::default(),
            forward,
            output,
            last_words: RefCell::default(),
        };
        Ok((Rc::new(ends), messages))
    }

    pub(super) async fn send(
        &self,
        mut bytes: &[u8],
        mut descriptor: Option<OwnedFd>,
    ) -> io::Result<()> {
        let _turn = self.sending.lock().await;
        while !bytes.is_empty() {
            let descriptors: Vec<_> = descriptor.iter().map(AsFd::as_fd).collect();
            let send = || send_with(self.control.as_fd(), bytes, &descriptors);
            // Tokio does not know that a new socket is writable until it has polled once.
            let sent = match send() {
                Ok(sent) => sent,
                Err(_) => self.control.async_io(Interest::WRITABLE, send).await?,
            };
            (bytes, descriptor) = (&bytes[sent..], None);
        }
        Ok(())
    }

    pub(super) async fn follow(self: Rc<Self>) {
        let output = async {
            while self.pipe.readable().await.is_ok() {
                match self.pipe.try_io(|| self.read_output()) {
                    // A flood of output must not hold up timeouts.
                    Ok(1..) => tokio::task::yield_now().await,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    _ => return,
                }
            }
        };
        let last_words = async {
            while let Ok(1..) =
                self.control.async_io(Interest::READABLE, || self.read_last_words()).await
            {
            }
        };
        tokio::join!(output, last_words);
    }

    /// Reads what is there, which is at most a full pipe.
    pub(super) fn drain(&self) {
        (0..16).take_while(|_| matches!(self.read_output(), Ok(1..))).for_each(drop);
        let _ = self.read_last_words();
    }

    fn read_output(&self) -> io::Result<usize> {
        let mut buffer = [MaybeUninit::uninit(); 64 << 10];
        let (bytes, _) = rustix::io::read(&self.pipe, &mut buffer)?;
        self.splitter.borrow_mut().split(bytes, &mut |piece| match piece {
            Piece::Text { stderr, bytes } => self.output.print(stderr, bytes),
            Piece::Message { json, blob } => match serde_json::from_slice(json) {
                Ok(Message::Output { output }) => self.output.show(output, json.len()),
                Ok(message) => drop(self.forward.try_send((message, blob))),
                Err(error) => self
                    .output
                    .print(true, format!("[An output was dropped: {error}]\n").as_bytes()),
            },
            Piece::TooLarge => {
                self.output.print(true, b"[An output was dropped: it is too large]\n")
            }
        });
        Ok(bytes.len())
    }

    fn read_last_words(&self) -> io::Result<usize> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let (bytes, _) = rustix::io::read(&self.control, &mut buffer)?;
        let mut words = self.last_words.borrow_mut();
        if words.len() < MAX_LAST_WORDS {
            words.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }
}
