//! A sandbox that lasts only as long as this process does, even if the process is killed.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use sandbank_api::{CreateSandbox, ErrorCode, Result};
use sandbank_client::{CancelToken, Client, Control, Sandbox};

use crate::signals;
use crate::stdio::{note, printable};

/// How long the sandbox outlives the last renewal.
const LEASE: Duration = Duration::from_secs(60);
const RENEW_EVERY: Duration = Duration::from_secs(10);

/// Makes a sandbox, does `work` in it, and deletes it.
pub fn with_sandbox<T>(
    client: &Client,
    mut request: CreateSandbox,
    work: impl FnOnce(&Sandbox) -> Result<T>,
) -> Result<T> {
    request.timeout = Some(LEASE.as_secs_f64());
    let sandbox = &client.create(&request, &signals::control())?;
    let mut control = Control::default();
    control.timeout = Some(RENEW_EVERY);
    let (mut renewal, finished) = (control.clone(), CancelToken::new());
    renewal.cancel = Some(finished.clone());
    let result = thread::scope(|scope| {
        let (_working, work_ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while work_ended.recv_timeout(RENEW_EVERY) == Err(RecvTimeoutError::Timeout) {
                // The lease spans several renewals, and the work itself reports a lost server.
                let _ = sandbox.set_timeout(Some(LEASE), &renewal);
            }
        });
        let result = work(sandbox);
        finished.cancel();
        result
    });
    if let Err(error) = sandbox.delete(&control)
        && error.code != ErrorCode::SandboxGone
    {
        note(format_args!(
            "the sandbox {} is left to expire: {}",
            sandbox.id(),
            printable(&error.message)
        ));
    }
    result
}
