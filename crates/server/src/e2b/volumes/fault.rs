//! The errors of a volume's content. Unlike the control plane's, their `code` is text.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use sandbank_api::{Error, ErrorCode};
use serde_json::json;

pub struct Fault {
    status: StatusCode,
    code: &'static str,
    error: Box<Error>,
}

impl Fault {
    pub fn invalid(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, ..Error::invalid(message).into() }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        use ErrorCode::*;
        let (status, code) = match error.code {
            NotFound => (StatusCode::NOT_FOUND, "path_not_found"),
            AlreadyExists => (StatusCode::CONFLICT, "path_already_exists"),
            Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            InvalidArgument | InvalidPath | IsADirectory | NotADirectory | NotAFile
            | LimitExceeded | Unsupported => (StatusCode::BAD_REQUEST, "invalid_request"),
            NoSpace => (StatusCode::INSUFFICIENT_STORAGE, "no_space"),
            Unavailable | Cancelled => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        };
        Self { status, code, error: Box::new(error) }
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let body = Json(json!({ "code": self.code, "message": self.error.message }));
        // The extension is for the log.
        (self.status, Extension(*self.error), body).into_response()
    }
}
