//! The TLS connection to a site.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustls::pki_types::ServerName;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::trust::Trust;
use crate::limits;

/// rustls alone would make a system call for each 4 KiB.
const READ_BUFFER: usize = 128 << 10;

pub struct Site {
    stream: TlsStream<BufReader<TcpStream>>,
    /// Met after some data, which goes first.
    error: Option<io::Error>,
}

impl Site {
    /// Verifies that the far end is `host`.
    pub async fn connect(
        trust: &Trust,
        host: &str,
        protocols: Vec<Vec<u8>>,
        socket: TcpStream,
    ) -> io::Result<Self> {
        let mut config = trust.client_config().map_err(io::Error::other)?;
        config.alpn_protocols = protocols;
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let socket = BufReader::with_capacity(READ_BUFFER, socket);
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, socket);
        Ok(Self { stream: timeout(limits::CONNECT_TIME, handshake).await??, error: None })
    }

    /// What ALPN settled on.
    pub fn protocol(&self) -> Option<Vec<u8>> {
        self.stream.get_ref().1.alpn_protocol().map(<[u8]>::to_vec)
    }

    /// Waits for the site to say something, or to leave.
    pub async fn speaks(&mut self) {
        self.error = self.stream.fill_buf().await.err();
    }
}

impl AsyncRead for Site {
    /// Takes all the records that have arrived, so that a download moves in large pieces.
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), buffer.filled().len());
        while this.error.is_none() && buffer.remaining() > 0 {
            let before = buffer.filled().len();
            match Pin::new(&mut this.stream).poll_read(context, buffer) {
                Poll::Ready(Ok(())) if buffer.filled().len() > before => {}
                Poll::Ready(Err(error)) => this.error = Some(error),
                Poll::Pending if before == start => return Poll::Pending,
                _ => break,
            }
        }
        // Many sites close without TLS's goodbye, and clients accept that. HTTP's own framing
        // still shows a reply that was cut short.
        let error = this.error.take_if(|_| buffer.filled().len() == start);
        Poll::Ready(
            error.filter(|it| it.kind() != io::ErrorKind::UnexpectedEof).map_or(Ok(()), Err),
        )
    }
}

impl AsyncWrite for Site {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
