//! Errors as people see them: the cause, then what to do next.

use sandbank_api::{Error, ErrorCode, Result};

use crate::signals;
use crate::stdio::{note, printable};

pub fn report(error: &Error) {
    tell(error);
    if let Some(advice) = advice(error) {
        note(advice);
    }
}

/// Says the cause alone.
pub fn tell(error: &Error) {
    // Whoever pressed Ctrl-C or closed the pipe needs no telling, unless something was changed.
    if error.code == ErrorCode::Cancelled && signals::exit_status().is_some() && !error.partial {
        return;
    }
    let lines: Vec<_> = error.message.lines().map(printable).collect();
    note(lines.join("\n  "));
}

/// Reports each failure and goes on. Gives the status to exit with.
pub fn for_each(names: &[String], act: impl Fn(&str) -> Result<()>) -> Result<u8> {
    let mut status = 0;
    for name in names {
        signals::check()?;
        if let Err(error) = act(name) {
            report(&error);
            status = 1;
        }
    }
    Ok(status)
}

/// `None` where the message itself says what to do.
fn advice(error: &Error) -> Option<&'static str> {
    use ErrorCode::*;
    Some(match error.code {
        NotFound if error.message.contains("; ") => return None,
        NotFound if error.message.contains("no snapshot") => {
            "`sandbank snapshot --list --all` lists the snapshots"
        }
        NotFound if error.message.contains("no image") || error.message.contains("registry") => {
            "`sandbank image ls` lists the images, and `sandbank snapshot --list` the templates"
        }
        NotFound if error.message.contains(" step ") => "`sandbank log ID` lists the steps",
        NotFound if error.message.contains("no volume") => "`sandbank volume ls` lists the volumes",
        AlreadyExists if error.message.contains("a volume named") => "choose another name",
        Busy if error.message.contains("; stop or delete") => "or add --force",
        Busy if error.message.contains("stop_processes") => "--stop-processes kills them",
        SandboxGone if error.message.contains("snapshot") => {
            "`sandbank ls` lists the sandboxes, and `sandbank snapshot --list --all` the snapshots"
        }
        NotFound | NotADirectory | InvalidPath => {
            "check the path; for one in a sandbox, `sandbank ls ID:PATH` lists what is there"
        }
        NotRunning => "`sandbank resume ID` makes a paused or stopped sandbox run again",
        AlreadyExists => "choose another name, or allow overwriting",
        PermissionDenied if error.message.contains(" key may ") => return None,
        PermissionDenied => "check the owner and mode; in a sandbox, --user root may do more",
        ReadOnly => "write somewhere else, or grant or mount the folder with :rw",
        IsADirectory | NotAFile => "name a regular file; `sandbank cp --tar` streams a folder",
        Busy | Timeout => "try again; if it goes on, look at the server's log",
        Conflict => "settle it with --on-conflict ours, theirs or markers",
        VersionConflict => "look at the file again, then repeat the command",
        SizeMismatch | ChecksumMismatch => "check the source, then send it again",
        Corrupt => "check the source; `sandbank verify` checks the store of snapshots",
        NoSpace => "free some space, or make the sandbox with a larger --disk",
        UnsafeArchive => "make the archive again, with all its paths inside one folder",
        SandboxGone => "`sandbank ls` lists the sandboxes; `sandbank create` makes one",
        MountFailed => {
            "check the bucket's name, endpoint and keys; `sandbank mount ID` lists what is pending"
        }
        Unsupported if error.message.contains("; ") => return None,
        Unsupported | Internal => "`sandbank doctor` and the server's log may say more",
        _ => return None,
    })
}
