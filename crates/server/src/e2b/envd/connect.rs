//! The Connect protocol, with its JSON codec: calls, streams, keep-alives and deadlines.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, iter, try_unfold};
use sandbank_api::Error;
use sandbank_engine::{Cancel, Engine, Outflow, Sandbox};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};

use super::access::{self, header};
use super::caller::{Caller, text};
use super::frames::{self, Fault, Parser};
use super::{Code, Failure, Result, to_its_end};
use crate::body;

pub const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
/// A command's input comes in one message, in base64.
const MAX_MESSAGE_BYTES: usize = 128 * 1024 * 1024;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// A reply's messages in JSON, in batches.
pub type Events = BoxStream<'static, Result<Vec<String>>>;

pub struct Call {
    pub sandbox: Arc<Sandbox>,
    pub cancel: Cancel,
    pub timeout: Option<Duration>,
    user: Option<String>,
}

/// The messages of a streamed request.
pub struct Messages {
    chunks: Outflow<Bytes>,
    parser: Parser,
}

/// What a request's head says.
struct Head {
    sandbox: Arc<Sandbox>,
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    keepalive: Duration,
    user: Option<String>,
}

impl Call {
    pub async fn caller(&self) -> Result<Caller> {
        Caller::find(Arc::clone(&self.sandbox), self.user.as_deref()).await
    }

    /// Which of the sandbox's runs this is. Processes and watchers do not outlive theirs.
    pub fn run(&self) -> u64 {
        self.sandbox.runs().last().map_or(0, |run| run.number)
    }
}

pub fn unary<Q, R, F>(method: fn(Call, Q) -> F) -> MethodRouter<Arc<Engine>>
where
    Q: DeserializeOwned + Send + 'static,
    R: IntoResponse + 'static,
    F: Future<Output = Result<R>> + Send + 'static,
{
    post(move |State(engine): State<Arc<Engine>>, request: Request| async move {
        let head = match Head::read(&engine, &request, UNARY) {
            Ok(head) => head,
            Err(refusal) => return *refusal,
        };
        let chunks = body::chunks(request, &engine);
        let reply = head.run(&engine, move |call| async move {
            let request = body::json(chunks, MAX_MESSAGE_BYTES).await?;
            method(call, request).await.map(IntoResponse::into_response)
        });
        reply.await.unwrap_or_else(Failure::into_connect_response)
    })
}

/// `keepalive` is the message that breaks a long silence.
pub fn streaming<F>(
    method: fn(Call, Messages) -> F,
    keepalive: &'static str,
) -> MethodRouter<Arc<Engine>>
where
    F: Future<Output = Result<Events>> + Send + 'static,
{
    post(move |State(engine): State<Arc<Engine>>, request: Request| async move {
        let head = match Head::read(&engine, &request, STREAMING) {
            Ok(head) => head,
            Err(refusal) => return *refusal,
        };
        let (chunks, parser) = (body::chunks(request, &engine), Parser::new(MAX_MESSAGE_BYTES));
        match head.run(&engine, move |call| method(call, Messages { chunks, parser })).await {
            Ok(events) => head.stream(events, keepalive),
            Err(failure) if failure.code == Code::Gone => failure.into_response(),
            Err(failure) => head.stream(iter([Err(failure)]).boxed(), keepalive),
        }
    })
}

impl Head {
    fn read(
        engine: &Engine,
        request: &Request,
        codec: &'static str,
    ) -> Result<Self, Box<Response>> {
        let sandbox = access::by_token(engine, request).map_err(IntoResponse::into_response)?;
        let media_type = header(request, CONTENT_TYPE).and_then(|value| value.split(';').next());
        if !media_type.is_some_and(|given| given.trim().eq_ignore_ascii_case(codec)) {
            let refusal = Code::Unimplemented.with(format!("the content type must be {codec}"));
            let (status, wanted) = (StatusCode::UNSUPPORTED_MEDIA_TYPE, [("accept-post", codec)]);
            return Err((status, wanted, refusal.into_connect_response()).into_response().into());
        }
        Self::parse(sandbox, request).map_err(|failure| failure.into_connect_response().into())
    }

    fn parse(sandbox: Arc<Sandbox>, request: &Request) -> Result<Self> {
        let invalid =
            |name, value| Code::InvalidArgument.with(format!("invalid {name}: {value:?}"));
        if let Some(version) = header(request, "connect-protocol-version").filter(|it| *it != "1") {
            return Err(invalid("Connect-Protocol-Version", version));
        }
        if let Some(coding) = header(request, CONTENT_ENCODING).filter(|it| *it != "identity") {
            return Err(Code::Unimplemented.with(format!("unknown compression {coding:?}")));
        }
        let milliseconds = header(request, "connect-timeout-ms").map(|value| {
            let number = value.parse().ok().filter(|_| value.len() <= 10);
            number.ok_or_else(|| invalid("Connect-Timeout-Ms", value))
        });
        let timeout = milliseconds.transpose()?.filter(|it| *it > 0).map(Duration::from_millis);
        let keepalive = header(request, "keepalive-ping-interval")
            .and_then(|seconds| seconds.parse::<u32>().ok().filter(|seconds| *seconds > 0))
            .map_or(DEFAULT_KEEPALIVE, |seconds| Duration::from_secs(seconds.into()));
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        Ok(Self { sandbox, timeout, deadline, keepalive, user: basic_user(request)? })
    }

