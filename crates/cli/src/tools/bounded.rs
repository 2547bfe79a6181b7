//! Output that fits in a model's context, and says where it was cut.

use std::collections::VecDeque;
use std::io::{self, Write};

/// The most text in one part of a result.
pub const MAX_BYTES: usize = 32 * 1024;
pub const MAX_LINE_BYTES: usize = 2000;

/// The start and the end of all that is written to it.
#[derive(Default)]
pub struct Ends {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    cut: usize,
}

impl Ends {
    pub fn push(&mut self, bytes: &[u8]) {
        let (start, rest) = bytes.split_at(bytes.len().min(MAX_BYTES / 2 - self.head.len()));
        self.head.extend(start);
        self.tail.extend(rest);
        let extra = self.tail.len().saturating_sub(MAX_BYTES / 2);
        self.tail.drain(..extra);
        self.cut += extra;
    }

    pub fn text(mut self) -> String {
        if self.cut > 0 {
            self.head.extend(format!("\n[cut: {} bytes are left out here]\n", self.cut).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).into_owned()
    }
}

pub fn clipped(text: &str) -> String {
    let mut ends = Ends::default();
    ends.push(text.as_bytes());
    ends.text()
}

/// Keeps whole lines from a stream, and fails the write once it has all that it wants.
pub struct Lines {
    /// How many to pass over first, and then the most to keep.
    skip: u64,
    most: u64,
    is_numbered: bool,
    line: Vec<u8>,
    line_bytes: usize,
    /// How many have been passed over or kept.
    pub seen: u64,
    pub text: String,
    /// More came than was kept.
    pub is_cut: bool,
    pub has_nul: bool,
}

impl Lines {
    pub fn new(skip: u64, most: u64, is_numbered: bool) -> Self {
        let (line, line_bytes, seen, text, is_cut, has_nul) = Default::default();
        Self { skip, most, is_numbered, line, line_bytes, seen, text, is_cut, has_nul }
    }

    /// Takes the outcome of the call that wrote to it, in which being stopped is no failure.
    pub fn finish<T>(&mut self, outcome: sandbank_api::Result<T>) -> sandbank_api::Result<()> {
        if self.is_cut {
            return Ok(());
        }
        outcome?;
        if self.line_bytes > 0 {
            self.end_line();
        }
        Ok(())
    }

    fn end_line(&mut self) {
        self.seen += 1;
        if self.seen > self.skip {
            if self.is_numbered {
                self.text += &format!("{:6}\t", self.seen);
            }
            self.has_nul |= self.line.contains(&0);
            self.text += &String::from_utf8_lossy(&self.line);
            if self.line_bytes > self.line.len() {
                self.text += &format!(" [cut: the line has {} bytes]", self.line_bytes);
            }
            self.text.push('\n');
        }
        self.line.clear();
        self.line_bytes = 0;
    }
}

impl Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.seen >= self.skip.saturating_add(self.most) || self.text.len() >= MAX_BYTES {
                self.is_cut = true;
                return Err(sandbank_api::Error::cancelled().into());
            }
            let content = piece.strip_suffix(b"\n").unwrap_or(piece);
            self.line.extend(content.iter().take(MAX_LINE_BYTES - self.line.len()));
            self.line_bytes += content.len();
            if content.len() < piece.len() {
                self.end_line();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
