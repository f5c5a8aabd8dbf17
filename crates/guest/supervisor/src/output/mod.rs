//! Collects what a branch prints and shows, in bounded memory.

mod excerpt;
mod folder;
mod images;
mod save;
mod terminal;

use std::cell::RefCell;
use std::mem;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use self::excerpt::Excerpt;
use self::folder::Folder;
use self::images::{Images, image_of};
pub(crate) use self::save::save;
use self::terminal::{Decoder, Terminal};
use takeback_wire::{Bundle, Cut, Image, Output};

const MAX_STREAMED_TEXT: usize = 16 << 20;
const MAX_QUEUED_BYTES: usize = 128 << 20;
/// `print` writes a line in several pieces. One that is unfinished for this long will stay so.
const LINE_PATIENCE: Duration = Duration::from_secs(1);

/// Output that comes between cells waits here for the next one.
pub(super) struct Collector {
    state: RefCell<State>,
    folder: Folder,
    limit: usize,
    /// Notified when there is output to forward.
    pub queued: Notify,
}

struct State {
    decoders: [Decoder; 2],
    terminal: Terminal,
    /// When the last line got its first text.
    line_began: Instant,
    excerpt: Excerpt,
    images: Images,
    clear_before_next: bool,
    /// Set while a cell's outputs are being forwarded.
    queue: Option<Queue>,
}

#[derive(Default)]
struct Queue {
    outputs: Vec<Output>,
    bytes: usize,
    text_so_far: usize,
}

impl Collector {
    pub(super) fn new(workspace: &Path, limit: usize) -> Rc<Self> {
        let folder = Folder::of(workspace);
        let state = RefCell::new(State::new(Excerpt::new(folder.clone(), limit)));
        Rc::new(Self { state, folder, limit, queued: Notify::new() })
    }

    pub(super) fn start_forwarding(&self) {
        let (earlier, ..) = self.finish();
        self.state.borrow_mut().queue = Some(Queue::default());
        if !earlier.is_empty() {
            self.print(false, format!("{earlier}\n").as_bytes());
        }
    }

    pub(super) fn take_queued(&self) -> Vec<Output> {
        let mut state = self.state.borrow_mut();
        let Some(queue) = &mut state.queue else { return Vec::new() };
        queue.bytes = 0;
        mem::take(&mut queue.outputs)
    }

    pub(super) fn print(&self, stderr: bool, bytes: &[u8]) {
        let mut state = self.state.borrow_mut();
        let text = state.decoders[usize::from(stderr)].decode(bytes, false);
        self.clear_if_due(&mut state);
        state.name_images();
        let settled = state.write(&text);
        if let Some(queue) = &mut state.queue {
            queue.push_text(stderr, &text, settled);
            self.queued.notify_one();
        }
    }

    /// `bytes` is the size of the message that brought it.
    pub(super) fn show(&self, output: Output, bytes: usize) {
        let mut state = self.state.borrow_mut();
        match &output {
            Output::Stream { .. } => return,
            Output::Clear { wait } => {
                state.clear_before_next = true;
                if !wait {
                    self.clear_if_due(&mut state);
                }
            }
            Output::Result { data, .. }
            | Output::Display { data, .. }
            | Output::Update { data, .. } => {
                self.clear_if_due(&mut state);
                match image_of(data) {
                    // The notebook holds it, so it needs no file.
                    Some(image) if state.queue.is_some() => {
                        state.images.send(&image, None);
                        state.write_lines("[Image]");
                    }
                    Some(image) => state.images.add(&self.folder, &image),
                    None => {
                        state.name_images();
                        state.write_lines(&plain_text(data));
                    }
                }
            }
        }
        if let Some(queue) = &mut state.queue {
            queue.push(output, bytes);
            self.queued.notify_one();
        }
    }

    pub(super) fn latest_line(&self) -> String {
        self.state.borrow().terminal.latest_line().chars().take(200).collect()
    }

    /// Takes the text and images so far of a cell that runs on.
    pub(super) fn take_part(&self) -> (String, Vec<Image>, Option<Cut>) {
        let state = &mut *self.state.borrow_mut();
        let images = state.take_images();
        let mut excerpt = mem::replace(&mut state.excerpt, self.new_excerpt());
        excerpt.push(&state.terminal.take_open(state.line_began.elapsed() > LINE_PATIENCE));
        let (text, cut) = excerpt.finish();
        (text, images, cut)
    }

