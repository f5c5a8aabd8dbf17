//! Keeps the head and tail of a long text, and the rest in a file.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;

use takeback_wire::{Cut, OutputPath};

use super::folder::{Folder, MAX_FILE_BYTES, OutputFile, new_name};

pub(super) struct Excerpt {
    folder: Folder,
    limit: usize,
    characters: usize,
    /// Everything, until the limit is passed. After that, somewhat more than the tail.
    recent: String,
    overflow: Option<Overflow>,
}

struct Overflow {
    head: String,
    saved: io::Result<OutputFile>,
    bytes: usize,
}

impl Excerpt {
    pub(super) fn new(folder: Folder, limit: usize) -> Self {
        Self { folder, limit, characters: 0, recent: String::new(), overflow: None }
    }

    pub(super) fn push(&mut self, text: &str) {
        self.characters += text.chars().count();
        self.recent.push_str(text);
        match &mut self.overflow {
            Some(overflow) => overflow.write(text),
            None if self.characters <= self.limit => return,
            None => {
                let saved = self.folder.create(&format!("{}.txt", new_name("output")));
                let head = self.recent.chars().take(self.limit / 2).collect();
                self.overflow.insert(Overflow { head, saved, bytes: 0 }).write(&self.recent);
            }
        }
        // A character is at most four bytes, so twice the limit in bytes holds the tail.
        if self.recent.len() > 8 * self.limit {
            self.recent
                .drain(..self.recent.floor_char_boundary(self.recent.len() - 2 * self.limit));
        }
    }

    pub(super) fn lower_limit(&mut self, limit: usize) {
        self.limit = self.limit.min(limit);
        if let Some(overflow) = &mut self.overflow {
            overflow.head = overflow.head.chars().take(self.limit / 2).collect();
        }
        self.push("");
    }

    pub(super) fn finish(self) -> (String, Option<Cut>) {
        let Some(Overflow { head, saved, bytes }) = self.overflow else {
            return (self.recent, None);
        };
        let kept = self.limit / 2;
        let tail = self.recent.char_indices().rev().take(kept).last();
        let tail = tail.map_or("", |(start, _)| &self.recent[start..]);
        let path = saved.and_then(|saved| match saved.file.as_file().metadata()?.nlink() {
            0 => Err(io::Error::other("its file was removed")),
            _ => Ok(saved.keep()),
        });
        let file = match path {
            Ok(path) if bytes <= MAX_FILE_BYTES => OutputPath::All { path },
            Ok(path) => OutputPath::Start { path, bytes: MAX_FILE_BYTES },
            Err(error) => OutputPath::NotSaved { error: error.to_string() },
        };
        let cut = Cut { characters: self.characters - 2 * kept, kept, file };
        (format!("{head}\n{cut}\n{tail}"), Some(cut))
    }
}

impl Overflow {
    fn write(&mut self, text: &str) {
        let fitting = &text[..text.floor_char_boundary(MAX_FILE_BYTES.saturating_sub(self.bytes))];
        self.bytes += text.len();
        if let Ok(saved) = &self.saved
            && let Err(error) = saved.file.as_file().write_all(fitting.as_bytes())
        {
            self.saved = Err(error);
        }
    }
}
