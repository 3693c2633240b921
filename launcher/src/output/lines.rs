//! Cuts a stream of bytes into lines and the states of progress bars. Bytes are never decoded or changed.

/// A longer line is cut into pieces of this size, each with its label.
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Piece {
    Line,
    /// Text that its writer will draw over, after a carriage return.
    Bar,
    /// The start of a line whose writer has paused, such as a prompt. It comes again, whole.
    Unfinished,
}

#[derive(Default)]
pub struct Splitter {
    pending: Vec<u8>,
    /// The last byte was a carriage return, which may yet turn out to be half of CRLF.
    returned: bool,
    /// `pending` began after a carriage return.
    is_bar: bool,
    /// `pending` has been shown as it stands.
    shown: bool,
}

impl Splitter {
    pub fn feed(&mut self, bytes: &[u8], emit: &mut impl FnMut(Piece, &[u8])) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            let end = part.last().copied().filter(|&byte| byte == b'\n' || byte == b'\r');
            let text = &part[..part.len() - usize::from(end.is_some())];
            if !text.is_empty() {
                if std::mem::take(&mut self.returned) {
                    if !self.shown && !self.pending.is_empty() {
                        emit(Piece::Bar, &self.pending);
                    }
                    self.pending.clear();
                    self.is_bar = true;
                }
                self.pending.extend(text);
                self.shown = false;
            }
            while self.pending.len() > MAX_LINE_BYTES {
                let starts_character = |at: &usize| self.pending[*at] & 0xc0 != 0x80;
                let cut =
                    (MAX_LINE_BYTES - 3..=MAX_LINE_BYTES).rfind(starts_character).unwrap_or(MAX_LINE_BYTES);
                emit(Piece::Line, &self.pending[..cut]);
                self.pending.drain(..cut);
            }
            match end {
                Some(b'\n') => self.end_line(emit),
                Some(_) => self.returned = true,
                None => {}
            }
        }
    }

    /// The writer has paused, so show what there is.
    pub fn pause(&mut self, emit: &mut impl FnMut(Piece, &[u8])) {
        if self.is_unshown() {
            self.shown = self.is_bar || self.returned;
            emit(if self.shown { Piece::Bar } else { Piece::Unfinished }, &self.pending);
        }
    }

    fn is_unshown(&self) -> bool {
        !self.pending.is_empty() && !self.shown
    }

    /// The stream has ended.
    pub fn finish(&mut self, emit: &mut impl FnMut(Piece, &[u8])) {
        if !self.pending.is_empty() {
            self.end_line(emit);
        }
    }

    fn end_line(&mut self, emit: &mut impl FnMut(Piece, &[u8])) {
        emit(Piece::Line, &self.pending);
        self.pending.clear();
        (self.returned, self.is_bar, self.shown) = (false, false, false);
    }
}

#[cfg(test)]
mod tests {
    use super::Piece::{Bar, Line, Unfinished};
    use super::*;

    /// An empty chunk stands for a pause.
    fn pieces<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<(Piece, String)> {
        let (mut splitter, mut pieces) = (Splitter::default(), Vec::new());
        let mut emit = |piece, text: &[u8]| pieces.push((piece, String::from_utf8(text.to_vec()).unwrap()));
        for chunk in chunks {
            if chunk.is_empty() { splitter.pause(&mut emit) } else { splitter.feed(chunk, &mut emit) }
        }
        splitter.finish(&mut emit);
        pieces
    }

    #[test]
    fn pieces_do_not_depend_on_how_bytes_arrive() {
        let stream = "é\n\ndos\r\n\r1%\r2%\r3%\nlast".as_bytes();
        let expected =
            [(Line, "é"), (Line, ""), (Line, "dos"), (Bar, "1%"), (Bar, "2%"), (Line, "3%"), (Line, "last")];
        for size in 1..=stream.len() {
            assert_eq!(pieces(stream.chunks(size)), expected.map(|(piece, text)| (piece, text.to_owned())));
        }
    }

    #[test]
    fn a_pause_shows_a_bar_once_and_keeps_a_line_whole() {
        let seen = pieces(["\r1%", "", "", "\r2%\nlo", "", "ng\n"].map(str::as_bytes));
        let expected = [(Bar, "1%"), (Line, "2%"), (Unfinished, "lo"), (Line, "long")];
        assert_eq!(seen, expected.map(|(piece, text)| (piece, text.to_owned())));
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let line = "€".repeat(MAX_LINE_BYTES);
        let seen = pieces(line.as_bytes().chunks(65_536));
        assert!(seen.iter().all(|(_, text)| text.len() <= MAX_LINE_BYTES));
        assert!(seen.into_iter().map(|(_, text)| text).collect::<String>() == line);
    }
}
