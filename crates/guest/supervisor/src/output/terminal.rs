//! Leaves of a text what a terminal would: no colour codes, and each progress bar's last state.

use std::borrow::Cow;
use std::collections::VecDeque;

/// How far up the cursor can move, as nested progress bars make it do.
const OPEN_LINES: usize = 32;
const MAX_OPEN_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Terminal {
    /// The lines that may still change, less the last.
    above: VecDeque<String>,
    line: String,
    /// The lines under the cursor, the nearest last.
    below: Vec<String>,
    /// After a carriage return, the next text replaces the line.
    returned: bool,
    escape: Escape,
}

#[derive(Clone, Copy, Default)]
enum Escape {
    #[default]
    None,
    Started,
    /// `ESC [`, with its number so far.
    Control(usize),
    /// `ESC ]`, with its length so far.
    Command(usize),
}

impl Terminal {
    /// Passes on text once it can no longer change.
    pub(super) fn write(&mut self, mut text: &str, settle: &mut impl FnMut(&str)) {
        while let Some(first) = text.chars().next() {
            let mut taken = first.len_utf8();
            match (self.escape, first) {
                (Escape::None, '\x1b') => self.escape = Escape::Started,
                (Escape::None, '\r') => self.returned = true,
                (Escape::None, '\x08') => drop(self.line.pop()),
                (Escape::None, '\n') => self.move_down(settle),
                (Escape::None, _) => {
                    let line =
                        &text.as_bytes()[..memchr::memchr3(b'\n', b'\r', 0x1b, text.as_bytes())
                            .unwrap_or(text.len())];
                    taken = memchr::memchr(0x08, line).unwrap_or(line.len());
                    self.put(&text[..taken], settle);
                }
                (escape, _) => self.escape = self.continue_escape(escape, first),
            }
            text = &text[taken..];
        }
    }

    pub(super) fn is_at_line_start(&self) -> bool {
        self.line.is_empty()
    }

    pub(super) fn latest_line(&self) -> &str {
        let mut lines = std::iter::once(&self.line).chain(self.above.iter().rev());
        lines.find(|line| !line.trim().is_empty()).map_or("", |line| line.trim())
    }

    /// The lines that were still open, without the line breaks at the end.
    pub(super) fn finish(self) -> String {
        let lines = self.above.into_iter().chain([self.line]).chain(self.below.into_iter().rev());
        lines.collect::<Vec<_>>().join("\n").trim_end_matches('\n').to_owned()
    }

    fn put(&mut self, text: &str, settle: &mut impl FnMut(&str)) {
        if std::mem::take(&mut self.returned) {
            self.line.clear();
        }
        if self.line.len() > MAX_OPEN_LINE_BYTES {
            self.above.drain(..).for_each(|line| settle(&(line + "\n")));
            settle(&std::mem::take(&mut self.line));
        }
        self.line.push_str(text);
    }

    fn move_down(&mut self, settle: &mut impl FnMut(&str)) {
        let next = self.below.pop();
        self.returned = next.is_some();
        self.above.push_back(std::mem::replace(&mut self.line, next.unwrap_or_default()));
        if self.above.len() > OPEN_LINES
            && let Some(line) = self.above.pop_front()
        {
            settle(&(line + "\n"));
        }
    }

    fn continue_escape(&mut self, escape: Escape, next: char) -> Escape {
        match (escape, next) {
            (Escape::Started, '[') => return Escape::Control(0),
            (Escape::Started, ']') => return Escape::Command(0),
            (Escape::Started, ' '..='/') | (Escape::Command(_), '\x1b') => return Escape::Started,
            (Escape::Control(number), '0'..='9') => {
                return Escape::Control((number * 10 + (next as usize - '0' as usize)).min(999));
            }
            (Escape::Control(_), ' '..='?') => return escape,
            (Escape::Control(lines), 'A' | 'F') => {
                for _ in 0..lines.max(1) {
                    let Some(previous) = self.above.pop_back() else { break };
                    self.below.push(std::mem::replace(&mut self.line, previous));
                    self.returned = true;
                }
            }
            (Escape::Control(mode), 'K') if mode == 2 || self.returned => self.line.clear(),
            (Escape::Control(0 | 1), 'G') => self.returned = true,
            (Escape::Command(length @ ..2048), _) if !matches!(next, '\x07' | '\n') => {
                return Escape::Command(length + 1);
            }
            _ => {}
        }
        Escape::None
    }
}

/// Decodes UTF-8 that arrives in pieces, replacing what is not valid.
#[derive(Default)]
pub(super) struct Decoder(Vec<u8>);

impl Decoder {
    pub(super) fn decode<'a>(&mut self, bytes: &'a [u8]) -> Cow<'a, str> {
        if self.0.is_empty()
            && let Ok(text) = str::from_utf8(bytes)
        {
            return text.into();
        }
        self.0.extend_from_slice(bytes);
        let last = self.0.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let rest = self.0.split_off(self.0.len() - if is_unfinished { last.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.0, rest)).into_owned().into()
    }

    pub(super) fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.0)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(pieces: &[&[u8]]) -> String {
        let (mut terminal, mut decoder, mut all) =
            (Terminal::default(), Decoder::default(), String::new());
        for piece in pieces {
            terminal.write(&decoder.decode(piece), &mut |text| all.push_str(text));
        }
        all + &terminal.finish() + &decoder.finish()
    }

    #[test]
    fn a_bar_leaves_its_last_state() {
        assert_eq!(shown(&[b"start\n\r 1%\r50%", b"\r100%\nend\r\n"]), "start\n100%\nend");
    }

    #[test]
    fn nested_bars_leave_one_line_each() {
        assert_eq!(
            shown(&[b"\router 0\n\rinner 0\x1b[A\n\rinner 9\x1b[A\router 1"]),
            "outer 1\ninner 9"
        );
    }

    #[test]
    fn colours_and_links_are_dropped() {
        assert_eq!(
            shown(&[b"\x1b[1;3", b"1mred\x1b[0m \x1b]8;;http://x\x1b\\link\x1b]8;;\x07"]),
            "red link"
        );
    }

    #[test]
    fn a_character_may_be_split_and_a_bad_byte_is_replaced() {
        assert_eq!(shown(&[b"\xe2\x82", b"\xac a\xffb"]), "€ a\u{fffd}b");
    }

    #[test]
    fn where_the_pieces_break_makes_no_difference() {
        let mut random = fastrand::Rng::with_seed(2);
        let alphabet = b"ab\n\r\x1b[]2AK\x08\x07\xe2\x82\xac\xff";
        for _ in 0..5000 {
            let bytes: Vec<u8> =
                (0..random.usize(..60)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let (first, second) = bytes.split_at(random.usize(..=bytes.len()));
            assert_eq!(shown(&[first, second]), shown(&[&bytes]), "{bytes:?}");
        }
    }
}