    /// Has no more than this many characters taken next. The rest goes to a file.
    pub(super) fn shorten(&self, limit: usize) {
        self.state.borrow_mut().excerpt.lower_limit(limit);
    }

    /// Takes all the text and images that are left.
    pub(super) fn finish(&self) -> (String, Vec<Image>, Option<Cut>) {
        let mut state = self.state.replace(State::new(self.new_excerpt()));
        let unfinished = state.decoders.each_mut().map(|each| each.decode(&[], true)).concat();
        state.write(&unfinished);
        let images = state.take_images();
        state.excerpt.push(&state.terminal.finish());
        let (text, cut) = state.excerpt.finish();
        (text, images, cut)
    }

    fn new_excerpt(&self) -> Excerpt {
        Excerpt::new(self.folder.clone(), self.limit)
    }

    fn clear_if_due(&self, state: &mut State) {
        if mem::take(&mut state.clear_before_next) {
            let (decoders, queue) = (mem::take(&mut state.decoders), state.queue.take());
            *state = State { decoders, queue, ..State::new(self.new_excerpt()) };
        }
    }
}

impl State {
    fn new(excerpt: Excerpt) -> Self {
        Self {
            decoders: Default::default(),
            terminal: Terminal::default(),
            line_began: Instant::now(),
            excerpt,
            images: Images::default(),
            clear_before_next: false,
            queue: None,
        }
    }

    /// Returns how many bytes can no longer be overwritten now.
    fn write(&mut self, text: &str) -> usize {
        if self.terminal.is_at_line_start() || text.contains('\n') {
            self.line_began = Instant::now();
        }
        let settled = self.terminal.write(text);
        self.excerpt.push(&settled);
        settled.len()
    }

    fn write_lines(&mut self, text: &str) {
        if !text.is_empty() {
            let start = if self.terminal.is_at_line_start() { "" } else { "\n" };
            self.write(&format!("{start}{text}\n"));
        }
    }

    fn name_images(&mut self) {
        let lines = self.images.take_lines();
        self.write_lines(lines.trim_end());
    }

    fn take_images(&mut self) -> Vec<Image> {
        let (lines, images) = mem::take(&mut self.images).finish();
        self.write_lines(lines.trim_end());
        images
    }
}

impl Queue {
    /// Only what is `settled` counts, or a day's progress bar would cost a cell its results.
    fn push_text(&mut self, stderr: bool, text: &str, settled: usize) {
        if text.is_empty() || self.text_so_far > MAX_STREAMED_TEXT {
            return;
        }
        self.text_so_far += settled;
        match self.outputs.last_mut() {
            Some(Output::Stream { stderr: last, text: earlier }) if *last == stderr => {
                earlier.push_str(text)
            }
            _ => self.outputs.push(Output::Stream { stderr, text: text.to_owned() }),
        }
        if self.text_so_far > MAX_STREAMED_TEXT {
            self.warn(&format!("a cell may print {} MB", MAX_STREAMED_TEXT >> 20));
        }
    }

    fn push(&mut self, output: Output, bytes: usize) {
        if self.bytes > MAX_QUEUED_BYTES {
            return;
        }
        self.bytes += bytes;
        self.outputs.push(output);
        if self.bytes > MAX_QUEUED_BYTES {
            self.warn("displays come faster than they can be sent");
        }
    }

    fn warn(&mut self, reason: &str) {
        self.outputs.push(Output::Stream {
            stderr: true,
            text: format!("\n[Output cut here: {reason}.]\n"),
        });
    }
}

/// Prefers readable source to a placeholder such as `<IPython.core.display.Markdown object>`.
fn plain_text(data: &Bundle) -> String {
    let text = |kind: &str| data.get(kind)?.as_str();
    let plain = text("text/plain").filter(|plain| !plain.starts_with("<IPython."));
    plain.or(text("text/markdown")).or(text("text/plain")).unwrap_or_default().to_owned()
}
