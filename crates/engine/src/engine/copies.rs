//! Folders that clients send, and sandboxes that start with them.
//!
//! A sent folder belongs to no sandbox and is only a cache. Whatever a sandbox needs of one is in a
//! snapshot of its own, which names the folder so that a purge finds the cache too.

use std::collections::BTreeMap;

use sandbank_api::{
    Error, ErrorCode, FolderCopy, RawPath, Result, SendFolder, SentFolder, SnapshotInfo, now_ms,
    random_hex,
};
use sandbank_history::copies::{Placement, give, other_owner, place, real_path, receive};
use sandbank_history::{Stop, View};
use sandbank_store::{Label, Root, Snapshot, Writer, new_snapshot_id};

use super::Engine;
use crate::outlet::{Inlet, on_own_thread};
use crate::record::{Link, Record};
use crate::services::{HOST_IMAGE, OpenImage, Services};
use crate::settings::settings_to_keep;
use crate::tenant::Viewer;
use crate::{Cancel, Source};

/// In a snapshot's metadata: an id for each folder, which all versions of that folder share.
const FOLDERS: &str = "sandbank.folders";
/// In that of a sent folder: the text by which a door finds it again.
const LABEL: &str = "sandbank.label";
/// In that of a snapshot from which a sandbox started: where the folders are.
const PLACES: &str = "sandbank.places";
/// In that of a held snapshot: the others that a sandbox's links need.
const PINS: &str = "sandbank.pins";
/// An unchanged folder keeps its snapshot, but not so long that it might expire.
const REUSE_WITHIN_MS: u64 = 600_000;
const MAX_COPIES: usize = 256;

pub fn is_sent_folder(info: &SnapshotInfo) -> bool {
    info.automatic && info.sandbox.is_none() && info.metadata.contains_key(FOLDERS)
}

pub fn folders_of(info: &SnapshotInfo) -> impl Iterator<Item = String> {
    info.metadata.get(FOLDERS).into_iter().flat_map(|ids| ids.split(' ').map(String::from))
}

pub fn pinned_by(info: &SnapshotInfo) -> impl Iterator<Item = String> {
    info.metadata.get(PINS).into_iter().flat_map(|ids| ids.split(' ').map(String::from))
}

pub fn find_sent(services: &Services, viewer: &Viewer, id: &str) -> Result<Snapshot> {
    let found = services.history.find(viewer, id)?;
    match is_sent_folder(&found.info) {
        true => Ok(found),
        false => Err(Error::invalid(format!("{id} is not a sent folder"))),
    }
}

/// Got after the writer's lease, so that no collection takes what the writer refers to.
fn require_whole(writer: &Writer, snapshot: &Snapshot) -> Result<()> {
    let message = || format!("the store no longer has all of {}", snapshot.info.id);
    writer
        .has_all_of(snapshot)?
        .then_some(())
        .ok_or_else(|| Error::new(ErrorCode::NotFound, message()))
}

/// Makes automatic snapshots of one sandbox out of others. Its calls block.
pub(super) struct Trees<'a> {
    services: &'a Services,
    pub record: &'a Record,
    pub stop: Stop<'a>,
    image: OpenImage,
    metadata: BTreeMap<String, String>,
    /// All that it has read, and so all that a new tree can refer to.
    sources: Vec<Snapshot>,
}

impl<'a> Trees<'a> {
    pub fn new(services: &'a Services, record: &'a Record, stop: Stop<'a>) -> Result<Self> {
        let image = services.history.image(&services.jail, &services.image_of(record)?)?;
        Ok(Self { services, record, stop, image, metadata: BTreeMap::new(), sources: Vec::new() })
    }

    pub fn find(&mut self, id: &str) -> Result<Snapshot> {
        let found = match self.record.base.as_ref().filter(|base| base.info.id == id) {
            Some(base) => base.into(),
            None => self.services.history.find(&Viewer::Of(self.record.tenant.clone()), id)?,
        };
        self.services.image_of(self.record)?.require_carries(&found.info)?;
        self.sources.push(found.clone());
        Ok(found)
    }

    pub fn view(&self, snapshot: &Snapshot) -> View {
        self.image.under(snapshot)
    }

