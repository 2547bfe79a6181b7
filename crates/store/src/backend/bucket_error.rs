//! What a bucket's failures mean. Replies and URLs can hold keys, so only a status, the name of an
//! error and the system's own cause are passed on.

use std::error::Error as _;
use std::io::{self, ErrorKind};

use sandbank_api::{Error, ErrorCode};

/// `object_store` gives the status and the reply only as part of its message.
fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split(|letter: char| !letter.is_ascii_alphanumeric()).next()
}

pub fn is_missing_object(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. })
        && !matches!(
            word_after(&error.to_string(), "<Code>"),
            Some("NoSuchBucket" | "ContainerNotFound")
        )
}

/// MinIO resets a connection after it refuses a conditional write, which fails the next request on
/// it. `object_store` sends neither such a write nor a deletion again by itself.
pub async fn despite_resets<T, F>(request: impl Fn() -> F) -> object_store::Result<T>
where
    F: Future<Output = object_store::Result<T>>,
{
    const RETRIES: usize = 4;
    for _ in 0..RETRIES {
        match request().await {
            Err(error) if is_reset(&error) => {}
            outcome => return outcome,
        }
    }
    request().await
}

fn is_reset(error: &object_store::Error) -> bool {
    std::iter::successors(error.source(), |cause| (*cause).source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| matches!(cause.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
}

pub fn explain(error: &object_store::Error) -> Error {
    let text = error.to_string();
    let Some(status) = word_after(&text, "status code: ") else {
        let causes = std::iter::successors(error.source(), |cause| (*cause).source());
        let cause = causes.last().map(ToString::to_string);
        let cause = cause.filter(|cause| !cause.contains("://") && !cause.contains('<'));
        let cause = cause.as_deref().unwrap_or("the request failed");
        return Error::new(ErrorCode::Unavailable, format!("it cannot be reached: {cause}"));
    };
    let name = word_after(&text, "<Code>").unwrap_or_default();
    let code = match status {
        _ if status == "507" || name.contains("QuotaExceeded") => ErrorCode::NoSpace,
        "401" | "403" => ErrorCode::PermissionDenied,
        "416" => ErrorCode::Corrupt,
        _ => ErrorCode::Unavailable,
    };
    Error::new(code, format!("it answered {status} {name}").trim_end())
}
