//! Keeps the head and tail of a long text, and the rest in a file.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::rc::Rc;

use crate::workspace::Workspace;

const MAX_FILE_BYTES: usize = 16 << 20;

pub(super) struct Excerpt {
    workspace: Rc<Workspace>,
    limit: usize,
    characters: usize,
    /// Everything, until the limit is passed. After that, somewhat more than the tail.
    recent: String,
    overflow: Option<Overflow>,
}

struct Overflow {
    head: String,
    file: Option<(BufWriter<File>, String)>,
    bytes: usize,
}

impl Excerpt {
    pub(super) fn new(workspace: Rc<Workspace>, limit: usize) -> Self {
        Self { workspace, limit, characters: 0, recent: String::new(), overflow: None }
    }

    pub(super) fn push(&mut self, text: &str) {
        self.characters += text.chars().count();
        self.recent.push_str(text);
        match &mut self.overflow {
            Some(overflow) => overflow.write(text),
            None if self.characters <= self.limit => return,
            None => {
                let file = self.workspace.create_ours("output", "txt").ok();
                let file = file.map(|(file, path)| (BufWriter::new(file), path));
                let head = self.recent.chars().take(self.limit / 2).collect();
                self.overflow.insert(Overflow { head, file, bytes: 0 }).write(&self.recent);
            }
        }
        // A character is at most four bytes, so twice the limit in bytes holds the tail.
        if self.recent.len() > 8 * self.limit {
            self.recent
                .drain(..self.recent.floor_char_boundary(self.recent.len() - 2 * self.limit));
        }
    }

    pub(super) fn finish(self) -> String {
        let Some(Overflow { head, file, bytes }) = self.overflow else { return self.recent };
        let kept = self.limit / 2;
        let start = self
            .recent
            .char_indices()
            .rev()
            .take(kept)
            .last()
            .map_or(self.recent.len(), |(at, _)| at);
        let rest = match file.and_then(|(mut file, path)| file.flush().ok().map(|()| path)) {
            Some(path) if bytes <= MAX_FILE_BYTES => format!("All of the output is in {path}"),
            Some(path) => {
                format!("The first {} MB of the output are in {path}", MAX_FILE_BYTES >> 20)
            }
            None => "They could not be saved to a file".to_owned(),
        };
        format!(
            "{head}\n[… {} characters cut. {rest} …]\n{}",
            self.characters - 2 * kept,
            &self.recent[start..]
        )
    }
}

impl Overflow {
    fn write(&mut self, text: &str) {
        let fitting = &text[..text.floor_char_boundary(MAX_FILE_BYTES.saturating_sub(self.bytes))];
        self.bytes += text.len();
        if self.file.as_mut().is_some_and(|(file, _)| file.write_all(fitting.as_bytes()).is_err()) {
            self.file = None;
        }
    }
}
