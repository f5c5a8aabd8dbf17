//! The text of one stream output, with carriage returns and backspaces played as JupyterLab does.

use std::collections::VecDeque;

const HEAD_BYTES: usize = 2 << 20;
const TAIL_BYTES: usize = 256 << 10;

/// Keeps the head and the tail of an endless stream.
#[derive(Debug, Default)]
pub(crate) struct StreamText {
    head: String,
    left_out: usize,
    tail: String,
    /// The last line, which can still be overwritten: the part before the cursor, and the rest.
    before: String,
    after: VecDeque<char>,
}

impl StreamText {
    pub(crate) fn push(&mut self, text: &str) {
        for piece in text.split_inclusive(['\n', '\r', '\x08']) {
            let plain = piece.trim_end_matches(['\n', '\r', '\x08']);
            if !self.after.is_empty() {
                self.after.drain(..plain.chars().count().min(self.after.len()));
            }
            self.before.push_str(plain);
            match &piece[plain.len()..] {
                "\n" => {
                    self.before.extend(self.after.drain(..));
                    self.before.push('\n');
                    self.settle();
                }
                "\r" => {
                    for character in self.before.drain(..).rev() {
                        self.after.push_front(character);
                    }
                }
                "\x08" => drop(self.before.pop()),
                _ => {}
            }
            if self.before.len() + self.after.len() > TAIL_BYTES {
                self.before.extend(self.after.drain(..));
                self.settle();
            }
        }
    }

    /// About how many bytes are held.
    pub(crate) fn size(&self) -> usize {
        self.head.len() + self.tail.len() + self.before.len() + self.after.len()
    }

    pub(crate) fn text(&self) -> String {
        let mut text = self.head.clone();
        if self.left_out > 0 {
            text.push_str(&format!("\n[{} bytes of output left out]\n", self.left_out));
        }
        text.push_str(&self.tail);
        text.push_str(&self.before);
        text.extend(&self.after);
        text
    }

    /// Moves the last line out of the cursor's reach.
    fn settle(&mut self) {
        let room = if self.tail.is_empty() { HEAD_BYTES - self.head.len() } else { 0 };
        let (head, tail) = self.before.split_at(self.before.floor_char_boundary(room));
        self.head.push_str(head);
        self.tail.push_str(tail);
        self.before.clear();
        if self.tail.len() > 2 * TAIL_BYTES {
            let cut = self.tail.floor_char_boundary(self.tail.len() - TAIL_BYTES);
            self.tail.drain(..cut);
            self.left_out += cut;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn played(pieces: &[&str]) -> String {
        let mut stream = StreamText::default();
        pieces.iter().for_each(|piece| stream.push(piece));
        stream.text()
    }

    #[test]
    fn a_line_is_overwritten_across_pieces() {
        assert_eq!(played(&["done\n 9%", "\r", "10%\r\n", "next"]), "done\n10%\nnext");
        assert_eq!(played(&["héllo\rJ"]), "Jéllo");
        assert_eq!(played(&["a\n\x08bc\x08d"]), "a\nbd");
    }

    #[test]
    fn a_flood_keeps_its_head_and_tail() {
        for line in ["é".repeat(499) + "\n", "é".repeat(500)] {
            let mut pieces = vec![line.as_str(); 10_000];
            pieces.insert(0, "first");
            pieces.push("last");
            let text = played(&pieces);
            assert!(text.starts_with("first") && text.ends_with("last"));
            assert!(text.contains("bytes of output left out"));
            assert!(text.len() < HEAD_BYTES + 4 * TAIL_BYTES);
        }
    }
}
