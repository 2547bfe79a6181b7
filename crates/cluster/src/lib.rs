//! The nodes of a cluster, as Kubernetes knows them. It knows no sandboxes.
//!
//! Each node holds a Lease, and all share one Secret. The API server orders every change to them,
//! so there is no consensus here.

mod leases;
mod secret;

use std::time::Duration;

use sandbank_api::{Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

pub use leases::Membership;
pub use secret::{Common, SharedSecret};

#[derive(Clone, Debug)]
pub struct Settings {
    /// The cluster's, which its Secret has and its Leases start with.
    pub name: String,
    pub node: String,
    /// The same for each run on one data folder, and for no other.
    pub folder_id: String,
    /// The default is the pod's own, or the kubeconfig's.
    pub namespace: Option<String>,
    pub lease: Duration,
}

/// What a node tells the others with each renewal. A field added later needs a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Advert {
    /// Where other nodes reach it.
    pub address: String,
    /// It is neither starting nor draining.
    pub is_open: bool,
    pub sandboxes: usize,
    /// How many more it would take.
    pub room: usize,
    /// Images and snapshots.
    pub cached: Vec<String>,
}

/// Another node, for as long as it holds its lease without a break.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    /// Differs each time that it joins.
    pub term: String,
    pub advert: Advert,
    pub gone: CancellationToken,
}

/// Uses `KUBECONFIG`, or else the pod's service account. It makes no request.
pub async fn connect(settings: Settings) -> Result<(Membership, SharedSecret)> {
    // It fails only if a provider is there already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let unusable =
        |cause: String| Error::invalid(format!("cannot find the Kubernetes API: {cause}"));
    let config = kube::Config::infer().await.map_err(|error| unusable(error.to_string()))?;
    let namespace = settings.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
    let client = kube::Client::try_from(config).map_err(|error| unusable(error.to_string()))?;
    let secret = SharedSecret::new(kube::Api::namespaced(client.clone(), &namespace), &settings);
    Ok((Membership::new(kube::Api::namespaced(client, &namespace), settings), secret))
}

/// Makes one request. `Busy` means that the object had changed.
async fn ask<T>(lease: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let (code, cause) = match tokio::time::timeout(lease / 3, request).await {
        Ok(Ok(reply)) => return Ok(reply),
        Ok(Err(kube::Error::Api(status))) => match status.code {
            409 => (ErrorCode::Busy, status.message),
            401 | 403 => (ErrorCode::PermissionDenied, status.message),
            400 | 404 | 422 => (ErrorCode::InvalidArgument, status.message),
            _ => (ErrorCode::Unavailable, status.message),
        },
        Ok(Err(error)) => (ErrorCode::Unavailable, error.to_string()),
        Err(_) => (ErrorCode::Unavailable, "it does not answer".into()),
    };
    Err(Error::new(code, format!("the Kubernetes API: {cause}")))
}
