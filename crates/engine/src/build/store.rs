//! The snapshots of a build. Every call blocks.

use std::collections::BTreeMap;

use sandbank_api::{Error, ErrorCode, Result, SnapshotInfo, now_ms};
use sandbank_history::build::Editor;
use sandbank_history::{Body, Stop, View};
use sandbank_store::{Label, Snapshot, new_snapshot_id};

use super::Stage;
use crate::services::{
    BUILD_STEP, BUILT_SHARE, BUILT_SIZE, BaseImage, Services, is_build_cache, share_for,
};
use crate::tenant::Viewer;

/// Raise it when a step comes to give other files for the same inputs.
const CACHE_VERSION: u32 = 1;

pub struct Job<'a> {
    pub services: &'a Services,
    pub viewer: &'a Viewer,
    pub stop: Stop<'a>,
}

pub fn key_of(inputs: impl std::fmt::Debug) -> String {
    blake3::hash(format!("{CACHE_VERSION} {inputs:?}").as_bytes()).to_hex().to_string()
}

pub fn marked(key: &str) -> BTreeMap<String, String> {
    [(BUILD_STEP.into(), key.into())].into()
}

impl Job<'_> {
    pub fn cached(&self, key: &str) -> Result<Option<Snapshot>> {
        let (owner, label) = (self.viewer.owner(), Label::Note(BUILD_STEP, key));
        self.services.history.store.newest_snapshot(owner.as_deref(), &[label], is_build_cache)
    }

    /// `stage` with the edit made, as an automatic snapshot.
    pub fn step(
        &self,
        stage: &Stage,
        key: &str,
        sources: &[Snapshot],
        edit: impl FnOnce(&mut Editor) -> Result<()>,
    ) -> Result<Snapshot> {
        let info = SnapshotInfo { automatic: true, metadata: marked(key), ..self.describe(stage) };
        self.write(stage, info, sources, edit)
    }

    /// The stage as it is, for someone to look into.
    pub fn keep(&self, stage: &Stage) -> Result<Snapshot> {
        self.keep_edited(stage, |_| Ok(()))
    }

    pub fn keep_edited(
        &self,
        stage: &Stage,
        edit: impl FnOnce(&mut Editor) -> Result<()>,
    ) -> Result<Snapshot> {
        let (settings, metadata) = (stage.settings.clone(), marked(""));
        let info = SnapshotInfo { automatic: true, settings, metadata, ..self.describe(stage) };
        self.write(stage, info, &[], edit)
    }

    pub fn commit(
        &self,
        stage: &Stage,
        name: Option<String>,
        metadata: BTreeMap<String, String>,
        has_run: bool,
    ) -> Result<SnapshotInfo> {
        let settings = stage.settings.clone();
        let mut info = SnapshotInfo { name, metadata, settings, ..self.describe(stage) };
        let last =
            info.name.as_ref().and_then(|it| self.services.history.find(self.viewer, it).ok());
        let replaced = last.as_ref().map(|last| last.info.id.clone());
        if let Some(last) = last.filter(|last| stage.base.carries(&last.info)) {
            let mut labels = last.info.metadata.clone();
            labels.remove(BUILT_SHARE);
            let is_same = info.metadata.contains_key(BUILT_SIZE)
                && (&labels, &last.info.settings) == (&info.metadata, &info.settings)
                && (&last.info.network, &last.info.image_fingerprint)
                    == (&info.network, &info.image_fingerprint)
                && last.info.name == info.name
                && stage.snapshot.as_ref().is_some_and(|it| it.root == last.root);
            if is_same {
                return Ok(last.info);
            } else if !has_run {
                // A start looks among the parents for a layer to build on, and this one has the most.
                info.parent = Some(last.info.id);
            }
        }
        if let Some(step) = stage.snapshot.as_ref().filter(|_| info.tenant.is_some()) {
            let all = self.services.snapshots_of(&info.tenant)?;
            let share = share_for(own_bytes(&stage.view())?, replaced.as_deref(), &all);
            // The last step of a named build outlasts the others.
            let is_before = |it: &&SnapshotInfo| step.info.parent.as_ref() == Some(&it.id);
            let step = all.iter().find(is_before).filter(|it| it.automatic).unwrap_or(&step.info);
            info.metadata.insert(BUILT_SHARE.into(), format!("{share} {}", step.id));
        }
        Ok(self.write(stage, info, &[], |_| Ok(()))?.info)
    }

    fn describe(&self, stage: &Stage) -> SnapshotInfo {
        SnapshotInfo {
            id: new_snapshot_id(),
            parent: stage.snapshot.as_ref().map(|snapshot| snapshot.info.id.clone()),
            image: stage.image_name.clone(),
            image_fingerprint: stage.image.fingerprint.clone(),
            tenant: self.viewer.owner(),
            network: stage.network.clone(),
            ..SnapshotInfo::default()
        }
    }

    fn write(
        &self,
        stage: &Stage,
        mut info: SnapshotInfo,
        sources: &[Snapshot],
        edit: impl FnOnce(&mut Editor) -> Result<()>,
    ) -> Result<Snapshot> {
        let Services { history, settings, room, .. } = self.services;
        self.services.require_snapshot_room(&info.tenant, info.automatic)?;
        let write = |stop: Stop| {
            let (writer, view) = (history.store.writer(stop)?, stage.view());
            for source in sources.iter().chain(&stage.snapshot) {
                if !writer.has_all_of(source)? {
                    let message = "a prune took the build's earlier steps; build again";
                    return Err(Error::new(ErrorCode::Busy, message));
                }
            }
            let mut editor = Editor::new(&view, &writer, now_ms() as i64 * 1_000_000, stop)?;
            edit(&mut editor)?;
            let root = editor.finish()?;
            info.created_at_ms = now_ms();
            writer.commit_unless(Snapshot { info, root }, stop)
        };
        match settings.store {
            None => room.bounded(self.stop, write),
            Some(_) => write(self.stop),
        }
    }

    /// The bytes of its image, and of its own files.
    pub fn size_of(&self, stage: &Stage) -> Result<u64> {
        let own = own_bytes(&stage.view())?;
        Ok(match &stage.base {
            BaseImage::Oci(image) => own.saturating_add(self.services.images.info(image).size),
            BaseImage::Host(_) => own,
        })
    }
}

fn own_bytes(view: &View) -> Result<u64> {
    let (mut bytes, mut left) = (0_u64, vec![view.root()?]);
    while let Some(node) = left.pop() {
        match node.body {
            Body::File(file) => bytes = bytes.saturating_add(file.size()),
            Body::Folder(folder) => {
                left.extend(view.stored(&folder)?.iter().filter_map(|entry| folder.node_of(entry)))
            }
            Body::Symlink(_) | Body::Fifo => {}
        }
    }
    Ok(bytes)
}