    pub fn placement<'c>(
        &mut self,
        onto: &View,
        copy: &'c FolderCopy,
        replaces: bool,
    ) -> Result<Placement<'c>> {
        let viewer = Viewer::Of(self.record.tenant.clone());
        let found = find_sent(self.services, &viewer, &copy.snapshot)?;
        let ids = self.metadata.remove(FOLDERS).into_iter().chain(folders_of(&found.info));
        self.metadata.insert(FOLDERS.into(), ids.collect::<Vec<_>>().join(" "));
        let (mut sent, path) = (self.view(&found), real_path(onto, &copy.path)?);
        self.sources.push(found);
        let owner = self.record.settings.user.as_ref().map(|user| other_owner(onto, user));
        let may_own = |(uid, _): &(u32, u32)| *uid != 0 || self.record.has_sudo();
        if let Some(owner) = owner.transpose()?.flatten().filter(may_own) {
            sent = self.view(&self.commit(|writer| give(&sent, owner, writer, self.stop))?);
        }
        Ok(Placement { sent, file: copy.file.as_ref(), unsent: &copy.unsent, path, replaces })
    }

    pub fn commit(&self, make: impl FnOnce(&Writer) -> Result<Root>) -> Result<Snapshot> {
        let Record { id, image, tenant, head, network, .. } = self.record;
        self.services.require_snapshot_room(tenant, true)?;
        let writer = self.image.bare.store.writer(self.stop)?;
        self.sources.iter().try_for_each(|source| require_whole(&writer, source))?;
        let info = SnapshotInfo {
            id: new_snapshot_id(),
            parent: head.clone(),
            sandbox: Some(id.clone()),
            automatic: true,
            image: image.clone(),
            image_fingerprint: self.image.fingerprint.clone(),
            created_at_ms: now_ms(),
            metadata: self.metadata.clone(),
            tenant: tenant.clone(),
            network: network.rules.clone().filter(|rules| rules.closes_anything()),
            lineage: self.record.lineage(),
            settings: settings_to_keep(self.record, &Default::default()),
            ..SnapshotInfo::default()
        };
        let root = make(&writer)?;
        writer.commit_unless(Snapshot { info, root }, self.stop)
    }

    /// Other servers on a shared store cannot read the record, so a hold tells them what to keep.
    pub fn pin(&mut self, link: &Link) -> Result<()> {
        if self.services.settings.store.is_none() {
            return Ok(());
        }
        // The old ones too, until the record names the new.
        let ids = self.record.linked_snapshots().chain(link.snapshots());
        self.metadata.insert(PINS.into(), ids.cloned().collect::<Vec<_>>().join(" "));
        let root = self.find(&link.base)?.root;
        self.image.bare.store.hold(&self.record.links_holder(), &self.commit(|_| Ok(root))?)
    }

    /// Gives the snapshot to start from, and the last start with the same folders.
    fn start(mut self, copies: &[FolderCopy]) -> Result<(Snapshot, Option<Snapshot>)> {
        let base = self.record.base.as_ref().map(|base| self.find(&base.info.id)).transpose()?;
        let onto = self.image.bare.with_root(base.map(|base| base.root));
        let all = copies.iter().map(|copy| self.placement(&onto, copy, copy.link.is_some()));
        let all = all.collect::<Result<Vec<_>>>()?;
        let places: Vec<_> = all.iter().map(|one| one.path.to_string()).collect();
        self.metadata.insert(PLACES.into(), places.join(" "));
        let label = self.metadata.get(FOLDERS).map(|ids| Label::Note(FOLDERS, ids));
        let (store, tenant) = (&self.image.bare.store, self.record.tenant.as_deref());
        let last = store.newest_snapshot(tenant, label.as_slice(), |info| {
            info.metadata == self.metadata && info.image_fingerprint == self.image.fingerprint
        })?;
        Ok((self.commit(|writer| place(&onto, &all, writer, self.stop))?, last))
    }
}

impl Engine {
    pub async fn send_folder(
        &self,
        request: SendFolder,
        source: impl Source + 'static,
        cancel: Cancel,
    ) -> Result<SentFolder> {
        self.store_folder(request, None, source, cancel).await
    }

    /// For a client that knows its folder by a name of its own, and never learns the id.
    pub async fn send_labelled_folder(
        &self,
        label: String,
        source: impl Source + 'static,
        cancel: Cancel,
    ) -> Result<SentFolder> {
        self.store_folder(SendFolder::default(), Some(label), source, cancel).await
    }

    /// The newest that has this label.
    pub async fn labelled_folder(&self, label: String) -> Result<Option<SnapshotInfo>> {
        self.with_snapshots(move |access| {
            let (owner, labels) = (access.viewer.owner(), [Label::Note(LABEL, &label)]);
            let found = access.history.store.newest_snapshot(owner.as_deref(), &labels, |info| {
                is_sent_folder(info) && access.viewer.is(&info.tenant)
            });
            Ok(found?.map(|snapshot| snapshot.info))
        })
        .await
    }

