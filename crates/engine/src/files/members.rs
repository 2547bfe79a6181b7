//! A tar as it arrives, member by member, for callers that write each file by itself.

use std::io::Read;
use std::task::{Poll, ready};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::poll_fn;
use sandbank_api::{Error, ErrorCode, RawPath, Result, TransferReport};
use sandbank_archive::stream::{Kind, Member, Receiver, Remarks, read_tar, shown};

use crate::outlet::{Inlet, Outlet, PIECE_BYTES, outflow};
use crate::{Cancel, Outflow, Source};

/// The files and folders of a tar (plain, gzip or zstd). Any other member is an error.
pub struct TarMembers {
    pieces: Outflow<Piece>,
    /// The member whose header ended the last one's content.
    upcoming: Option<TarMember>,
}

pub struct TarMember {
    /// Relative, with no `..`.
    pub path: RawPath,
    pub is_folder: bool,
    pub mode: u32,
}

enum Piece {
    Start(TarMember),
    Content(Bytes),
}

impl TarMembers {
    pub async fn open(source: impl Source + 'static, cancel: &Cancel) -> Result<Self> {
        let mut inlet = Inlet::new(source, cancel.clone());
        let pieces = outflow(cancel.clone(), move |mut outlet| {
            let stop = move || outlet.is_stopped();
            match read_tar(&mut inlet, &mut outlet, &stop)?.skipped.first() {
                Some(skipped) => Err(unwritable(&skipped.path, &skipped.reason)),
                None => Ok(()),
            }
        });
        Ok(Self { pieces: pieces.await?.fuse().boxed(), upcoming: None })
    }

    pub async fn next(&mut self) -> Result<Option<TarMember>> {
        while self.content().next().await.transpose()?.is_some() {}
        Ok(self.upcoming.take())
    }

    /// The bytes of the member that [`Self::next`] gave. They end well only once the next header,
    /// or the archive's end and its checksum, show that the sender did not give up on them.
    pub fn content(&mut self) -> impl Source {
        poll_fn(|context| {
            if self.upcoming.is_some() {
                return Poll::Ready(None);
            }
            Poll::Ready(match ready!(self.pieces.poll_next_unpin(context)) {
                Some(Ok(Piece::Content(bytes))) => Some(Ok(bytes)),
                Some(Ok(Piece::Start(member))) => {
                    self.upcoming = Some(member);
                    None
                }
                Some(Err(error)) => Some(Err(error)),
                None => None,
            })
        })
    }
}

fn unwritable(path: &RawPath, what: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("cannot write the archive's {path}: {what}"))
}

impl Receiver for &Outlet<Piece> {
    /// The writes are the user's own, so the kernel decides.
    fn keeps_privileges(&self) -> bool {
        true
    }

    fn receive(
        &mut self,
        member: Member,
        _: Remarks,
        content: &mut dyn Read,
        _: &mut TransferReport,
    ) -> Result<()> {
        let path = shown(&member.path);
        let mut left = match &member.kind {
            Kind::File(layout) if layout.sparse.is_none() => layout.size,
            Kind::Folder => 0,
            _ => return Err(unwritable(&path, "only plain files and folders are taken here")),
        };
        let (is_folder, mode) = (matches!(member.kind, Kind::Folder), member.attributes.mode);
        self.send(Piece::Start(TarMember { path, is_folder, mode }))?;
        while left > 0 {
            let mut piece = vec![0; left.min(PIECE_BYTES as u64) as usize];
            content.read_exact(&mut piece)?;
            left -= piece.len() as u64;
            self.send(Piece::Content(piece.into()))?;
        }
        Ok(())
    }
}
