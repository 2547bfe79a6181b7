//! Questions about a path and what is below it.

use std::sync::Arc;

use sandbank_api::{FingerprintFolder, RawPath, RealPath, Result};
use sandbank_guest::protocol::Request;

use crate::stream::GuestStream;
use crate::{Cancel, Sandbox, unless_cancelled};

impl Sandbox {
    pub async fn real_path(self: &Arc<Self>, request: RealPath) -> Result<RawPath> {
        self.live().await?.link.call(Request::RealPath(self.anchored(request))).await
    }

    pub async fn fingerprint(
        self: &Arc<Self>,
        request: FingerprintFolder,
        cancel: &Cancel,
    ) -> Result<String> {
        let live = self.live().await?;
        let mut stream =
            GuestStream::open(&live, Request::Fingerprint(self.anchored(request))).await?;
        let done = async {
            stream.hung_up().await;
            Ok(())
        };
        let waited = unless_cancelled(cancel, done).await;
        waited.and(stream.finish().await)
    }
}