    async fn store_folder(
        &self,
        request: SendFolder,
        label: Option<String>,
        source: impl Source + 'static,
        cancel: Cancel,
    ) -> Result<SentFolder> {
        let access = self.access()?;
        on_own_thread(move || {
            let mut source = Inlet::new(source, cancel.clone());
            let mut send = |stop: Stop| {
                send(&access, &access.viewer, &request, label.clone(), &mut source, stop)
            };
            let stop = || cancel.is_cancelled();
            match access.settings.store {
                None => access.room.bounded(&stop, send),
                Some(_) => send(&stop),
            }
        })?
        .await
    }

    /// Whether a new sandbox's folder is missing, and will be made on the way to a mount.
    pub(super) async fn mount_makes_folder(&self, record: &Record) -> Result<bool> {
        let has_mount = |cwd: &RawPath| record.mounted_paths().iter().any(|it| it.is_within(cwd));
        let Some(cwd) = record.settings.cwd.clone().filter(has_mount) else { return Ok(false) };
        let record = record.clone();
        self.with_snapshots(move |access| {
            let trees = Trees::new(access, &record, &|| false)?;
            let base = record.base.as_ref().map(|base| Snapshot::from(base).root);
            let view = trees.image.bare.with_root(base);
            Ok(view.lookup(&real_path(&view, &cwd)?)?.is_none())
        })
        .await
    }

    /// Puts `copies` in the base of a new sandbox. Gives a snapshot whose layers are likely close.
    pub(super) async fn start_with(
        &self,
        copies: Vec<FolderCopy>,
        record: &mut Record,
        cancel: &Cancel,
    ) -> Result<Option<Snapshot>> {
        if copies.is_empty() {
            return Ok(None);
        } else if copies.len() > MAX_COPIES {
            let message = format!("a sandbox can start with {MAX_COPIES} copies");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let (new, all, cancel) = (record.clone(), copies.clone(), cancel.clone());
        let start = move |services: &Services| {
            Trees::new(services, &new, &|| cancel.is_cancelled())?.start(&all)
        };
        let (start, last) = self.with_snapshots(move |access| start(access)).await?;
        for FolderCopy { path, link, .. } in copies {
            if let Some(rules) = link {
                let (path, base) = (path.absolute(), start.info.id.clone());
                record.set_link(Link { path, rules, base, last_apply: None });
            }
        }
        (record.head, record.base) = (Some(start.info.id.clone()), Some(start.into()));
        Ok(last)
    }
}

fn send(
    services: &Services,
    viewer: &Viewer,
    request: &SendFolder,
    label: Option<String>,
    source: &mut dyn std::io::Read,
    stop: Stop,
) -> Result<SentFolder> {
    let tenant = viewer.owner();
    services.require_snapshot_room(&tenant, true)?;
    let OpenImage { bare, fingerprint } =
        services.history.image(&services.jail, &services.host_image()?)?;
    let writer = bare.store.writer(stop)?;
    let own = Viewer::Of(tenant.clone());
    let last = request.since.as_ref().map(|id| find_sent(services, &own, id)).transpose()?;
    last.iter().try_for_each(|last| require_whole(&writer, last))?;
    let view = bare.with_root(last.as_ref().map(|last| last.root.clone()));
    let (root, report) = receive(&view, source, &writer, stop)?;
    let is_fresh = |info: &SnapshotInfo| now_ms().abs_diff(info.created_at_ms) < REUSE_WITHIN_MS;
    let mut metadata = match last {
        Some(last) if last.root == root && is_fresh(&last.info) => {
            return Ok(SentFolder { snapshot: last.info.id, report });
        }
        Some(last) => last.info.metadata,
        None => [(FOLDERS.into(), random_hex(8))].into(),
    };
    metadata.extend(label.map(|label| (LABEL.into(), label)));
    let info = SnapshotInfo {
        id: new_snapshot_id(),
        automatic: true,
        image: HOST_IMAGE.into(),
        image_fingerprint: fingerprint,
        created_at_ms: now_ms(),
        metadata,
        tenant,
        ..SnapshotInfo::default()
    };
    Ok(SentFolder {
        snapshot: writer.commit_unless(Snapshot { info, root }, stop)?.info.id,
        report,
    })
}
