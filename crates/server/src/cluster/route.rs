//! Brings a request to the node that can answer it. Bodies stream through in both directions.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::header::EXPECT;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandbank_api::limits::MAX_JSON_BYTES;
use sandbank_api::{Error, Result, is_sandbox_id, is_volume_id};
use sandbank_cluster::Member;
use sandbank_engine::{Owner, Presence};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::aim::{self, Aim, Subject};
use super::peers::ERRANDS;
use super::wire::Miss;
use super::{Cluster, unavailable};
use crate::connection::Peer;
use crate::inbound::join_when_upgraded;
use crate::keys::Caller;
use crate::native::Failure;
use crate::routes::Node;
use crate::{body, e2b};

const HOP_HEADER: &str = "sandbank-hop";
/// On a reply: the node that gave it.
const NODE_HEADER: &str = "sandbank-node";
/// Nodes that disagree for a moment must not pass a request round for ever.
const MAX_HOPS: u8 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAX_REMEMBERED_OWNERS: usize = 200_000;

/// What the first node knows of a request's client. Only a node is believed when it says this.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hop {
    pub count: u8,
    pub caller: Option<Caller>,
    pub address: IpAddr,
    pub is_secure: bool,
    /// With a question to all nodes, which each answers for itself alone: the asker's view.
    pub view: Option<String>,
}

/// A request on its way.
pub struct Journey {
    pub peer: Arc<Peer>,
    pub hop: Hop,
    deadline: Instant,
}

