//! A terminal's screens, from `avt`, and the answers to the queries that it passes over.

use avt::ansi::Function;
use avt::{Color, Observation, Observer, Operation, Pen, Row, Terminal};
use sandbank_api::{Error, Result, Screen, Span, TerminalSize};

const MAX_SIDE: u16 = 1000;
/// Rows are wrapped anew at each resize, so a narrower terminal would multiply them.
const MIN_RESIZED_COLUMNS: u16 = 10;
const MAX_SCROLLED: usize = 2000;
/// A few bytes can scroll by a whole screen, and what scrolls is held until the piece is done.
const PIECE_BYTES: usize = 16;

pub struct Emulator {
    terminal: Terminal,
    scrolling: Scrolling,
    /// The start of a character whose other bytes are still to come.
    unfinished: Vec<u8>,
    last_bytes: [u8; 4],
}

/// What a piece of output did.
pub struct Fed {
    pub length: usize,
    pub has_printed: bool,
    /// To the query with which it ends.
    pub answer: Option<String>,
}

#[derive(Default)]
struct Scrolling {
    /// How many of the kept rows above the screen were sent. `None` once those no longer hold.
    sent: Option<usize>,
    has_printed: bool,
}

impl Observer for Scrolling {
    type Output = bool;

    fn before(&mut self, _: &mut Observation<'_>, operation: &Operation<'_>) {
        match operation {
            Operation::Function(Function::Print(_)) => self.has_printed = true,
            Operation::Function(Function::Ris) => self.sent = None,
            _ => {}
        }
    }

    fn resized(&mut self, _: usize, _: usize) {
        self.sent = None;
    }

    fn evicted(&mut self, _: &mut Observation<'_>, _: &Row) {
        self.sent = self.sent.and_then(|sent| sent.checked_sub(1));
    }

    fn end(&mut self, _: &mut Observation<'_>) -> bool {
        std::mem::take(&mut self.has_printed)
    }
}

impl Emulator {
    pub fn new(columns: usize, rows: usize) -> Result<Self> {
        let terminal = (columns.max(rows) <= MAX_SIDE.into())
            .then(|| Terminal::with_scrollback(columns, rows, Some(MAX_SCROLLED)).ok());
        let refusal = || Error::invalid(format!("columns and rows are from 1 to {MAX_SIDE}"));
        Ok(Self {
            terminal: terminal.flatten().ok_or_else(refusal)?,
            scrolling: Scrolling::default(),
            unfinished: Vec::new(),
            last_bytes: [0; 4],
        })
    }

    pub fn resize(&mut self, TerminalSize { columns, rows }: TerminalSize) {
        let (columns, rows) = (columns.clamp(MIN_RESIZED_COLUMNS, MAX_SIDE), rows.min(MAX_SIDE));
        self.terminal.resize_with(columns.into(), rows.into(), &mut self.scrolling);
    }

    /// Takes a short piece from the start of `bytes`.
    pub fn feed(&mut self, bytes: &[u8]) -> Fed {
        let mut length = 0;
        for byte in bytes.iter().take(PIECE_BYTES) {
            self.last_bytes.rotate_left(1);
            (self.last_bytes[3], length) = (*byte, length + 1);
            if self.answer().is_some() {
                break;
            }
        }
        self.unfinished.extend(&bytes[..length]);
        let tail = self.unfinished.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let rest = self.unfinished.split_off(self.unfinished.len() - tail);
        let whole = std::mem::replace(&mut self.unfinished, rest);
        let has_printed =
            self.terminal.feed_with(&*String::from_utf8_lossy(&whole), &mut self.scrolling);
        Fed { length, has_printed, answer: self.answer() }
    }

    /// No answer holds anything that the output chose, or printing a file could type a command.
    fn answer(&self) -> Option<String> {
        match &self.last_bytes {
            b"\x1b[6n" => {
                let [column, row] = self.cursor();
                Some(format!("\x1b[{};{}R", row + 1, column + 1))
            }
            b"\x1b[5n" => Some("\x1b[0n".into()),
            // A VT102. Many programs end their other queries with this one, and wait for it.
            b"\x1b[0c" | [_, 0x1b, b'[', b'c'] => Some("\x1b[?6c".into()),
            _ => None,
        }
    }

    fn cursor(&self) -> [usize; 2] {
        let (cursor, (columns, _)) = (self.terminal.cursor(), self.terminal.size());
        [cursor.col.min(columns - 1), cursor.row]
    }

    pub fn screen(&mut self) -> Screen {
        let (primary, shown) = (self.terminal.primary_screen(), self.terminal.screen());
        let kept = primary.all_rows().count() - primary.visible_rows().len();
        let sent = self.scrolling.sent.replace(kept).filter(|sent| *sent <= kept);
        let scrolled = || primary.all_rows().take(kept).skip(sent.unwrap_or(0));
        let all = scrolled().chain(shown.visible_rows()).enumerate();
        Screen {
            scrolled: scrolled().map(spans).collect(),
            replaces_scrolled: sent.is_none(),
            rows: shown.visible_rows().map(spans).collect(),
            wrapped: all.filter_map(|(index, row)| row.wraps_to_next().then_some(index)).collect(),
            cursor: self.terminal.cursor().visible.then(|| self.cursor()),
            application_keys: self.terminal.cursor_key_app_mode(),
            bracketed_paste: self.terminal.bracketed_paste_mode(),
            answers: String::new(),
        }
    }
}

/// Without the blank end of a line.
fn spans(row: &Row) -> Vec<Span> {
    let cells = row.cells();
    let end = cells
        .iter()
        .rposition(|cell| row.wraps_to_next() || cell.char() != ' ' || !cell.pen().is_default());
    let shown: Vec<_> =
        cells[..end.map_or(0, |end| end + 1)].iter().filter(|cell| cell.width() > 0).collect();
    let runs =
        shown.chunk_by(|one, other| (one.pen(), one.width()) == (other.pen(), other.width()));
    runs.map(|run| Span {
        text: run.iter().map(|cell| cell.char()).collect(),
        width: run.len() * usize::from(run[0].width()),
        foreground: run[0].pen().foreground().map(colour),
        background: run[0].pen().background().map(colour),
        styles: styles(run[0].pen()),
    })
    .collect()
}

fn colour(colour: Color) -> String {
    match colour {
        Color::Indexed(number) => number.to_string(),
        Color::RGB(rgb) => format!("#{}", sandbank_api::hex(&[rgb.r, rgb.g, rgb.b])),
    }
}

fn styles(pen: &Pen) -> Vec<String> {
    let all = [
        ("bold", pen.is_bold()),
        ("faint", pen.is_faint()),
        ("italic", pen.is_italic()),
        ("underline", pen.is_underline()),
        ("strikethrough", pen.is_strikethrough()),
        ("inverse", pen.is_inverse()),
    ];
    all.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name.into()).collect()
}
