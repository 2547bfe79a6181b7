//! Makes a sandbox's changes in the folder that it has a copy of, for `apply` and `--copy-back`.
//!
//! The folder is sent as it is now, and the server merges the changes into that. A path is then
//! written only if the host still has there what was sent. The sandbox chose every name and link,
//! and the host may change too, so no link is ever followed.

mod ask;
mod checkout;
mod commits;
mod host;
mod plan;
mod review;
mod side;
mod state;
mod tally;
mod write;

use sandbank_api::{OnConflict, PlanApply, RawPath, Result};
use sandbank_client::{Changes, Sandbox};

use crate::copies::Folder;
use crate::signals;
use crate::stdio::{counted, note, printable};
pub use checkout::{Checkout, Choices};
pub use host::Origin;
use plan::Merge;
use tally::Tally;

/// Takes each origin with its rules, whose `remote` is where its copy is. It makes the changes that
/// it can, since the sandbox is about to go, and says whether that was all of them.
pub fn copy_back(
    sandbox: &Sandbox,
    copies: &[(Origin, Folder)],
    done: &Changes,
    takes_all: bool,
) -> Result<bool> {
    let (mut tally, mut copied, after) = (Tally::default(), 0, printable(&done.after.id));
    for (origin, source) in copies {
        let is_inner =
            |other: &&RawPath| other.is_within(&source.remote) && **other != source.remote;
        let inner = copies.iter().map(|(_, other)| &other.remote).filter(is_inner);
        let below = |path: &RawPath| {
            let names = path.names().skip(source.remote.names().count());
            names.fold(RawPath::default(), |path, name| path.join(name))
        };
        let request = PlanApply {
            between: Some(vec![done.before.id.clone(), done.after.id.clone()]),
            except: inner.map(below).collect(),
            on_conflict: OnConflict::Ours,
            ..PlanApply::default()
        };
        let outcome = copy_one(sandbox, (origin, source), request, takes_all, &mut tally);
        copied += outcome.map_err(|error| {
            error.during("--copy-back").after_changing(format_args!(
                "{} copied back, and the snapshot {after} holds all of the command's files",
                counted(copied, "change")
            ))
        })?;
    }
    if copied + tally.refused + tally.held > 0 {
        note(format_args!("copied back {}", counted(copied, "change")));
    }
    if tally.refused > 0 {
        note(format_args!(
            "refused {}; the snapshot {after} holds the command's versions: sandbank cp {after}:PATH LOCAL",
            counted(tally.refused, "path")
        ));
    }
    if tally.held > 0 {
        note(format_args!(
            "held back {} for your review: sandbank cp {after}:PATH LOCAL fetches one, and --copy-back-all takes them too",
            counted(tally.held, "path")
        ));
    }
    Ok(tally.refused + tally.held == 0)
}

fn copy_one(
    sandbox: &Sandbox,
    (origin, source): (&Origin, &Folder),
    request: PlanApply,
    takes_all: bool,
    tally: &mut Tally,
) -> Result<u64> {
    let client = sandbox.client();
    let sent = origin.send(client, source)?;
    let request = PlanApply { folder: sent.update(), ..request };
    let merge = Merge { origin, sent, plan: sandbox.plan_apply(&request, &signals::control())? };
    for path in merge.plan.conflicts.iter().chain(&merge.plan.kept) {
        tally.refuse(origin, &merge.local(path), "it changed on the host meanwhile");
    }
    // Of a file with a conflict, no line is taken.
    let mut changes = merge.changes(client)?;
    changes.retain(|change| merge.plan.conflicts.binary_search(&change.path).is_err());
    let [mut steps, _] = merge.steps(client, &changes, tally)?;
    if !takes_all {
        review::hold_back(&merge, &mut steps, tally)?;
    }
    merge.spare_folders(&mut steps, tally)?;
    write::write(&merge, &client.snapshot(&merge.plan.snapshots.merged), &steps, tally)
}
