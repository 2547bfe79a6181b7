//! Mounts a sandbox's root, with the files of its image and its snapshot.

use std::path::Path;

use sandbank_api::{Context, Result, is_sandbox_id};
use sandbank_history::{Files, Plain, Stack, Stop, View, rejoin, relink, settle};
use sandbank_jail::{RootFs, Storage};
use sandbank_store::Snapshot;

use super::Services;
use super::history::files_of;
use super::images::HOST_IMAGE;
use crate::Cancel;
use crate::machine::has_overlays;
use crate::record::Record;

/// Gives a root the files that its mount does not: a plain one all of them, the first time, and an
/// overlay the hard links that it has no index for.
fn fill(services: &Services, record: &mut Record, root: &RootFs, cancel: &Cancel) -> Result<()> {
    let (files, stop) = (files_of(root)?, || cancel.is_cancelled());
    let warnings = match &files {
        Files::Plain(plain) if plain.is_filled() => return Ok(()),
        Files::Plain(plain) => copy_out(services, record, plain, &stop)?,
        Files::Overlay(overlay) if overlay.has_old_index() => {
            let unplaced = rejoin(&files, &base_view(services, record)?, &stop);
            let describe = |path| {
                format!("{path} is a changed hard link, whose other names have their old content")
            };
            unplaced.during("cannot restore the hard links")?.iter().map(describe).collect()
        }
        Files::Overlay(overlay) if record.lower().is_some() && overlay.needs_relinking() => {
            let relinked = relink(&files, &base_view(services, record)?, &stop);
            return relinked.during("cannot copy the hard links");
        }
        Files::Overlay(_) => return Ok(()),
    };
    for warning in warnings {
        if !record.warnings.contains(&warning) {
            record.warnings.push(warning);
            services.state.save(record)?;
        }
    }
    Ok(())
}

/// What the sandbox started with.
fn base_view(services: &Services, record: &Record) -> Result<View> {
    let image = services.history.image(&services.jail, &services.image_of(record)?)?;
    Ok(image.bare.with_root(record.lower().map(|base| Snapshot::from(base).root)))
}

/// Gives warnings.
fn copy_out(
    services: &Services,
    record: &Record,
    plain: &Plain,
    stop: Stop,
) -> Result<Vec<String>> {
    let view = base_view(services, record)?;
    let Some(base) = record.base.as_ref().map(Snapshot::from) else {
        // The `host` image has only folders where a sandbox can write.
        let flush = record.durable && record.image != HOST_IMAGE;
        return plain.fill(&view, None, flush, stop).map(|()| Vec::new());
    };
    let copy = || {
        services.history.store.hold(&record.holder(), &base)?;
        let warning = plain.check(&view, None, stop)?;
        let original = base.info.sandbox.as_deref().filter(|id| is_sandbox_id(id));
        let original =
            original.and_then(|id| services.jail.plain_files(&Path::new("sandboxes").join(id)));
        services
            .room
            .bounded(stop, |stop| plain.fill(&view, original, record.durable, stop))
            .map(|()| Vec::from_iter(warning))
    };
    copy().map_err(|error| error.during(format_args!("cannot start from {}", base.info.id)))
}

/// For a sandbox with no processes, so that a copy of the data folder has all its hard links.
pub fn settle_links(services: &Services, record: &Record, root: &RootFs) -> Result<()> {
    match &files_of(root)? {
        files @ Files::Overlay(overlay) if overlay.relies_on_index()? => {
            settle(files, &base_view(services, record)?, &|| false)
        }
        _ => Ok(()),
    }
}

/// Keeps `base` in the store for as long as the sandbox exists, and gives the layers that show it.
fn stack_under(
    services: &Services,
    record: &Record,
    base: &Snapshot,
    relative: Option<&Snapshot>,
    cancel: &Cancel,
) -> Result<Stack> {
    let history = &services.history;
    let holder = if record.sealed.is_some() { record.seal_holder() } else { record.holder() };
    history.store.hold(&holder, base)?;
    let bare = history.image(&services.jail, &services.image_of(record)?)?.bare;
    let stack = services.room.bounded(&|| cancel.is_cancelled(), |stop| {
        history.layers.stack_for(base, (&record.image_layer, &bare), relative, stop)
    });
    stack.map_err(|error| error.during(format_args!("cannot start from {}", base.info.id)))
}

/// Mounts the root in `folder`, which is below the data folder. If it needs layers, they are put in
/// `stack` and in `record`, even if a later step fails. `relative` is likely to be close to its base.
pub fn mount_root(
    services: &Services,
    folder: &Path,
    (record, stack): (&mut Record, &mut Option<Stack>),
    relative: Option<&Snapshot>,
    cancel: &Cancel,
) -> Result<RootFs> {
    services.image_of(record)?;
    let lacks_layers = has_overlays() && record.layers.is_empty();
    if let Some(base) = record.lower().filter(|_| lacks_layers).map(Snapshot::from) {
        let built = stack_under(services, record, &base, relative, cancel)?;
        services.state.save(&Record { layers: built.names.clone(), ..record.clone() })?;
        record.layers = stack.insert(built).names.clone();
    }
    if !record.durable {
        services.volatile.mark()?;
    }
    let storage = Storage { disk: record.limits.disk, durable: record.durable };
    let root = services.jail.mount_root(folder, &record.layers, &record.image_layer, storage)?;
    fill(services, record, &root, cancel).map(|()| root)
}
