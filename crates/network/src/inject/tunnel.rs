//! Carries what is not HTTP, or no longer is. Nothing is put in, but the site is still scrubbed.

use std::io;
use std::pin::pin;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, split};

use super::scrub::{Scrubber, Swaps};
use super::websocket::Frames;

const PIECE: usize = 32 << 10;

pub async fn carry(
    sandbox: impl AsyncRead + AsyncWrite,
    site: impl AsyncRead + AsyncWrite,
    swaps: Swaps,
    is_websocket: bool,
) -> io::Result<()> {
    let ((mut from_sandbox, mut to_sandbox), (mut from_site, mut to_site)) =
        (split(sandbox), split(site));
    let mut frames = (is_websocket && !swaps.0.is_empty()).then(|| Frames::new(swaps.clone()));
    let mut scrubber = Scrubber::new(swaps);
    let outward = async {
        // A failure to write ends nothing yet: the site may have said why it went.
        let _ = copy(&mut from_sandbox, &mut to_site).await;
        let _ = to_site.shutdown().await;
    };
    let mut inward = pin!(async {
        let mut buffer = BytesMut::with_capacity(PIECE);
        while from_site.read_buf(&mut buffer).await? > 0 {
            let piece = buffer.split().freeze();
            let piece = match &mut frames {
                Some(frames) => frames.push(&piece)?,
                None => scrubber.push(piece),
            };
            to_sandbox.write_all(&piece).await?;
            to_sandbox.flush().await?;
            buffer.reserve(PIECE);
        }
        to_sandbox.write_all(&scrubber.finish()).await?;
        to_sandbox.shutdown().await
    });
    tokio::select! {
        outcome = &mut inward => outcome,
        () = outward => inward.await,
    }
}
