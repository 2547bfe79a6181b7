//! Sends a folder without its credentials.

use std::collections::{HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use sandbank_api::{FolderCopy, RawPath, Result, SentFolder, TransferReport};
use sandbank_archive::Exclude;
use sandbank_client::sent::{Delivery, LocalFolder, Stamp};
use sandbank_client::{Client, Control};
use sandbank_manifest::CredentialScreen;

use super::Folder;
use crate::progress::{tell_skipped, tell_withheld};
use crate::stdio::{note, printable};

/// So that the request stays small. More are taken for removed, which harms nothing on the host.
const MAX_UNSENT: usize = 50_000;

/// A folder as the server now has it.
pub struct Sent {
    /// With no link.
    pub copy: FolderCopy,
    /// From before the files were read.
    pub stamps: HashMap<Vec<u8>, Stamp>,
    /// The files with credentials that it lacks, whole or in part.
    pub withheld: HashSet<RawPath>,
    pub excluded: HashSet<RawPath>,
    /// Some of `withheld` were not there at the last send.
    has_new_credentials: bool,
    report: TransferReport,
    screen: Option<Arc<CredentialScreen>>,
}

impl Sent {
    /// For a sandbox that has the folder already.
    pub fn update(&self) -> FolderCopy {
        let unsent = self.withheld.iter().chain(&self.excluded).take(MAX_UNSENT).cloned().collect();
        FolderCopy { unsent, ..self.copy.clone() }
    }

    pub fn tell_left_out(&self) {
        tell_skipped(&self.report);
        self.screen.iter().for_each(|screen| tell_withheld(screen));
    }

    pub fn tell_newly_withheld(&self) {
        self.screen.iter().filter(|_| self.has_new_credentials).for_each(|it| tell_withheld(it));
    }
}

impl Folder {
    /// `top` is the open folder.
    pub fn send(&self, client: &Client, top: BorrowedFd, control: &Control) -> Result<Sent> {
        let screen = CredentialScreen::new(&self.local, &self.include)?;
        let exclude = Exclude::new(&self.exclude)?;
        let local = LocalFolder {
            path: &self.local,
            top,
            rules: &self.exclude,
            is_excluded: &|path, is_folder| exclude.matches(path, is_folder),
            screen: Some(screen.clone()),
        };
        let delivery = client.send_changes(&local, control)?;
        if let Some(error) = &delivery.cache_failure {
            let cause = printable(&error.to_string());
            note(format_args!("the next copy will be whole, since no cache can be saved: {cause}"));
        }
        Ok(self.sent(delivery, Some(screen)))
    }

    /// Sends the one file `name` of the folder `top`, as it is and whole.
    pub fn send_file(
        &self,
        client: &Client,
        top: BorrowedFd,
        name: &RawPath,
        control: &Control,
    ) -> Result<Sent> {
        let mut sent = self.sent(client.send_one_file(top, name, control)?, None);
        sent.copy.file = Some(name.clone());
        Ok(sent)
    }

    fn sent(&self, delivery: Delivery, screen: Option<Arc<CredentialScreen>>) -> Sent {
        let withheld: HashSet<_> =
            screen.iter().flat_map(|it| it.withheld()).map(|(path, _)| path).collect();
        let has_new_credentials = !withheld.iter().all(|path| delivery.had(path));
        let Delivery { sent: SentFolder { snapshot, mut report }, scan, .. } = delivery;
        scan.excluded.iter().for_each(|path| report.skip(path.clone(), "excluded"));
        Sent {
            copy: FolderCopy { snapshot, path: self.remote.absolute(), ..FolderCopy::default() },
            stamps: scan.stamps,
            withheld,
            excluded: scan.excluded.into_iter().collect(),
            has_new_credentials,
            report,
            screen,
        }
    }
}
