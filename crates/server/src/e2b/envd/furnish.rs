//! What programs written for E2B's stock image count on, and the `host` image lacks.
//!
//! It goes into the new sandbox's own files, so other sandboxes and the image stay as they are.

use std::sync::Arc;

use futures_util::TryStreamExt;
use futures_util::stream::iter;
use sandbank_api::{ChangeMode, ErrorCode, FileKind, ListFolder, MakeFolder, Result, WriteFile};
use sandbank_engine::{Cancel, Sandbox};

const LOCAL: &str = "/usr/local";

pub const STARTUP_FILES: [(&str, &str); 2] = [
    (
        "/home/user/.profile",
        "if [ -n \"${BASH-}\" ] && [ -r ~/.bashrc ]; then . ~/.bashrc; fi\n\
         if [ -d ~/.local/bin ]; then PATH=~/.local/bin:$PATH; fi\n",
    ),
    (
        "/home/user/.bashrc",
        "# What follows is for interactive shells alone.\n[[ $- == *i* ]] || return 0\n",
    ),
];

pub async fn furnish(sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<()> {
    for (path, script) in STARTUP_FILES {
        sandbox.files.write(WriteFile::new(path), iter([Ok(script.into())]), cancel).await?;
    }
    let mut code = MakeFolder::new("/code");
    (code.privileged, code.mode) = (true, Some(0o777));
    sandbox.files.make_folder(code, cancel).await?;
    match open_local_folders(sandbox, cancel).await {
        // As on a server without root, or on a host with no such folder.
        Err(error)
            if [ErrorCode::ReadOnly, ErrorCode::PermissionDenied, ErrorCode::NotFound]
                .contains(&error.code) =>
        {
            Ok(())
        }
        opened => opened,
    }
}

/// The top two levels alone: each folder that changes is copied into the sandbox.
async fn open_local_folders(sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<()> {
    let entries = sandbox.files.list(ListFolder::new(LOCAL)).await?.try_concat().await?;
    let folders = entries.into_iter().filter(|entry| entry.kind == FileKind::Directory);
    for path in [LOCAL.into()].into_iter().chain(folders.map(|folder| folder.path)) {
        let mut request = ChangeMode::new(path);
        (request.privileged, request.mode) = (true, Some(0o777));
        sandbox.files.change_mode(request, cancel).await?;
    }
    Ok(())
}
