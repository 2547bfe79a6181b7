//! Gives a new sandbox the files of its image and its snapshot.

use sandbank_api::Result;
use sandbank_history::{Files, Stack};
use sandbank_jail::RootFs;
use sandbank_store::Snapshot;

use super::files_of;
use crate::Cancel;
use crate::engine::Shared;
use crate::state::Record;

/// Gives a plain root its files, the first time. An overlay has them from its layers.
pub fn fill(shared: &Shared, record: &mut Record, root: &RootFs, cancel: &Cancel) -> Result<()> {
    let RootFs::Plain(_) = root else { return Ok(()) };
    let plain = match files_of(root)? {
        Files::Plain(plain) if !plain.is_filled() => plain,
        _ => return Ok(()),
    };
    let (history, stop) = (&shared.history, || cancel.is_cancelled());
    let image = history.image(&shared.jail, &shared.ground_of(record)?)?;
    let Some(base) = record.base.as_ref().map(Snapshot::from) else {
        return plain.fill(&image.bare, &stop);
    };
    let mut copy = || {
        history.store.hold(&record.holder(), &base)?;
        if let Some(warning) = plain.check(&image.under(&base), None, &stop)?
            && !record.warnings.contains(&warning)
        {
            record.warnings.push(warning);
            shared.state.save(record)?;
        }
        plain.fill(&image.under(&base), &stop)
    };
    copy().map_err(|error| error.during(format_args!("cannot start from {}", base.info.id)))
}

/// Keeps `base` in the store for as long as the sandbox exists, and gives the layers that show it.
pub fn stack_under(
    shared: &Shared,
    record: &Record,
    base: &Snapshot,
    relative: Option<&Snapshot>,
    cancel: &Cancel,
) -> Result<Stack> {
    let history = &shared.history;
    history.store.hold(&record.holder(), base)?;
    let bare = history.image(&shared.jail, &shared.ground_of(record)?)?.bare;
    let stack = history
        .layers
        .stack_for(base, (&record.image_layer, &bare), relative, &|| cancel.is_cancelled());
    stack.map_err(|error| error.during(format_args!("cannot start from {}", base.info.id)))
}
