//! A command's pipes, or its terminal.

use std::os::fd::OwnedFd;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
use sandbank_api::{Context, Error, ErrorCode, Result, TerminalSize};

use crate::protocol::Spawn;

pub struct Stdio {
    /// Standard input, output and error.
    pub inner_ends: [OwnedFd; 3],
    /// In the order that [`Spawned`](crate::protocol::Spawned) gives.
    pub outer_ends: Vec<OwnedFd>,
    pub is_terminal: bool,
}

impl Stdio {
    pub fn open(request: &Spawn) -> Result<Self> {
        match request.pty {
            Some(size) => Self::terminal(size).map_err(|error| match error.code {
                ErrorCode::NoSpace => Error::new(ErrorCode::LimitExceeded, "too many terminals"),
                _ => error.during("cannot open a terminal"),
            }),
            None => Self::pipes(request.stdin).during("cannot make the command's pipes"),
        }
    }

    fn pipes(with_input: bool) -> rustix::io::Result<Self> {
        let (stdout, inner_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, inner_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        let mut outer_ends = vec![stdout, stderr];
        let inner_stdin = if with_input {
            let (inner_stdin, stdin) = pipe_with(PipeFlags::CLOEXEC)?;
            outer_ends.push(stdin);
            inner_stdin
        } else {
            open_device("/dev/null")?
        };
        let inner_ends = [inner_stdin, inner_stdout, inner_stderr];
        Ok(Self { inner_ends, outer_ends, is_terminal: false })
    }

    fn terminal(size: TerminalSize) -> Result<Self> {
        let outer = open_device("/dev/pts/ptmx").typed()?;
        unlockpt(&outer).typed()?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let inner = ioctl_tiocgptpeer(&outer, flags).typed()?;
        let size = Winsize { ws_col: size.columns, ws_row: size.rows, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(&outer, size).typed()?;
        // So that a backspace erases a whole character.
        let mut modes = tcgetattr(&inner).typed()?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&inner, OptionalActions::Now, &modes).typed()?;
        let inner_ends = [inner.try_clone()?, inner.try_clone()?, inner];
        Ok(Self { inner_ends, outer_ends: vec![outer], is_terminal: true })
    }
}

fn open_device(path: &str) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}
