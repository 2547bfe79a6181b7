//! Reading and writing files. The SDK does the rest of `fs` with commands.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::response::Response;
use sandbank_api::{
    ChangeMode, Context, Error, ErrorCode, MakeFolder, RawPath, ReadFile, Result, StartCommand,
    StatFile, WriteFile,
};
use sandbank_engine::{Cancel, Sandbox, Source, TarMember, TarMembers};
use serde::Deserialize;
use serde_json::json;

use super::WORKING_FOLDER;
use super::door::Door;
use super::extract::{Document, Running};
use super::failure::{Failure, Outcome, Reply};
use crate::{body, native};

pub const ROOT: &str = "root";
/// What the SDK sends when its caller has given no mode.
const UNSPOKEN_MODE: u32 = 0o644;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    path: String,
    cwd: Option<String>,
    /// For a folder.
    #[serde(default)]
    recursive: bool,
}

/// The image's own, or else Vercel's usual one.
pub fn working_folder(sandbox: &Sandbox) -> RawPath {
    sandbox.defaults().cwd.unwrap_or_else(|| WORKING_FOLDER.into())
}

/// `path` from `cwd`, which is itself taken from the working folder.
pub fn resolve(sandbox: &Sandbox, cwd: Option<&str>, path: &str) -> RawPath {
    let steps = [cwd.unwrap_or_default(), path].into_iter().filter(|step| !step.is_empty());
    steps.fold(working_folder(sandbox), |from: RawPath, step| match step.starts_with('/') {
        true => step.into(),
        false => from.join(step),
    })
}

pub async fn read(
    Running(session): Running,
    Document(place): Document<Place>,
) -> Outcome<Response> {
    let request = ReadFile::new(resolve(&session.sandbox, place.cwd.as_deref(), &place.path));
    Ok(native::file(session.sandbox.files.read(request).await?).map_err(|failure| failure.0)?)
}

pub async fn make_folder(
    door: Door,
    Running(session): Running,
    Document(place): Document<Place>,
) -> Reply {
    let mut request = MakeFolder::new(resolve(&session.sandbox, place.cwd.as_deref(), &place.path));
    (request.parents, request.exist_ok) = (Some(place.recursive), Some(place.recursive));
    door.change(|_, cancel| async move {
        let made = session.sandbox.files.make_folder(request, &cancel).await;
        made.map_err(Failure::recoded(ErrorCode::AlreadyExists, 400, "file_error"))
    })
    .await?;
    Ok(Json(json!({})))
}

pub async fn write(door: Door, Running(session): Running, request: Request) -> Reply {
    let top = request.headers().get("x-cwd").map(|cwd| String::from_utf8_lossy(cwd.as_bytes()));
    let top = resolve(&session.sandbox, top.as_deref(), "");
    let archive = body::chunks(request, &door.engine);
    door.change(|_, cancel| async move {
        Ok(write_members(&session.sandbox, &top, archive, &cancel).await?)
    })
    .await?;
    Ok(Json(json!({})))
}

async fn write_members(
    sandbox: &Arc<Sandbox>,
    top: &RawPath,
    archive: impl Source + 'static,
    cancel: &Cancel,
) -> Result<()> {
    let (mut members, mut written) = (TarMembers::open(archive, cancel).await?, 0);
    let write_all = async {
        while let Some(TarMember { path, is_folder, mode }) = members.next().await? {
            if is_folder {
                let mut request = MakeFolder::new(top.join(path));
                request.mode = Some(mode);
                sandbox.files.make_folder(request, cancel).await?;
            } else {
                let mut request = WriteFile::new(top.join(path));
                request.mode = Some(mode).filter(|mode| *mode != UNSPOKEN_MODE);
                request.user = other_owner(sandbox, &request.path).await;
                sandbox.files.write(request, members.content(), cancel).await?;
            }
            written += 1;
        }
        Ok(())
    };
    write_all.await.map_err(|error: Error| match written {
        0 => error,
        _ => error.after_changing(format_args!("the first {written} files were written")),
    })
}

/// `as_user` uploads as the default user and then gives the file away, so only its owner can write
/// it again. Root's files are never written this way.
async fn other_owner(sandbox: &Arc<Sandbox>, path: &RawPath) -> Option<String> {
    let found = sandbox.files.stat(StatFile::new(path.clone())).await.ok()?;
    let has_account = found.owner != found.uid.to_string();
    let is_given_away = found.uid != 0 && found.owner != sandbox.info().user && has_account;
    (is_given_away && found.symlink_target.is_none()).then_some(found.owner)
}

/// Makes it if it is missing, and sees that it belongs to the default user. An image with no
/// programs gets one too.
pub async fn make_working_folder(sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<()> {
    let make = async || sandbox.files.make_folder(MakeFolder::new(WORKING_FOLDER), cancel).await;
    let prepare = async {
        match make().await {
            Err(error) if error.code == ErrorCode::PermissionDenied => {}
            // The image has it, or it was made on the way to a drive.
            Ok(folder) if folder.uid == 0 && sandbox.info().user != ROOT => {
                return give_to_user(sandbox, cancel).await;
            }
            made => return made.map(drop),
        }
        let mut parent = MakeFolder::new("/vercel");
        parent.user = Some(ROOT.into());
        let parent = sandbox.files.make_folder(parent, cancel).await?;
        let set_mode = async |mode| {
            let mut request = ChangeMode::new(parent.path.clone());
            (request.user, request.mode) = (Some(ROOT.into()), Some(mode));
            sandbox.files.change_mode(request, cancel).await
        };
        set_mode(0o777).await?;
        make().await.and(set_mode(parent.mode).await).map(drop)
    };
    prepare.await.during(format_args!("cannot prepare {WORKING_FOLDER}"))
}

async fn give_to_user(sandbox: &Arc<Sandbox>, cancel: &Cancel) -> Result<()> {
    let mut request = StartCommand::default();
    let owner = sandbox.files.account(&sandbox.info().user).await?;
    request.script = Some(format!("chown {}:{} {WORKING_FOLDER}", owner.uid, owner.gid).into());
    request.user = Some(ROOT.into());
    let (command, _) = sandbox.commands.start(request, cancel).await?;
    match command.wait().await.exit {
        Some(exit) if exit.code == 0 => Ok(()),
        _ => Err(Error::new(ErrorCode::PermissionDenied, "it is root's, and chown failed")),
    }
}
