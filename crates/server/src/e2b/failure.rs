//! The errors of E2B's control plane, and its check of the key.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use sandbank_api::{Error, ErrorCode};
use serde_json::{Value, json};

use crate::keys;

pub type Outcome<T> = Result<T, Failure>;

pub struct Failure {
    status: StatusCode,
    /// For programs, where E2B has one.
    error_code: Option<&'static str>,
    error: Box<Error>,
}

impl Failure {
    pub fn invalid(message: impl Into<String>) -> Self {
        Error::invalid(message).into()
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Error::new(ErrorCode::NotFound, message).into()
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Error::new(ErrorCode::Busy, message).into()
    }

    /// For an option or a call that E2B has and Sandbank has not.
    pub fn unsupported(what: &str, instead: &str) -> Self {
        Self::invalid(format!("Sandbank does not support {what}; {instead}"))
    }

    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub fn with_error_code(self, error_code: &'static str) -> Self {
        Self { error_code: Some(error_code), ..self }
    }

    pub fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    pub fn message(&self) -> &str {
        &self.error.message
    }

    pub fn body(&self) -> Value {
        let mut body = json!({ "code": self.status.as_u16(), "message": self.error.message });
        if let Some(error_code) = self.error_code {
            body["error_code"] = error_code.into();
        }
        body
    }
}

/// Only statuses that the SDKs know a body for.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match (error.code, error.code.http_status()) {
            (ErrorCode::SandboxGone, _) | (_, 404) => StatusCode::NOT_FOUND,
            (ErrorCode::Cancelled, _) | (_, 503) => StatusCode::SERVICE_UNAVAILABLE,
            (ErrorCode::Corrupt, _) => StatusCode::INTERNAL_SERVER_ERROR,
            (_, 401) => StatusCode::UNAUTHORIZED,
            (_, 409) => StatusCode::CONFLICT,
            (_, 400 | 403 | 413 | 422) => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error_code: None, error: Box::new(error) }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        *failure.error
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = Json(self.body());
        // The extension is for the log.
        (self.status, Extension(*self.error), body).into_response()
    }
}

pub async fn require_key(request: Request, next: Next) -> Response {
    if keys::check(&request).is_ok() {
        return next.run(request).await;
    }
    let message = "Invalid API key; set E2B_API_KEY to the server's key, as `sandbank env` does";
    Failure::from(Error::new(ErrorCode::Unauthorized, message)).into_response()
}
