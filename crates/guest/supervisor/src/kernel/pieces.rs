//! Picks the kernel's own messages out of its output pipe. `link.py` writes them.

const MARK: &[u8] = b"\xff\xfetkb\xfd";
const HEADER: usize = MARK.len() + 3;
const MAX_PIECE_BYTES: usize = 4096;

#[derive(Debug, PartialEq)]
pub(super) enum Piece<'a> {
    Text {
        stderr: bool,
        bytes: &'a [u8],
    },
    Message {
        json: &'a [u8],
        blob: Vec<u8>,
    },
    /// A message that was dropped.
    TooLarge,
}

#[derive(Default)]
pub(super) struct Splitter {
    /// The start of a piece whose end has not been read yet.
    unfinished: Vec<u8>,
    message: Option<Vec<u8>>,
}

impl Splitter {
    pub(super) fn split(&mut self, bytes: &[u8], take: &mut impl FnMut(Piece)) {
        let joined;
        let mut rest = bytes;
        if !self.unfinished.is_empty() {
            joined = [&std::mem::take(&mut self.unfinished), bytes].concat();
            rest = &joined;
        }
        while !rest.is_empty() {
            let may_be_mark =
                |at: &usize| MARK.iter().zip(&rest[*at..]).all(|(one, other)| one == other);
            let mut text =
                memchr::memchr_iter(MARK[0], rest).find(may_be_mark).unwrap_or(rest.len());
            if text == 0 {
                let Some(&[kind, low, high]) = rest.get(MARK.len()..HEADER) else { break };
                let length = usize::from(u16::from_le_bytes([low, high]));
                if length <= MAX_PIECE_BYTES && b"EFN".contains(&kind) {
                    let Some(payload) = rest.get(HEADER..HEADER + length) else { break };
                    self.piece(kind, payload, take);
                    rest = &rest[HEADER + length..];
                    continue;
                }
                text = MARK.len();
            }
            take(Piece::Text { stderr: false, bytes: &rest[..text] });
            rest = &rest[text..];
        }
        self.unfinished = rest.to_vec();
    }

    fn piece(&mut self, kind: u8, payload: &[u8], take: &mut impl FnMut(Piece)) {
        match (kind, &mut self.message) {
            (b'E', _) => return take(Piece::Text { stderr: true, bytes: payload }),
            // An interrupt may have cut the last message short.
            (b'F', _) => self.message = Some(payload.to_vec()),
            (_, Some(message)) => message.extend_from_slice(payload),
            (_, None) => {}
        }
        let Some(header) = self.message.as_ref().and_then(|message| message.first_chunk()) else {
            return;
        };
        let Ok((json, blob)) = takeback_wire::lengths(*header) else {
            self.message = None;
            return take(Piece::TooLarge);
        };
        if let Some(mut message) = self.message.take_if(|message| message.len() >= 8 + json + blob)
        {
            // A blob may be huge, so it is the part that keeps the buffer.
            let head: Vec<u8> = message.drain(..8 + json).collect();
            take(Piece::Message { json: &head[8..], blob: message });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(kind: u8, payload: &[u8]) -> Vec<u8> {
        [MARK, &[kind], &(payload.len() as u16).to_le_bytes(), payload].concat()
    }

    /// Standard output, standard error, and the messages.
    fn split(reads: &[&[u8]]) -> [Vec<u8>; 3] {
        let (mut splitter, mut seen) = (Splitter::default(), [Vec::new(), Vec::new(), Vec::new()]);
        for read in reads {
            splitter.split(read, &mut |piece| match piece {
                Piece::Text { stderr, bytes } => seen[usize::from(stderr)].extend(bytes),
                Piece::Message { json, blob } => seen[2].extend([json, b"+", &blob, b";"].concat()),
                Piece::TooLarge => seen[2].push(b'!'),
            });
        }
        seen
    }

    fn sample() -> Vec<u8> {
        let message = piece(b'F', b"\x02\0\0\0\x03\0\0\0{}");
        [
            b"a\xffb",
            &piece(b'F', b"\x09\0\0\0\0\0\0\0cut")[..],
            &message,
            b"c",
            &piece(b'E', b"e"),
            &piece(b'N', b"xyz"),
            b"d",
        ]
        .concat()
    }

    #[test]
    fn text_may_come_between_the_pieces_of_a_message() {
        assert_eq!(split(&[&sample()]), [&b"a\xffbcd"[..], b"e", b"{}+xyz;"]);
    }

    #[test]
    fn an_oversized_message_is_dropped() {
        assert_eq!(
            split(&[&piece(b'F', &[0xff; 8]), &piece(b'N', b"more")]),
            [&b""[..], b"", b"!"]
        );
    }

    #[test]
    fn damage_and_where_reads_end_do_not_confuse_it() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let mut bytes = sample().repeat(2);
            for _ in 0..random.usize(..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = random.u8(..);
            }
            let (first, second) = bytes.split_at(random.usize(..=bytes.len()));
            assert_eq!(split(&[first, second]), split(&[&bytes]));
        }
    }
}
