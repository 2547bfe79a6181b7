//! Raw bytes between a client and a sandbox, after a `101 Switching Protocols`.

use std::sync::Arc;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};

use crate::connection::Peer;

const BUFFER_BYTES: usize = 64 * 1024;

/// Each direction ends by itself, so a half-close is carried through.
pub fn join_when_upgraded<S>(peer: &Arc<Peer>, client: OnUpgrade, mut inside: S)
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    peer.carry_on(async move {
        let Ok(client) = client.await else { return };
        let client = &mut TokioIo::new(client);
        let _ =
            copy_bidirectional_with_sizes(client, &mut inside, BUFFER_BYTES, BUFFER_BYTES).await;
    });
}
