//! Fetches a URL as a program in the sandbox would, so under its rules.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, try_unfold};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::header::{HOST, LOCATION, PROXY_AUTHORIZATION, USER_AGENT};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use reqwest::Url;
use sandbank_api::{Error, ErrorCode, Result, VERSION};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::route::{Claim, Hop, Route, Router, Target};
use crate::gateway::State;
use crate::inject::Site;
use crate::proxy;

const MAX_REDIRECTS: usize = 10;
const SILENCE: Duration = Duration::from_secs(60);

fn failed(cause: impl Display) -> Error {
    Error::new(ErrorCode::NotFound, cause.to_string())
}

pub async fn download(state: &State, url: &str) -> Result<BoxStream<'static, Result<Bytes>>> {
    let mut url = Url::parse(url).map_err(|error| Error::invalid(error.to_string()))?;
    for _ in 0..=MAX_REDIRECTS {
        let reply = timeout(SILENCE, get(state, &url)).await.map_err(failed)??;
        match reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection()) {
            Some(next) => {
                url = url.join(&String::from_utf8_lossy(next.as_bytes())).map_err(failed)?
            }
            None if reply.status().is_success() => {
                return Ok(try_unfold(reply.into_body(), next_piece).boxed());
            }
            None => return Err(failed(format_args!("the site answered {}", reply.status()))),
        }
    }
    Err(failed(format_args!("the site redirects more than {MAX_REDIRECTS} times")))
}

async fn next_piece(mut body: Incoming) -> Result<Option<(Bytes, Incoming)>> {
    let frame =
        timeout(SILENCE, body.frame()).await.map_err(failed)?.transpose().map_err(failed)?;
    Ok(frame.map(|frame| (frame.into_data().unwrap_or_default(), body)))
}

async fn routes(
    state: &State,
    host: &str,
    port: u16,
    is_plain: bool,
) -> Result<Vec<Route>, String> {
    let found = match host.parse::<Ipv4Addr>() {
        Ok(address) => Target::new(SocketAddrV4::new(address, port), Vec::new()),
        Err(_) if host.starts_with('[') => return Err("IPv6 is not carried".into()),
        Err(_) => Target::new(SocketAddrV4::new(proxy::stand_in(host), port), Vec::new()),
    };
    let router = Router { state, target: &found.map_err(|error| error.to_string())?, is_plain };
    if host.parse::<Ipv4Addr>().is_ok() {
        return router.find(&Claim::Nameless).await;
    }
    state.rules.borrow().judge_lookup(host).map_err(|reason| reason.to_string())?;
    router.by_name(&host.to_owned()).await
}

async fn get(state: &State, url: &Url) -> Result<Response<Incoming>> {
    let (Some(host), Some(port), "http" | "https") =
        (url.host_str(), url.port_or_known_default(), url.scheme())
    else {
        return Err(Error::invalid("only http and https URLs can be fetched"));
    };
    if !url.username().is_empty() {
        let message = "a URL cannot hold a login; fetch it in a RUN with a secret";
        return Err(Error::new(ErrorCode::Unsupported, message));
    }
    let (host, is_plain) = (host.trim_end_matches('.'), url.scheme() == "http");
    let refused = |reason| failed(format_args!("the network refuses {host}:{port}: {reason}"));
    let mut failure = failed("there is no route");
    for Route { hop, .. } in routes(state, host, port, is_plain).await.map_err(refused)? {
        let socket = match hop.dial().await {
            Ok(socket) => socket,
            Err(error) => {
                failure = failed(format_args!("cannot connect to {host}:{port}: {error}"));
                continue;
            }
        };
        let authority = url.port().map_or(host.into(), |port| format!("{host}:{port}"));
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut request = Request::get(format!("{}{query}", url.path()));
        if let Hop::Forward(proxy, ..) = &hop {
            request = request.uri(format!("http://{authority}{}{query}", url.path()));
            if let Some(credentials) = &proxy.credentials {
                request = request.header(PROXY_AUTHORIZATION, credentials);
            }
        }
        let request =
            request.header(HOST, authority).header(USER_AGENT, format!("sandbank/{VERSION}"));
        let request = request.body(Empty::new()).map_err(failed)?;
        if is_plain {
            return ask(socket, request).await;
        }
        let site = Site::connect(&state.host.trust, host, Vec::new(), socket).await;
        return ask(site.map_err(failed)?, request).await;
    }
    Err(failure)
}

async fn ask(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Empty<Bytes>>,
) -> Result<Response<Incoming>> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(failed)?;
    // It ends once the reply is read or dropped.
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(failed)
}
