//! The user that a call names, and what its paths mean.

use std::sync::Arc;

use sandbank_api::{DEFAULT_USER, ErrorCode, FileInfo, RawPath, StatFile};
use sandbank_engine::{Account, Sandbox};

use super::{Code, Failure, Result};

#[derive(Clone)]
pub struct Caller {
    pub sandbox: Arc<Sandbox>,
    pub account: Account,
}

/// A file request as envd makes it: with root's power, and the caller as the owner of what is new.
macro_rules! request {
    ($caller:expr, $kind:ident, $path:expr $(, $field:ident: $value:expr)* $(,)?) => {{
        let mut request = $kind::new(AsRef::<[u8]>::as_ref($path));
        (request.user, request.privileged) = (Some($caller.account.name.clone()), true);
        $(request.$field = $value;)*
        request
    }};
}
pub(super) use request;

impl Caller {
    pub async fn find(sandbox: Arc<Sandbox>, user: Option<&str>) -> Result<Self> {
        let Some(user) = user.filter(|user| !user.is_empty()) else {
            let user = sandbox.defaults().user.unwrap_or_else(|| DEFAULT_USER.into());
            let account = sandbox.files.account(&user).await?;
            return Ok(Self { sandbox, account });
        };
        match sandbox.files.account(user).await {
            Ok(account) if account.name == user => Ok(Self { sandbox, account }),
            Err(error) if error.code != ErrorCode::InvalidArgument => Err(error.into()),
            _ => Err(Code::Unauthenticated.with(format!("invalid username: '{user}'"))),
        }
    }

    pub fn path(&self, given: &str) -> Result<String> {
        let (home, cwd) = (&self.account.home, self.sandbox.defaults().cwd.map(text));
        let start = cwd.as_ref().filter(|_| !given.starts_with('~')).unwrap_or(home);
        let path = expand(given, start).ok_or_else(|| {
            Code::InvalidArgument.with(format!(
                "failed to expand path '{given}' for user '{}': cannot expand user-specific home dir",
                self.account.name
            ))
        })?;
        RawPath::from(&*path).check().map_err(|error| Code::InvalidArgument.with(error.message))?;
        Ok(path)
    }

    /// Describes the path itself and what it leads to. `None` if nothing is there.
    pub async fn look_up(&self, path: impl AsRef<[u8]>) -> Result<Option<FileInfo>> {
        match self.sandbox.files.stat(request!(self, StatFile, &path, resolve: true)).await {
            Err(error) if error.code == ErrorCode::NotFound => Ok(None),
            found => {
                found.map(Some).map_err(|error| Failure::during("error getting file info", error))
            }
        }
    }
}

/// An absolute path stays as it is. `None` for another user's `~name`.
fn expand(path: &str, home: &str) -> Option<String> {
    let below_home = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => rest,
        Some(_) => return None,
        None if path.starts_with('/') => return Some(path.to_owned()),
        None => path,
    };
    Some(cleaned(&format!("{home}/{below_home}")))
}

/// Resolves `.` and `..` by the text alone, as Go does.
pub fn cleaned(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}

/// JSON holds only Unicode, so other bytes of a name are replaced.
pub fn text(bytes: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(bytes.as_ref()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_in_the_home_are_cleaned() {
        for (given, expected) in [
            ("", Some("/h/me")),
            ("~", Some("/h/me")),
            ("~/a//b/", Some("/h/me/a/b")),
            ("./a/../../../../b", Some("/b")),
            ("a/~/$HOME", Some("/h/me/a/~/$HOME")),
            ("/a/../b/", Some("/a/../b/")),
            ("~root/a", None),
        ] {
            assert_eq!(expand(given, "/h/me").as_deref(), expected, "{given}");
        }
    }
}
