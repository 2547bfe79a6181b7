//! Sends a request on to a port, and its reply back. Bodies stream through in both directions.

use std::sync::{Arc, Weak};

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri, Version};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use sandbank_api::{Error, ErrorCode, Result, SandboxState};
use sandbank_engine::Sandbox;
use tokio_util::either::Either;

use super::{Manner, Target, headers, inner_tls, join_when_upgraded};
use crate::connection::Peer;

/// A connection into a sandbox, kept for as long as the client keeps its own.
pub struct Upstream {
    sandbox: Weak<Sandbox>,
    port: u16,
    sender: SendRequest<Body>,
}

pub async fn forward(target: &Target, peer: &Arc<Peer>, mut request: Request) -> Result<Response> {
    if request.method() == Method::CONNECT {
        return Err(Error::invalid("a port does not take CONNECT; use `sandbank forward`"));
    }
    let client = headers::upgrade_of(request.headers()).map(|_| hyper::upgrade::on(&mut request));
    let origins = headers::rewrite_request(&mut request, peer, target.port);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;

    let mut response = exchange(target, peer, request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let client = client.ok_or_else(|| broken(target, "it changed protocol unasked"))?;
        let inside = hyper::upgrade::on(&mut response).await;
        let inside = inside.map_err(|error| broken(target, error))?;
        join_when_upgraded(peer, client, TokioIo::new(inside));
    }
    headers::rewrite_response(response.headers_mut(), origins);
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

/// A kept connection may close just as it is used, so only a request that can be sent again tries it.
async fn exchange(
    target: &Target,
    peer: &Arc<Peer>,
    request: Request,
) -> Result<Response<Incoming>> {
    let can_repeat = request.method().is_safe() && request.body().is_end_stream();
    let kept = peer.upstream.lock().take().filter(|kept| can_repeat && kept.leads_to(target));
    if let Some(kept) = kept {
        let mut copy = Request::new(Body::empty());
        (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
        *copy.headers_mut() = request.headers().clone();
        if let Ok(response) = kept.send(peer, copy).await {
            return Ok(response);
        }
    }
    let is_secure = request.extensions().get().is_some_and(|manner: &Manner| manner.is_secure);
    let fresh = Upstream::open(target, is_secure).await?;
    fresh.send(peer, request).await.map_err(|error| broken(target, error))
}

impl Upstream {
    async fn open(target: &Target, is_secure: bool) -> Result<Self> {
        let stream = target.sandbox.connect_port(target.port).await?;
        let stream = match is_secure {
            true => {
                Either::Left(inner_tls::connect(stream).await.map_err(|why| broken(target, why))?)
            }
            false => Either::Right(stream),
        };
        // Hand-written servers often match names in this case alone.
        let handshake = Builder::new().title_case_headers(true).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(|error| broken(target, error))?;
        // It ends once the sender and the reply's body have been dropped.
        tokio::spawn(connection.with_upgrades());
        Ok(Self { sandbox: Arc::downgrade(&target.sandbox), port: target.port, sender })
    }

    /// A paused sandbox would take the request and never answer.
    fn leads_to(&self, target: &Target) -> bool {
        self.sandbox.as_ptr() == Arc::as_ptr(&target.sandbox)
            && self.port == target.port
            && self.sender.is_ready()
            && target.sandbox.info().state == SandboxState::Running
    }

    async fn send(
        mut self,
        peer: &Arc<Peer>,
        request: Request,
    ) -> hyper::Result<Response<Incoming>> {
        let response = self.sender.send_request(request).await?;
        *peer.upstream.lock() = Some(self);
        Ok(response)
    }
}

fn broken(target: &Target, cause: impl std::fmt::Display) -> Error {
    let message = format!("port {} in the sandbox gave no HTTP reply: {cause}", target.port);
    Error::new(ErrorCode::Unavailable, message)
}
