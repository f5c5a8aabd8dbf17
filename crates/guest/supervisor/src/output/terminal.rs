//! Leaves of a text what a terminal would: no colour codes, and each progress bar's last state.

use std::collections::VecDeque;
use std::mem;

/// How far up the cursor can move, as nested progress bars make it do.
const OPEN_LINES: usize = 32;
const MAX_OPEN_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Terminal {
    /// Only for a line that has control characters. It ends with that line, so an unfinished
    /// sequence cannot swallow the rest of the output.
    parser: Option<Box<vte::Parser>>,
    screen: Screen,
    /// The line so far has been taken, so a line break that comes next adds no empty line.
    is_line_taken: bool,
}

/// Decodes UTF-8 that arrives in pieces, replacing what is not valid.
pub(super) struct Decoder(encoding_rs::Decoder);

#[derive(Default)]
struct Screen {
    /// Text that can no longer change.
    settled: String,
    /// The lines that may still change, less the last.
    above: VecDeque<String>,
    line: String,
    /// The lines under the cursor, the nearest last.
    below: Vec<String>,
    /// After a carriage return, the next text replaces the line.
    returned: bool,
    /// Whether that has happened to this line.
    is_redrawn: bool,
}

impl Terminal {
    /// Returns the text that can no longer change.
    pub(super) fn write(&mut self, text: &str) -> String {
        let follows_taken_line = !text.is_empty() && mem::take(&mut self.is_line_taken);
        let text = text.strip_prefix('\n').filter(|_| follows_taken_line).unwrap_or(text);
        for (index, line) in text.split('\n').enumerate() {
            if index > 0 {
                self.parser = None;
                self.screen.move_down();
            }
            if self.parser.is_some() || memchr::memchr3(0x1b, b'\r', 8, line.as_bytes()).is_some() {
                self.parser.get_or_insert_default().advance(&mut self.screen, line.as_bytes());
            } else if !line.is_empty() {
                self.screen.writable_line().push_str(line);
            }
        }
        mem::take(&mut self.screen.settled)
    }

    pub(super) fn is_at_line_start(&self) -> bool {
        self.screen.line.is_empty()
    }

    pub(super) fn latest_line(&self) -> &str {
        let mut lines = std::iter::once(&self.screen.line).chain(self.screen.above.iter().rev());
        lines.find(|line| !line.trim().is_empty()).map_or("", |line| line.trim())
    }

    /// Takes the lines that are still open. The last, if it is unfinished, goes only `with_last`,
    /// or if it is a progress bar, whose next state replaces it anyway.
    pub(super) fn take_open(&mut self, with_last: bool) -> String {
        let Screen { above, line, below, is_redrawn, .. } = &mut self.screen;
        let mut lines: Vec<String> = above.drain(..).collect();
        if with_last || *is_redrawn {
            self.is_line_taken |= !line.is_empty();
            lines.push(mem::take(line));
        }
        lines.extend(below.drain(..).rev());
        lines.join("\n").trim_end_matches('\n').to_owned()
    }

    /// The lines that were still open, without the line breaks at the end.
    pub(super) fn finish(self) -> String {
        let Screen { above, line, below, .. } = self.screen;
        let lines = above.into_iter().chain([line]).chain(below.into_iter().rev());
        lines.collect::<Vec<_>>().join("\n").trim_end_matches('\n').to_owned()
    }
}

impl Decoder {
    pub(super) fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        let room = self.0.max_utf8_buffer_length(bytes.len()).unwrap_or_default();
        let mut text = String::with_capacity(room);
        let _ = self.0.decode_to_string(bytes, &mut text, is_last);
        text
    }
}

impl Default for Decoder {
    fn default() -> Self {
        Self(encoding_rs::UTF_8.new_decoder_without_bom_handling())
    }
}

impl Screen {
    fn writable_line(&mut self) -> &mut String {
        if mem::take(&mut self.returned) {
            self.line.clear();
            self.is_redrawn = true;
        }
        if self.line.len() > MAX_OPEN_LINE_BYTES {
            self.settled.extend(self.above.drain(..).map(|line| line + "\n"));
            self.settled += &mem::take(&mut self.line);
        }
        &mut self.line
    }

    fn move_down(&mut self) {
        let next = self.below.pop();
        (self.returned, self.is_redrawn) = (next.is_some(), false);
        self.above.push_back(mem::replace(&mut self.line, next.unwrap_or_default()));
        if self.above.len() > OPEN_LINES
            && let Some(line) = self.above.pop_front()
        {
            self.settled.extend([&line, "\n"]);
        }
    }
}

impl vte::Perform for Screen {
    fn print(&mut self, character: char) {
        self.writable_line().push(character);
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\r' => self.returned = true,
            8 => drop(self.line.pop()),
            _ => self.print(control.into()),
        }
    }

    fn csi_dispatch(&mut self, parameters: &vte::Params, _: &[u8], _: bool, action: char) {
        match (action, parameters.iter().flatten().next().copied().unwrap_or(0)) {
            ('A' | 'F', lines) => {
                for _ in 0..lines.max(1) {
                    let Some(previous) = self.above.pop_back() else { break };
                    self.below.push(mem::replace(&mut self.line, previous));
                    self.returned = true;
                }
            }
            ('K', mode) if mode == 2 || self.returned => self.line.clear(),
            ('G', 0 | 1) => self.returned = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(pieces: &[&[u8]]) -> String {
        let (mut terminal, mut decoder, mut all) =
            (Terminal::default(), Decoder::default(), String::new());
        for piece in pieces {
            all += &terminal.write(&decoder.decode(piece, false));
        }
        all + &terminal.finish() + &decoder.decode(&[], true)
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
    fn each_line_is_taken_once_and_a_bar_as_it_stands() {
        let mut terminal = Terminal::default();
        let mut part = |text, with_last| terminal.write(text) + &terminal.take_open(with_last);
        assert_eq!(part("one\ntw", false), "one");
        assert_eq!(part("o\nthree", true), "two\nthree");
        assert_eq!(part("\nfour\n\r1%\r2%", false), "four\n2%");
        assert_eq!(part("", false), "");
        assert_eq!(part("\r3%\nend\n", false), "3%\nend");
    }

    #[test]
    fn colours_and_links_are_dropped() {
        assert_eq!(
            shown(&[b"\x1b[1;3", b"1mred\x1b[0m \x1b]8;;http://x\x1b\\link\x1b]8;;\x07"]),
            "red link"
        );
    }

    #[test]
    fn an_unfinished_sequence_ends_with_its_line() {
        assert_eq!(shown(&[b"a\x1b]0;title\nb\x1bPdata\nc\td"]), "a\nb\nc\td");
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
