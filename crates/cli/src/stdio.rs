//! Standard streams that are unbuffered, that a signal can interrupt, and that never panic.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use sandbank_api::{Context, Error, RawPath, Result};

use crate::signals;

#[derive(Clone, Copy)]
pub struct Outlet(BorrowedFd<'static>);

pub const STDOUT: Outlet = Outlet(rustix::stdio::stdout());
pub const STDERR: Outlet = Outlet(rustix::stdio::stderr());

impl Outlet {
    pub fn is_terminal(self) -> bool {
        rustix::termios::isatty(self.0)
    }

    pub fn send(self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            signals::check()?;
            match rustix::io::write(self.0, bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], None)),
                Err(Errno::PIPE) => signals::stop_as_if(libc::SIGPIPE),
                Err(error) => return Err(error).during("writing the output"),
            }
        }
        Ok(())
    }
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Stdin;

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let input = rustix::stdio::stdin();
        loop {
            signals::check()?;
            match rustix::io::read(input, &mut *buffer) {
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&input, PollFlags::IN)], None)),
                result => return Ok(result.during("reading the input")?),
            }
        }
    }
}

pub fn print_line(line: impl Display) -> Result<()> {
    STDOUT.send(format!("{line}\n").as_bytes())
}

/// Prints `value` on one line.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string(value).map_err(|error| Error::internal(error.to_string()))?)
}

/// Prints rows with their columns lined up.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let mut text = String::new();
    for row in rows {
        for (cell, width) in row.iter().zip(widths).take(N - 1) {
            text += &format!("{cell:width$}  ");
        }
        text += &row[N - 1];
        text.push('\n');
    }
    STDOUT.send(text.as_bytes())
}

/// Tells the user something on standard error.
pub fn note(message: impl Display) {
    let _ = io::stderr().write_all(format!("sandbank: {message}\n").as_bytes());
}

/// Text from a sandbox or a server, made safe for a terminal.
pub fn printable(text: &str) -> String {
    RawPath::from(text).to_string()
}

/// One word for sh and fish alike. Only fish reads a backslash inside quotes, so it stands outside.
pub fn quoted(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./:=,+@".contains(&byte);
    if !text.is_empty() && text.bytes().all(is_plain) {
        return text.into();
    }
    let escape = |character| match character {
        '\'' | '\\' => format!("'\\{character}'"),
        _ => character.to_string(),
    };
    format!("'{}'", text.chars().map(escape).collect::<String>())
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

/// A time as RFC 3339, in UTC. Times that it cannot spell are shown as seconds since the epoch.
pub fn timestamp(milliseconds: i64) -> String {
    const YEAR_10000_MS: u64 = 253_402_300_800_000;
    match u64::try_from(milliseconds) {
        Ok(since_epoch @ ..YEAR_10000_MS) => {
            let time = std::time::UNIX_EPOCH + std::time::Duration::from_millis(since_epoch);
            humantime::format_rfc3339_seconds(time).to_string()
        }
        _ => format!("@{}", milliseconds / 1000),
    }
}
