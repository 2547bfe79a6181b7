//! Toolchains and their caches, as `sandbank work` brings them into a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::limits::{MAX_HIDDEN_PATHS, MAX_TOOLS};
use crate::{Error, ErrorCode, RawPath, Result};

/// A folder or a file of the server's machine, shown at the same path in a sandbox. The sandbox can
/// never change the original.
///
/// A private server shows its own user any. Otherwise it must be one that could be granted. One
/// that cannot be shown is left out, with a warning.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    pub path: RawPath,
    /// Writes are kept with the sandbox, outside its snapshots, until the machine restarts.
    /// Otherwise it is read-only.
    #[serde(default)]
    pub cache: bool,
    /// Relative paths in it that are not shown.
    #[serde(default)]
    pub hidden: Vec<RawPath>,
}

impl Tool {
    /// How the warning starts if it cannot be shown.
    pub fn left_out(&self) -> String {
        format!("left out {}:", self.path)
    }
}

pub fn check_tools(tools: &[Tool]) -> Result<()> {
    if tools.len() > MAX_TOOLS || tools.iter().any(|tool| tool.hidden.len() > MAX_HIDDEN_PATHS) {
        let message = format!(
            "a sandbox can have {MAX_TOOLS} tools, each with {MAX_HIDDEN_PATHS} hidden paths"
        );
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    for tool in tools {
        let is_plain = |path: &RawPath| {
            path.check().is_ok()
                && path.names().next().is_some()
                && path.names().all(|name| name != b"..")
        };
        if !(tool.path.is_absolute() && is_plain(&tool.path))
            || tool.hidden.iter().any(|path| path.is_absolute() || !is_plain(path))
        {
            let message = format!(
                "the tool {} needs an absolute path and relative hidden ones, without ..",
                tool.path
            );
            return Err(Error::new(ErrorCode::InvalidPath, message));
        }
    }
    Ok(())
}
