//! The one list of errors.

use std::fmt::{self, Display};
use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::RawPath;
use crate::limits::MAX_MERGE_PATHS;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    NotFound,
    AlreadyExists,
    PermissionDenied,
    /// Once links are followed, the path is under none of the roots that the request named.
    OutsideRoots,
    ReadOnly,
    IsADirectory,
    NotADirectory,
    /// The path is a FIFO, a socket or a device.
    NotAFile,
    NotEmpty,
    /// The path is empty, too long, holds a NUL, or runs into a loop of links.
    InvalidPath,
    /// A rename or link would cross from one mount to another.
    CrossDevice,
    /// Something else is using the target; the same call may work later.
    Busy,
    /// Both sides of an undo or a merge changed the same thing.
    Conflict,
    VersionConflict,
    SizeMismatch,
    ChecksumMismatch,
    NoSpace,
    LimitExceeded,
    UnsafeArchive,
    Corrupt,
    MountFailed,
    /// A service did not get ready. The message has its output.
    ServiceFailed,
    /// A step of a build failed. The message has its line, and the end of its output.
    BuildFailed,
    Timeout,
    Cancelled,
    /// The reply was lost, and the server cannot say whether the call took effect.
    OutcomeUnknown,
    Unauthorized,
    SandboxGone,
    /// The sandbox is paused or stopped, and the call needs it running.
    NotRunning,
    InvalidArgument,
    /// The sandbox's node was lost, and it has resumed from the snapshot that the message names.
    /// This is said once, and the call did nothing.
    RolledBack,
    /// This server or machine cannot do what was asked.
    Unsupported,
    /// The server cannot be reached, is stopping, or the connection to it broke.
    Unavailable,
    /// A failure with no code of its own, or with one from a newer release.
    #[serde(other)]
    Internal,
}

impl ErrorCode {
    /// The HTTP status of a reply that carries this code.
    pub fn http_status(self) -> u16 {
        use ErrorCode::*;
        match self {
            InvalidPath | InvalidArgument => 400,
            Unauthorized => 401,
            PermissionDenied | OutsideRoots | ReadOnly => 403,
            NotFound => 404,
            Timeout => 408,
            AlreadyExists | IsADirectory | NotADirectory | NotAFile | NotEmpty | CrossDevice
            | Busy | Conflict | NotRunning | RolledBack | Cancelled | OutcomeUnknown => 409,
            SandboxGone => 410,
            VersionConflict => 412,
            LimitExceeded => 413,
            SizeMismatch | ChecksumMismatch | UnsafeArchive | Corrupt | MountFailed
            | ServiceFailed | BuildFailed | Unsupported => 422,
            Internal => 500,
            Unavailable => 503,
            NoSpace => 507,
        }
    }

    fn of_io(error: &io::Error) -> Self {
        use io::ErrorKind as Kind;
        match error.kind() {
            Kind::NotFound => Self::NotFound,
            Kind::AlreadyExists => Self::AlreadyExists,
            Kind::PermissionDenied => Self::PermissionDenied,
            Kind::ReadOnlyFilesystem => Self::ReadOnly,
            Kind::IsADirectory => Self::IsADirectory,
            Kind::NotADirectory => Self::NotADirectory,
            Kind::DirectoryNotEmpty => Self::NotEmpty,
            Kind::InvalidFilename => Self::InvalidPath,
            Kind::CrossesDevices => Self::CrossDevice,
            Kind::ResourceBusy | Kind::ExecutableFileBusy | Kind::WouldBlock => Self::Busy,
            Kind::StorageFull | Kind::QuotaExceeded | Kind::FileTooLarge => Self::NoSpace,
            Kind::TooManyLinks | Kind::ArgumentListTooLong | Kind::OutOfMemory => {
                Self::LimitExceeded
            }
            Kind::TimedOut => Self::Timeout,
            Kind::InvalidInput => Self::InvalidArgument,
            Kind::Unsupported => Self::Unsupported,
            _ => match error.raw_os_error() {
                Some(libc::ELOOP) => Self::InvalidPath,
                Some(libc::EMFILE | libc::ENFILE) => Self::LimitExceeded,
                _ => Self::Internal,
            },
        }
    }
}

/// A failure. Unless `partial` is set, the call that failed changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Error {
    pub code: ErrorCode,
    pub message: String,
    /// The call changed something before it failed; the message says what.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
    /// With `version_conflict`: the file's version now. Absent if there is no file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub current_version: Option<String>,
    /// From a batch: how many files, counted from the first, were written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completed: Option<u64>,
    /// With `conflict`: the first 10,000 paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<RawPath>,
    /// With `build_failed`: the files as the step left them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
}

impl Error {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            code,
            message,
            partial: false,
            current_version: None,
            completed: None,
            paths: Vec::new(),
            snapshot: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidArgument, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Internal, message)
    }

    pub fn cancelled() -> Self {
        Self::new(ErrorCode::Cancelled, "the operation was cancelled")
    }

    pub fn version_conflict(current: Option<String>) -> Self {
        let message = match &current {
            Some(version) => format!("the file has changed; its version is now {version}"),
            None => "the file no longer exists".to_owned(),
        };
        Self { current_version: current, ..Self::new(ErrorCode::VersionConflict, message) }
    }

    pub fn conflict(mut paths: Vec<RawPath>) -> Self {
        const NAMED: usize = 10;
        let named: Vec<_> = paths.iter().take(NAMED).map(RawPath::to_string).collect();
        let more = (paths.len() > NAMED).then(|| format!(" and {} more", paths.len() - NAMED));
        let message = format!(
            "the changes conflict in {}{}, so nothing was changed",
            named.join(", "),
            more.unwrap_or_default()
        );
        paths.truncate(MAX_MERGE_PATHS);
        Self { paths, ..Self::new(ErrorCode::Conflict, message) }
    }

    /// Puts the step that failed in front of the message.
    pub fn during(mut self, step: impl Display) -> Self {
        self.message = format!("{step}: {}", self.message);
        self
    }

    /// Records that the call failed after it had changed something.
    pub fn after_changing(mut self, what_changed: impl Display) -> Self {
        self.partial = true;
        self.message = format!("{}; {what_changed}", self.message);
        self
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] that travelled through a `Read` or `Write` comes back out unchanged.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast::<Self>().unwrap_or_else(|error| {
            let text = error.to_string();
            let cause = text.split_once(" (os error ").map_or(&*text, |(cause, _)| cause);
            Self::new(ErrorCode::of_io(&error), cause)
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Turns the result of a system call, or of a step inside a larger one, into a [`Result`].
pub trait Context<T> {
    /// Names the step that failed. Pass `format_args!`, which costs nothing on success.
    fn during(self, step: impl Display) -> Result<T>;

    /// Converts the error, for a caller that names the step itself.
    fn typed(self) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn during(self, step: impl Display) -> Result<T> {
        self.typed().map_err(|error| error.during(step))
    }

    fn typed(self) -> Result<T> {
        self.map_err(|error| Error::from(error.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_survives_a_trip_through_io() {
        let error = Error::version_conflict(Some("7".into()));
        assert_eq!(Error::from(io::Error::from(error.clone())), error);
    }

    #[test]
    fn a_code_from_a_newer_release_reads_as_internal() {
        let error: Error = serde_json::from_str(r#"{"code":"novel","message":"m"}"#).unwrap();
        assert_eq!(error, Error::internal("m"));
    }
}