    async fn run<T, F>(&self, engine: &Engine, work: impl FnOnce(Call) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let outcome = async {
            self.sandbox.wake().await?;
            let (sandbox, user) = (Arc::clone(&self.sandbox), self.user.clone());
            to_its_end(engine, |cancel| work(Call { sandbox, cancel, timeout: self.timeout, user }))
                .await
        };
        tokio::select! {
            outcome = outcome => outcome,
            () = self.deadline_passed() => Err(Failure::deadline_exceeded()),
        }
    }

    async fn deadline_passed(&self) {
        match self.deadline {
            Some(deadline) => sleep_until(deadline).await,
            None => std::future::pending().await,
        }
    }

    /// A pause or a kill ends it at once.
    fn stream(self, events: Events, keepalive: &'static str) -> Response {
        let frames = try_unfold(Some((self, events)), move |state| async move {
            let Some((head, mut events)) = state else { return Ok::<_, Error>(None) };
            let next = tokio::select! {
                biased;
                () = head.sandbox.until_not_running() => Some(Err(Failure::gone())),
                () = head.deadline_passed() => Some(Err(Failure::deadline_exceeded())),
                next = events.next() => next,
                () = sleep(head.keepalive) => Some(Ok(vec![keepalive.to_owned()])),
            };
            let mut bytes = Vec::new();
            let end = match next {
                Some(Ok(messages)) => {
                    for message in messages {
                        frames::encode(frames::MESSAGE, message.as_bytes(), &mut bytes);
                    }
                    return Ok(Some((bytes, Some((head, events)))));
                }
                Some(Err(failure)) if failure.code == Code::Gone => {
                    json!({"error": cut_off(&head.sandbox).to_connect()})
                }
                Some(Err(failure)) => json!({"error": failure.to_connect()}),
                None => json!({}),
            };
            frames::encode(frames::END, end.to_string().as_bytes(), &mut bytes);
            Ok(Some((bytes, None)))
        });
        ([(CONTENT_TYPE, STREAMING)], Body::from_stream(frames)).into_response()
    }
}

/// E2B's proxy says the first half, on which new SDKs ask for the health and say the second.
fn cut_off(sandbox: &Sandbox) -> Failure {
    Code::Unavailable.with(format!(
        "the connection to sandbox {} ended before the stream completed; it was paused, or the \
         sandbox was killed or reached its end of life",
        sandbox.id
    ))
}

fn basic_user(request: &Request) -> Result<Option<String>> {
    let credentials = header(request, AUTHORIZATION).and_then(|value| value.split_once(' '));
    let Some((_, encoded)) = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
    else {
        return Ok(None);
    };
    let pair = STANDARD.decode(encoded.trim());
    let pair = pair.map_err(|_| Code::Unauthenticated.with("the username is not in base64"))?;
    Ok(pair.split(|byte| *byte == b':').next().map(text))
}

impl Messages {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let malformed =
            |fault: &str| Code::InvalidArgument.with(format!("protocol error: {fault}"));
        loop {
            match self.parser.take() {
                Ok(Some(json)) if json.is_empty() => return Ok(Some(body::parse(b"{}")?)),
                Ok(Some(json)) => return Ok(Some(body::parse(&json)?)),
                Ok(None) => {}
                Err(Fault::Flags(flags)) => {
                    let fault = format!("a frame has the flags {flags}; send it uncompressed");
                    return Err(malformed(&fault));
                }
                Err(Fault::TooLarge(bytes)) => {
                    let message = format!("a message has {bytes} bytes, over {MAX_MESSAGE_BYTES}");
                    return Err(Code::ResourceExhausted.with(message));
                }
            }
            match self.chunks.next().await.transpose()? {
                Some(chunk) => self.parser.push(&chunk),
                None if self.parser.is_between_frames() => return Ok(None),
                None => return Err(malformed("the request ends inside a frame")),
            }
        }
    }

    /// For a call that streams only its reply.
    pub async fn only<T: DeserializeOwned>(mut self) -> Result<T> {
        let (first, second) = (self.next().await?, self.next::<serde::de::IgnoredAny>().await?);
        let message = "the request must hold exactly one message";
        first.filter(|_| second.is_none()).ok_or_else(|| Code::Unimplemented.with(message))
    }
}

/// Protobuf's JSON lets a number be written as a string.
pub fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::Null => return Ok(None),
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse().map(Some).map_err(serde::de::Error::custom)
}
