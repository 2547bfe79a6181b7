//! Errors, with the statuses and codes that the SDK acts on.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use sandbank_api::{Error, ErrorCode};
use serde::Serialize;
use serde_json::{Value, json};

pub type Outcome<T> = Result<T, Failure>;
pub type Reply = Outcome<Json<Value>>;

#[derive(Serialize)]
pub struct Failure {
    status: u16,
    code: &'static str,
    pub error: Box<Error>,
}

impl Failure {
    pub fn new(status: u16, code: &'static str, error: Error) -> Self {
        Self { status, code, error: Box::new(error) }
    }

    /// For `map_err`: an error of the kind `when` gets this status and code.
    pub fn recoded(when: ErrorCode, status: u16, code: &'static str) -> impl Fn(Error) -> Self {
        move |error| if error.code == when { Self::new(status, code, error) } else { error.into() }
    }

    /// As a reply or a stream carries it.
    pub fn shape(&self) -> Value {
        json!({ "code": self.code, "message": self.error.message })
    }
}

pub fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unsupported, message)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let (status, code) = match error.code {
            NotFound => (404, "not_found"),
            // The SDK then resumes the sandbox by its name, and so learns if it is gone.
            NotRunning | SandboxGone => (410, "sandbox_stopped"),
            Unauthorized => (403, "forbidden"),
            InvalidArgument | InvalidPath | Unsupported | UnsafeArchive | Corrupt => {
                (400, "bad_request")
            }
            PermissionDenied | ReadOnly | IsADirectory | NotADirectory | NotAFile => {
                (400, "file_error")
            }
            AlreadyExists | Busy => (409, "conflict"),
            LimitExceeded => (413, "limit_exceeded"),
            NoSpace => (507, "no_space"),
            other => (other.http_status(), "sandbox_error"),
        };
        Self { status, code, error: Box::new(error) }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let body = Json(json!({ "error": self.shape() }));
        // The extension is for the log.
        (status, Extension(*self.error), body).into_response()
    }
}
