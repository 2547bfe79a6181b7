//! Errors, as envd's plain routes and its Connect services spell them.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use sandbank_api::{Error, ErrorCode};
use serde_json::{Value, json};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidArgument,
    FailedPrecondition,
    Unauthenticated,
    NotFound,
    NotAcceptable,
    AlreadyExists,
    ResourceExhausted,
    Unknown,
    Internal,
    Unimplemented,
    Unavailable,
    DeadlineExceeded,
    NoSpace,
    /// At E2B this comes from the proxy in front of envd, so it never has Connect's form.
    Gone,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

impl Code {
    pub fn with(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into() }
    }

    /// The HTTP status, and Connect's name.
    fn spelling(self) -> (StatusCode, &'static str) {
        match self {
            Self::InvalidArgument => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Self::FailedPrecondition => (StatusCode::BAD_REQUEST, "failed_precondition"),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::NotAcceptable => (StatusCode::NOT_ACCEPTABLE, "invalid_argument"),
            Self::AlreadyExists => (StatusCode::CONFLICT, "already_exists"),
            Self::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
            Self::Unknown => (StatusCode::INTERNAL_SERVER_ERROR, "unknown"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
            Self::Unimplemented => (StatusCode::NOT_IMPLEMENTED, "unimplemented"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::DeadlineExceeded => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
            Self::NoSpace => (StatusCode::INSUFFICIENT_STORAGE, "internal"),
            Self::Gone => (StatusCode::BAD_GATEWAY, "unavailable"),
        }
    }
}

impl Failure {
    /// The SDKs look for these words.
    pub fn gone() -> Self {
        Code::Gone.with("The sandbox was not found")
    }

    pub fn deadline_exceeded() -> Self {
        Code::DeadlineExceeded.with("context deadline exceeded")
    }

    /// An error of the engine's, after envd's words for the step that failed.
    pub fn during(step: impl Display, error: Error) -> Self {
        error.during(step).into()
    }

    pub fn to_connect(&self) -> Value {
        json!({"code": self.code.spelling().1, "message": self.message})
    }

    pub fn into_connect_response(self) -> Response {
        let status = match self.code {
            Code::Gone => return self.into_response(),
            Code::NoSpace => StatusCode::INTERNAL_SERVER_ERROR,
            code => code.spelling().0,
        };
        (status, Json(self.to_connect())).into_response()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.code {
            ErrorCode::SandboxGone | ErrorCode::NotRunning => return Self::gone(),
            ErrorCode::InvalidArgument => Code::InvalidArgument,
            ErrorCode::NoSpace => Code::NoSpace,
            ErrorCode::LimitExceeded => Code::ResourceExhausted,
            ErrorCode::Unsupported => Code::Unimplemented,
            ErrorCode::Unavailable | ErrorCode::Cancelled => Code::Unavailable,
            _ => Code::Internal,
        };
        code.with(error.message)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = self.code.spelling().0;
        (status, Json(json!({"code": status.as_u16(), "message": self.message}))).into_response()
    }
}
