//! A sandbox that lasts only as long as this process does, even if the process is killed, unless it
//! holds changes that are not in their bucket.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use sandbank_api::{CreateSandbox, ErrorCode, FlushMounts, Result};
use sandbank_client::{CancelToken, Client, Control, Sandbox};
use sandbank_manifest::Manifest;

use crate::commands::create::warn;
use crate::copies::Copies;
use crate::execution::OWN_FAILURE;
use crate::stdio::{note, printable};
use crate::{failure, signals};

/// How long the sandbox outlives the last renewal.
const LEASE: Duration = Duration::from_secs(60);
const RENEW_EVERY: Duration = Duration::from_secs(10);

/// What came of the changes in a sandbox's mounts.
#[derive(Clone, Copy, PartialEq)]
enum Uploads {
    Done,
    /// They are in the bucket, but not all under their own names.
    Conflicted,
    Pending,
}

/// Makes a sandbox, does `work` in it, waits for its uploads, and deletes it unless told to `keep`
/// it. Gives the status to exit with.
pub fn with_sandbox(
    client: &Client,
    mut request: CreateSandbox,
    (manifest, copies): (&Manifest, &Copies),
    keep: bool,
    work: impl FnOnce(&Sandbox) -> Result<u8>,
) -> Result<u8> {
    request.timeout = (!keep).then_some(LEASE.as_secs_f64());
    request.durable.get_or_insert(keep);
    let writable = request.mounts.iter().any(|mount| !mount.read_only);
    let create = |request| client.create(&request, &signals::control());
    let sandbox = &copies.start(client, request, &signals::control(), create)?;
    let work_and_upload = || {
        let filled = manifest.fill(sandbox, &signals::control());
        let keep = keep && filled.is_ok();
        if keep {
            note(format_args!("keeping the sandbox {}", sandbox.id()));
        }
        let result = filled.and_then(|warnings| {
            warn(&warnings);
            work(sandbox)
        });
        (result, if writable { upload(sandbox, keep) } else { Uploads::Done }, keep)
    };
    let (result, uploads, keep) =
        if keep { work_and_upload() } else { renewing(sandbox, work_and_upload) };
    if uploads == Uploads::Pending {
        rescue(sandbox);
    } else if !keep
        && let Err(error) = sandbox.delete(&brief())
        && error.code != ErrorCode::SandboxGone
    {
        let (id, cause) = (sandbox.id(), printable(&error.message));
        note(format_args!("the sandbox {id} is left to expire: {cause}"));
    }
    match result {
        Ok(0) if uploads != Uploads::Done => Ok(signals::exit_status().unwrap_or(OWN_FAILURE)),
        result => result,
    }
}

/// For a call that no signal stops.
fn brief() -> Control {
    let mut control = Control::default();
    control.timeout = Some(RENEW_EVERY);
    control
}

fn renewing<T>(sandbox: &Sandbox, work: impl FnOnce() -> T) -> T {
    let (mut renewal, finished) = (brief(), CancelToken::new());
    renewal.cancel = Some(finished.clone());
    thread::scope(|scope| {
        let (_working, work_ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while work_ended.recv_timeout(RENEW_EVERY) == Err(RecvTimeoutError::Timeout) {
                // The lease spans several renewals, and the work itself reports a lost server.
                let _ = sandbox.set_timeout(Some(LEASE), &renewal);
            }
        });
        let result = work();
        finished.cancel();
        result
    })
}

/// Says what went wrong, if anything did.
fn upload(sandbox: &Sandbox, keep: bool) -> Uploads {
    let control = signals::control_until_next_signal();
    if signals::check().is_err() {
        note("waiting for uploads; interrupt again to leave them to the server");
    }
    // A process in the background could else write after the flush.
    let stopped = if keep { Ok(()) } else { sandbox.stop(&control).map(drop) };
    let Err(error) = stopped.and_then(|()| sandbox.flush(&FlushMounts::default(), &control)) else {
        return Uploads::Done;
    };
    failure::tell(&error);
    match error.code {
        ErrorCode::VersionConflict => Uploads::Conflicted,
        _ => Uploads::Pending,
    }
}

/// Ends the lease, and says how to go on.
fn rescue(sandbox: &Sandbox) {
    let id = sandbox.id();
    match sandbox.set_timeout(None, &brief()) {
        Ok(_) => note(format_args!("the sandbox {id} is kept, with what it has not uploaded")),
        Err(error) => {
            let cause = printable(&error.message);
            note(format_args!("changes may not be in the bucket, and {id} may expire: {cause}"));
        }
    }
    note(format_args!("  to try again:     sandbank mount {id} --flush && sandbank rm {id}"));
    note(format_args!("  to give them up:  sandbank mount {id} --unmount PATH --discard"));
}
