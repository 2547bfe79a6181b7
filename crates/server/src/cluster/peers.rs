//! Joining a cluster, and the calls that nodes make of each other.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use futures_util::future::join_all;
use sandbank_api::limits::MAX_JSON_BYTES;
use sandbank_api::{Context, Error, ErrorCode, Result, random_hex};
use sandbank_cluster::{Advert, Member, Membership, SharedSecret};
use sandbank_engine::Node;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::wire::{Miss, Wire};
use crate::{body, config};

const FOLDER_ID_FILE: &str = "folder-id";
pub const ERRANDS: &str = "/nodes/errands";

pub struct Peers {
    pub membership: Arc<Membership>,
    pub secret: SharedSecret,
    pub wire: Wire,
    pub listener: TcpListener,
    pub address: String,
    pub has_new_folder: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Errand {
    /// The nodes or the tenants have changed.
    Refresh,
    Adopt {
        sandbox: String,
    },
    ClearOut {
        tenant: String,
    },
}

fn folder_id(data_dir: &Path) -> Result<String> {
    let path = data_dir.join(FOLDER_ID_FILE);
    match std::fs::read_to_string(&path) {
        Ok(id) if id.len() == 16 => Ok(id),
        _ => Ok(random_hex(8))
            .and_then(|id| std::fs::write(&path, &id).during(FOLDER_ID_FILE).map(|()| id)),
    }
}

async fn bind(config: &config::Cluster) -> Result<(TcpListener, String)> {
    let listener = TcpListener::bind(config.listen()).await;
    let listener =
        listener.during(format_args!("cannot listen for nodes on {:?}", config.listen()))?;
    let bound = listener.local_addr()?;
    let address = match config.host() {
        Some(host) => match host.parse() {
            Ok(ip) => SocketAddr::new(ip, bound.port()).to_string(),
            Err(_) => format!("{host}:{}", bound.port()),
        },
        None if bound.ip().is_unspecified() => {
            return Err(Error::invalid(
                "set `cluster.host` or SANDBANK_NODE_HOST to this node's address",
            ));
        }
        None => bound.to_string(),
    };
    Ok((listener, address))
}

impl Peers {
    /// Returns once the node has its lease, which it renews from then on. While the API server is
    /// away it waits.
    pub async fn join(config: &config::Cluster, data_dir: &Path) -> Result<(Arc<Self>, Node)> {
        let has_new_folder = !data_dir.join(FOLDER_ID_FILE).exists();
        let settings = config.settings(folder_id(data_dir)?)?;
        let (listener, address) = bind(config).await?;
        let (membership, secret) = sandbank_cluster::connect(settings).await?;
        membership.advertise(Advert { address: address.clone(), ..Advert::default() });
        let common = loop {
            let attempt = async {
                let common = secret.read().await?;
                membership.look().await?;
                membership.renew().await.map(|()| common)
            };
            match attempt.await {
                Err(error) if matches!(error.code, ErrorCode::Busy | ErrorCode::Unavailable) => {
                    tracing::warn!(%error, "cannot join the cluster yet");
                    tokio::time::sleep(membership.period()).await;
                }
                joined => break joined.during("cannot join the cluster")?,
            }
        };
        let membership = Arc::new(membership);
        let (renewed, asked) = (Arc::clone(&membership), Arc::clone(&membership));
        tokio::spawn(async move { renewed.keep_up().await });
        let wire = Wire::new(&common.secret);
        let node = Node {
            name: membership.settings.node.clone(),
            secret: common.secret,
            has_lease: Arc::new(move || asked.term().is_some()),
            snapshot_interval: config.snapshot_interval(),
        };
        Ok((Arc::new(Self { membership, secret, wire, listener, address, has_new_folder }), node))
    }

    pub fn node(&self) -> &str {
        &self.membership.settings.node
    }

    pub async fn ask(&self, member: &Member, errand: &Errand) -> Result<()> {
        let json = serde_json::to_vec(errand).map_err(std::io::Error::from)?;
        let request =
            Request::post(ERRANDS).body(Body::from(json)).map_err(std::io::Error::other)?;
        let reply = self.wire.send(member, request).await;
        let reply = reply.map_err(|(Miss::NotSent(_, error) | Miss::Broken(error))| error)?;
        let bytes =
            to_bytes(reply.into_body(), MAX_JSON_BYTES).await.map_err(std::io::Error::other)?;
        body::parse::<Result<()>>(&bytes)?
    }

    /// Gives the first failure, once all have answered.
    pub async fn ask_all(&self, errand: &Errand) -> Result<()> {
        let members = self.membership.members();
        join_all(members.iter().map(|member| self.ask(member, errand))).await.into_iter().collect()
    }

    /// Whoever misses this finds out at its next look.
    pub async fn spread_news(&self) {
        let _ =
            tokio::time::timeout(self.membership.period(), self.ask_all(&Errand::Refresh)).await;
    }
}
