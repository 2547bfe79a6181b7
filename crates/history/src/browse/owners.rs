//! The names of users and groups, from the view's own `/etc/passwd` and `/etc/group`.

use std::collections::HashMap;
use std::io::Read;

use sandbank_api::{DEFAULT_USER, ErrorCode, Result};

use super::resolve::{Follow, resolve};
use crate::View;

const MAX_FILE_BYTES: u64 = 8 << 20;

pub struct Owners {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Owners {
    pub fn of(view: &View) -> Result<Self> {
        let mut users = names(&read(view, "/etc/passwd")?, 7);
        // As in a sandbox, these two have names whatever the file says.
        for (id, name) in [(0, "root"), (1000, DEFAULT_USER)] {
            users.entry(id).or_insert_with(|| name.into());
        }
        Ok(Self { users, groups: names(&read(view, "/etc/group")?, 4) })
    }

    pub fn user(&self, id: u32) -> String {
        self.users.get(&id).cloned().unwrap_or_else(|| id.to_string())
    }

    pub fn group(&self, id: u32) -> String {
        self.groups.get(&id).cloned().unwrap_or_else(|| id.to_string())
    }
}

/// The ids of a `user` or `user:group`, each a name or a number. As in Docker, a number needs no
/// account, and then has root's group.
pub fn ids_of(view: &View, account: &str) -> Result<Option<(u32, u32)>> {
    let find = |path: &str, wanted: &str| -> Result<Option<(u32, u32)>> {
        let text = read(view, path)?;
        let mut lines = text.lines().map(|line| line.split(':').collect::<Vec<_>>());
        let found = lines.find(|it| it.len() > 3 && (it[0] == wanted || it[2] == wanted));
        Ok(match found {
            Some(fields) => fields[2].parse().ok().map(|id| (id, fields[3].parse().unwrap_or(0))),
            None if wanted == "root" => Some((0, 0)),
            None => wanted.parse::<u32>().ok().map(|id| (id, 0)),
        })
    };
    let (user, group) = account.split_once(':').unzip();
    let Some((uid, gid)) = find("/etc/passwd", user.unwrap_or(account))? else { return Ok(None) };
    let group = group.map(|group| find("/etc/group", group)).transpose()?.flatten();
    Ok(Some((uid, group.map_or(gid, |(id, _)| id))))
}

/// Of several lines with one id, the first counts.
fn names(text: &str, field_count: usize) -> HashMap<u32, String> {
    let entry = |line: &str| {
        let fields: Vec<_> = line.split(':').collect();
        (fields.len() == field_count && !line.contains('\0')).then_some(())?;
        Some((fields[2].parse().ok()?, fields[0].to_owned()))
    };
    text.lines().rev().filter_map(entry).collect()
}

/// Empty if there is no such file. A failure of the store is an error.
pub fn read(view: &View, path: &str) -> Result<String> {
    use ErrorCode::{InvalidPath, IsADirectory, NotADirectory, NotAFile, NotFound};
    let mut bytes = Vec::new();
    match resolve(view, &path.into(), Follow::Yes)
        .and_then(|found| super::content(view, &found.node))
    {
        Ok(file) => _ = file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?,
        Err(error)
            if [NotFound, NotADirectory, IsADirectory, NotAFile, InvalidPath]
                .contains(&error.code) => {}
        Err(error) => return Err(error),
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