pub enum Stop {
    /// Nothing was done, and the client is told why.
    Refused(Error),
    /// The outcome is not known, so the client's connection is broken as the node's was.
    Broken(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Journey {
    pub fn owner(&self) -> Owner {
        self.hop.caller.as_ref().and_then(|caller| caller.owner.clone())
    }

    /// Waits a moment before another try, unless the request has waited long enough.
    pub async fn pause(&self, cause: Error) -> Result<()> {
        if Instant::now() > self.deadline {
            return Err(cause);
        }
        tokio::time::sleep(RETRY_PAUSE).await;
        Ok(())
    }

    pub async fn serve_here(&self, request: Request) -> Response {
        self.peer.app.serve(Arc::clone(&self.peer), request).await
    }
}

impl Cluster {
    /// An error breaks the connection.
    pub async fn dispatch(&self, mut peer: Arc<Peer>, mut request: Request) -> Result<Response> {
        let told = request.headers_mut().remove(HOP_HEADER).filter(|_| peer.is_node);
        let hop = match told {
            Some(json) => body::parse::<Hop>(json.as_bytes())?,
            None if peer.is_node && request.uri().path() == ERRANDS => {
                let errand = to_bytes(request.into_body(), MAX_JSON_BYTES)
                    .await
                    .map_err(std::io::Error::other)?;
                return Ok(Json(self.run_errand(body::parse(&errand)?).await).into_response());
            }
            None => {
                let caller = request.extensions().get().cloned();
                Hop {
                    count: 0,
                    caller,
                    address: peer.address,
                    is_secure: peer.is_secure,
                    view: None,
                }
            }
        };
        if peer.is_node {
            peer = Arc::new(peer.standing_for(hop.address, hop.is_secure));
            hop.caller
                .iter()
                .for_each(|caller| drop(request.extensions_mut().insert(caller.clone())));
        }
        // Long enough for a node that has just failed to be found lost.
        let deadline = Instant::now() + self.peers.membership.settings.lease * 2;
        let (journey, path) = (Journey { peer, hop, deadline }, request.uri().path().to_owned());
        let is_e2b = request.headers().contains_key("x-api-key")
            || request.headers().contains_key(e2b::traffic::ID_HEADER);
        let mut response = match self.route(&journey, request).await {
            Ok(response) => response,
            Err(Stop::Broken(error)) => return Err(error),
            Err(Stop::Refused(error)) => refusal(error, &path, is_e2b),
        };
        if let Ok(name) = HeaderValue::from_str(self.peers.node()) {
            response.headers_mut().entry(NODE_HEADER).or_insert(name);
        }
        Ok(response)
    }

    async fn route(&self, journey: &Journey, request: Request) -> Result<Response, Stop> {
        let Aim { node, subject, takes_token } = aim::of(&request, &journey.peer.app.table);
        if matches!(node, Node::This) {
            return Ok(journey.serve_here(request).await);
        }
        while !self.is_serving() {
            let error =
                unavailable(format!("the node {} has no lease; try another", self.peers.node()));
            self.peers.membership.term().ok_or_else(|| error.clone())?;
            journey.pause(error).await?;
        }
        if let Some(view) = &journey.hop.view {
            return Ok(self.answer_for_itself(journey, node, view, request).await?);
        }
        if journey.hop.caller.is_none() && !takes_token {
            return Ok(journey.serve_here(request).await);
        } else if let Some(subject) = subject {
            return self.send_to_owner(journey, subject, request).await;
        }
        match node {
            Node::OfSigner => self.send_to_signer(journey, request).await,
            Node::OfBuild => self.send_to_builder(journey, request).await,
            Node::OfOperation => Ok(self.find_operation(journey, request).await?),
            Node::ForNewSandbox => self.place(journey, false, request).await,
            Node::ForNewVolume => self.place(journey, true, request).await,
            Node::AllListing(listing) => Ok(self.list(journey, listing, request).await?),
            Node::AllRemoving => Ok(self.remove_everywhere(journey, request).await?),
            _ => Ok(journey.serve_here(request).await),
        }
    }

    /// If that node has gone, this one answers from the store.
    async fn send_to_builder(
        &self,
        journey: &Journey,
        mut request: Request,
    ) -> Result<Response, Stop> {
        let (path, membership) = (request.uri().path().to_owned(), &self.peers.membership);
        let is_its = |node: &str| e2b::control::runs_on(&path, node);
        let builder = || membership.members().into_iter().find(|member| is_its(&member.name));
        if !is_its(self.peers.node()) && builder().is_none() {
            membership.look().await?;
        }
        while let Some(member) = builder().filter(|_| !is_its(self.peers.node())) {
            match self.forward(journey, &member, request).await {
                Ok(response) => return Ok(response),
                Err(Miss::Broken(error)) => return Err(Stop::Broken(error)),
                Err(Miss::NotSent(unsent, error)) => {
                    request = *unsent;
                    journey.pause(error).await?;
                }
            }
        }
        Ok(journey.serve_here(request).await)
    }

    pub(super) async fn send_to_owner(
        &self,
        journey: &Journey,
        subject: Subject,
        mut request: Request,
    ) -> Result<Response, Stop> {
        let is_id = is_sandbox_id(&subject.name) || is_volume_id(&subject.name);
        let key = (journey.owner().filter(|_| !is_id), subject);
        loop {
            let Some(member) = self.owner_of(journey, &key).await? else {
                return Ok(journey.serve_here(request).await);
            };
            match self.forward(journey, &member, request).await {
                Ok(response) => {
                    let node =
                        response.headers().get(NODE_HEADER).and_then(|name| name.to_str().ok());
                    let mut owners = self.owners.lock();
                    if owners.len() >= MAX_REMEMBERED_OWNERS {
                        owners.clear();
                    }
                    owners.insert(key, node.unwrap_or_default().to_owned());
                    return Ok(response);
                }
                Err(Miss::Broken(error)) => return Err(Stop::Broken(error)),
                Err(Miss::NotSent(unsent, error)) => {
                    self.owners.lock().remove(&key);
                    request = *unsent;
                    journey.pause(error).await?;
                }
            }
        }
    }

    /// `None` if this node is to answer: it has the subject, has just taken it, or nobody has it.
    async fn owner_of(
        &self,
        journey: &Journey,
        key: &(Owner, Subject),
    ) -> Result<Option<Arc<Member>>> {
        let ((owner, Subject { is_volume, name }), membership) = (key, &self.peers.membership);
        let moving = || unavailable(format!("{name} is moving to another node; try again"));
        loop {
            match self.engine.presence(*is_volume, owner, name) {
                Some(Presence::Here) => return Ok(None),
                Some(Presence::Leaving) => {
                    journey.pause(moving()).await?;
                    continue;
                }
                Some(Presence::Disowned) | None => {}
            }
            // A request that was sent here by mistake is not passed on by another guess.
            let guess = self.owners.lock().get(key).filter(|_| journey.hop.count == 0).cloned();
            // Nor is a draining node guessed at: it may close the connection as the request comes.
            let guess = guess.and_then(|node| membership.member(&node));
            if let Some(member) = guess.filter(|member| member.advert.is_open) {
                return Ok(Some(member));
            }
            let found = self.engine.locate(*is_volume, owner, name).await?;
            let Some(found) = found.filter(|found| !found.is_deleted()) else { return Ok(None) };
            if self.is_vacant(&found) {
                membership.look().await?;
            }
            let node = found.node().unwrap_or_default();
            if let Some(member) = membership.member(node) {
                return Ok(Some(member));
            } else if !self.may_take(&found) {
                return Err(unavailable(format!(
                    "{name} is on the node {node}, which is away; volumes do not move"
                )));
            }
            let is_ours = self.is_ready() && (journey.hop.count > 0 || node == self.peers.node());
            match self.heir_of(&found.id).filter(|_| !is_ours) {
                Some(heir) => return Ok(Some(heir)),
                None if self.is_ready() => self.adopt(found).await?,
                None => return Err(unavailable(format!("no node is there to take {name}"))),
            }
            if self.engine.presence(*is_volume, owner, name).is_none() {
                journey.pause(moving()).await?;
            }
        }
    }

    pub(super) async fn forward(
        &self,
        journey: &Journey,
        member: &Member,
        request: Request,
    ) -> Result<Response, Miss> {
        if journey.hop.count >= MAX_HOPS {
            return Err(Miss::NotSent(
                request.into(),
                unavailable("the nodes disagree on who is to answer".into()),
            ));
        }
        let client = request.extensions().get::<OnUpgrade>().cloned();
        let mut response = self
            .send_hop(member, Hop { count: journey.hop.count + 1, ..journey.hop.clone() }, request)
            .await?;
        if let Some(client) =
            client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            let inside = hyper::upgrade::on(&mut response).await;
            let inside = inside.map_err(|error| Miss::Broken(unavailable(error.to_string())))?;
            join_when_upgraded(&journey.peer, client, TokioIo::new(inside));
        }
        Ok(response)
    }

    pub(super) async fn send_hop(
        &self,
        member: &Member,
        hop: Hop,
        mut request: Request,
    ) -> Result<Response, Miss> {
        // This node has answered it.
        request.headers_mut().remove(EXPECT);
        request.headers_mut().extend(
            HeaderValue::try_from(json!(hop).to_string())
                .map(|json| (axum::http::HeaderName::from_static(HOP_HEADER), json)),
        );
        self.peers.wire.send(member, request).await.map_err(|mut miss| {
            if let Miss::NotSent(request, _) = &mut miss {
                request.headers_mut().remove(HOP_HEADER);
            }
            miss
        })
    }
}

/// In the form that the request's door has.
fn refusal(error: Error, path: &str, is_e2b: bool) -> Response {
    match path {
        _ if path.starts_with("/vercel/") => crate::vercel::Failure::from(error).into_response(),
        _ if is_e2b => e2b::Failure::from(error).into_response(),
        _ => Failure(error).into_response(),
    }
}
