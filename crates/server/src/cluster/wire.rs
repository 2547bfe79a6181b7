//! Connections between nodes. Each end first proves that it knows the cluster's secret.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::Version;
use axum::response::Response;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sandbank_api::limits::IDLE_CONNECTION;
use sandbank_api::{Error, ErrorCode, Secret, random_hex};
use sandbank_cluster::Member;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::listen::tune;

const GREETING_LIMIT: Duration = Duration::from_secs(2);
const MAX_IDLE: usize = 64;

type Idle = HashMap<String, Vec<(SendRequest<Body>, Instant)>>;

pub struct Wire {
    key: [u8; 32],
    /// By the term of the node at the other end.
    idle: Arc<Mutex<Idle>>,
}

pub enum Miss {
    /// Nothing of it went out.
    NotSent(Box<Request>, Error),
    /// The node may have acted on it.
    Broken(Error),
}

fn failure(member: &Member, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("cannot reach the node {}: {cause}", member.name))
}

async fn receive(stream: &mut TcpStream) -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

impl Wire {
    pub fn new(secret: &Secret) -> Self {
        Self {
            key: blake3::derive_key("sandbank nodes", secret.expose().as_bytes()),
            idle: Arc::default(),
        }
    }

    /// `called` is the name of the node that accepted, so that no other can answer at its address.
    async fn greet(&self, stream: &mut TcpStream, called: &str, is_caller: bool) -> io::Result<()> {
        tune(stream)?;
        let own = random_hex(16);
        stream.write_all(own.as_bytes()).await?;
        let other = receive(stream).await?;
        let proof = |by_caller: bool, of: &[u8], to: &[u8]| {
            blake3::keyed_hash(
                &self.key,
                &[&[u8::from(by_caller)], of, to, called.as_bytes()].concat(),
            )
        };
        stream.write_all(proof(is_caller, own.as_bytes(), &other).as_bytes()).await?;
        match proof(!is_caller, &other, own.as_bytes()) == receive(stream).await? {
            true => Ok(()),
            false => Err(io::Error::other("it does not know the cluster's secret")),
        }
    }

    pub async fn admit(&self, mut stream: TcpStream, own_name: &str) -> Option<TcpStream> {
        let greeted =
            timeout(GREETING_LIMIT, self.greet(&mut stream, own_name, false)).await.ok()?;
        greeted
            .inspect_err(|error| tracing::warn!(%error, "refused a caller on the nodes' port"))
            .ok()?;
        Some(stream)
    }

    async fn open(&self, member: &Member) -> io::Result<SendRequest<Body>> {
        let mut stream = TcpStream::connect(&member.advert.address).await?;
        self.greet(&mut stream, &member.name, true).await?;
        let (sender, connection) =
            handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        // A node that is cut off closes nothing, so its connections end with its lease.
        tokio::spawn(member.gone.clone().run_until_cancelled_owned(connection.with_upgrades()));
        Ok(sender)
    }

    fn take_idle(&self, member: &Member) -> Option<SendRequest<Body>> {
        let mut idle = self.idle.lock();
        idle.retain(|_, kept| {
            kept.retain(|(sender, since)| {
                !sender.is_closed() && since.elapsed() < IDLE_CONNECTION / 2
            });
            !kept.is_empty()
        });
        Some(idle.get_mut(&member.term)?.pop()?.0)
    }

    pub async fn send(&self, member: &Member, mut request: Request) -> Result<Response, Miss> {
        *request.version_mut() = Version::HTTP_11;
        let opened = match self.take_idle(member) {
            Some(sender) => Ok(sender),
            None => timeout(GREETING_LIMIT, self.open(member))
                .await
                .unwrap_or_else(|late| Err(late.into())),
        };
        let mut sender = match opened {
            Ok(sender) => sender,
            Err(error) => return Err(Miss::NotSent(request.into(), failure(member, error))),
        };
        let response = sender.try_send_request(request).await.map_err(|mut error| {
            let (request, error) = (error.take_message(), failure(member, error.into_error()));
            match request {
                Some(request) => Miss::NotSent(request.into(), error),
                None => Miss::Broken(error),
            }
        })?;
        let (idle, term) = (Arc::clone(&self.idle), member.term.clone());
        tokio::spawn(async move {
            if sender.ready().await.is_ok() {
                let mut idle = idle.lock();
                let kept = idle.entry(term).or_default();
                kept.extend((kept.len() < MAX_IDLE).then(|| (sender, Instant::now())));
            }
        });
        Ok(response.map(Body::new))
    }
}
