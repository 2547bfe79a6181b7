//! Where a patch's paths start.

use sandbank_api::{Error, ErrorCode, RawPath, Result, WORKSPACE};

use crate::browse::resolve::{Follow, as_folder, resolve};
use crate::{Exclusions, Scope, Stop, View, changes};

/// Where the commands of Vercel's SDK and of E2B's start.
const OTHER_WORKING_FOLDERS: [&str; 2] = ["/vercel/sandbox", "/home/user"];

/// The workspace, unless that holds nothing and the work was done in another working folder. So
/// what a program leaves in its home never passes for a change to the project in the workspace.
pub fn where_the_work_was(old: &View, new: &View, stop: Stop) -> Result<RawPath> {
    for view in [old, new] {
        let Some(workspace) = view.lookup(&WORKSPACE.into())? else { continue };
        if !workspace
            .folder()
            .map_or(Ok(false), |it| view.children(it).map(|all| all.is_empty()))?
        {
            return Ok(WORKSPACE.into());
        }
    }
    for folder in OTHER_WORKING_FOLDERS.map(RawPath::from) {
        let scope = Scope::new(Some(vec![folder.clone()]), Exclusions::default());
        for change in changes(old, new, &scope, stop) {
            if change.map(|change| change.noise.is_none() && change.path != folder)? {
                return Ok(folder);
            }
        }
    }
    Ok(WORKSPACE.into())
}

/// Where `path` leads, in whichever view has a folder there.
pub fn real_folder(old: &View, new: &View, path: &RawPath) -> Result<RawPath> {
    let in_view = |view| {
        let found = resolve(view, path, Follow::Yes)?;
        as_folder(&found.node)?;
        Ok(found.real)
    };
    in_view(new).or_else(|error: Error| match error.code {
        ErrorCode::NotFound | ErrorCode::NotADirectory => in_view(old).map_err(|_| error),
        _ => Err(error),
    })
}
