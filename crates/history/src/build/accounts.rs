//! The accounts of the tree that is being built.

use sandbank_api::{Error, RawPath, Result};

use super::edit::{Covered, Editor};
use crate::View;
use crate::browse::owners::read;
use crate::copies::real_path;

const FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];
/// How the lines start that Sandbank adds to every OCI image.
const ADDED: [&str; 2] = ["user:*:1000:1000::/home/user:", "user:x:1000:"];

/// The ids for `USER` or `USER:GROUP`. As in Docker, a number alone is the group's too.
pub fn owner_ids(view: &View, owner: &str) -> Result<(u32, u32)> {
    let find = |path: &str, name: &str| {
        if let Ok(id) = name.parse::<u16>() {
            return Ok((id.into(), id.into()));
        }
        let text = read(view, path)?;
        let mut lines = text.lines().map(|line| line.split(':').collect::<Vec<_>>());
        let fields = lines.find(|fields| fields.len() > 3 && fields[0] == name);
        let id = |index: usize| fields.as_ref()?[index].parse::<u16>().ok().map(u32::from);
        let own = [("root", 0), ("user", 1000)].into_iter().find(|it| it.0 == name).map(|it| it.1);
        let missing =
            || Error::invalid(format!("{name:?} is not in {path}, nor an id below 65536"));
        id(2).or(own).map(|first| (first, id(3).unwrap_or(first))).ok_or_else(missing)
    };
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let (uid, gid) = find(FILES[0], user)?;
    Ok((uid, if group.is_empty() { gid } else { find(FILES[1], group)?.0 }))
}

/// For `USER` or `USER:GROUP`. One with no account has `/`.
pub fn home_of(view: &View, owner: &str) -> Result<String> {
    let (text, user) = (read(view, FILES[0])?, owner.split(':').next().unwrap_or_default());
    let mut lines = text.lines().map(|line| line.split(':').collect::<Vec<_>>());
    let fields = lines.find(|it| it.len() > 5 && (it[0] == user || it[2] == user));
    Ok(fields.map(|it| it[5]).filter(|home| home.starts_with('/')).unwrap_or("/").into())
}

/// The lines of `user`, while they are out of the way of a `useradd -u 1000`.
#[derive(Clone, Default)]
pub struct HiddenAccount(Vec<Hidden>);

#[derive(Clone)]
struct Hidden {
    path: &'static str,
    line: String,
    /// The file's text without it.
    rest: String,
}

impl HiddenAccount {
    pub fn hide(editor: &mut Editor) -> Result<Self> {
        let mut hidden = Self::default();
        for (path, start) in FILES.into_iter().zip(ADDED) {
            let text = read(editor.view, path)?;
            let (own, others): (Vec<_>, Vec<_>) =
                text.split_inclusive('\n').partition(|line| line.starts_with(start));
            let Some(line) = own.first() else { break };
            let (line, rest) = (line.trim_end().into(), others.concat());
            editor.rewrite(&RawPath::from(path), rest.as_bytes())?;
            hidden.0.push(Hidden { path, line, rest });
        }
        Ok(hidden)
    }

    /// They go last, so that the build's own account is the name of its id. A file that the command
    /// left alone is again that of `before`.
    pub fn put_back(&self, editor: &mut Editor, before: &View) -> Result<()> {
        for Hidden { path, line, rest } in &self.0 {
            let text = read(editor.view, path)?;
            let place = Covered { path: real_path(before, &RawPath::from(*path))? };
            let meta = |view: &View| view.lookup(&place.path).map(|it| it.map(|node| node.meta));
            if text == *rest && meta(editor.view)? == meta(before)? {
                editor.uncover(&place, before)?;
            } else if !text.lines().any(|line| line.starts_with("user:")) {
                let text = format!("{}\n{line}\n", text.trim_end());
                editor.rewrite(&RawPath::from(*path), text.as_bytes())?;
            }
        }
        Ok(())
    }
}
