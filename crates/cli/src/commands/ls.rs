//! `sandbank ls`

use std::ffi::OsString;

use sandbank_api::{
    ErrorCode, FileInfo, FileKind, ListFolder, RawPath, Result, SandboxInfo, StatFile,
};

use crate::arguments::remote_path;
use crate::holder::Holder;
use crate::signals;
use crate::stdio::{print_json, print_table, printable, timestamp};

#[derive(clap::Args)]
pub struct Arguments {
    /// List the files here, in a sandbox or a snapshot, not the sandboxes
    #[arg(value_name = "ID:PATH")]
    path: Option<OsString>,
    /// How many levels of folders to list [default: 1]
    #[arg(long, value_name = "LEVELS", requires = "path")]
    depth: Option<u32>,
    /// Whom to act as [default: user]
    #[arg(short, long, value_name = "NAME", requires = "path")]
    user: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { path, depth, user, json }: Arguments) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    let Some(path) = path else {
        let sandboxes = client.list(&control)?;
        let heading =
            ["ID", "STATE", "IMAGE", "CREATED", "EXPIRES", "NAME", "METADATA"].map(String::from);
        let rows: Vec<_> = [heading].into_iter().chain(sandboxes.iter().map(sandbox_row)).collect();
        return if json { print_json(&sandboxes) } else { print_table(&rows) }.map(|()| 0);
    };
    let (id, path) = remote_path(&path)?;
    let holder = Holder::find(&client, &id)?;
    let mut request = ListFolder::new(path.clone());
    (request.depth, request.user) = (depth, user.clone());
    let files = match holder.files().list(&request, &control) {
        Err(error) if error.code == ErrorCode::NotADirectory => {
            let mut request = StatFile::new(path.clone());
            request.user = user;
            vec![holder.files().stat(&request, &control)?]
        }
        result => result?,
    };
    let folder = listed_folder(&files);
    let rows = || files.iter().map(|file| file_row(file, &folder)).collect::<Vec<_>>();
    if json { print_json(&files) } else { print_table(&rows()) }.map(|()| 0)
}

/// The absolute path that a listing is of, with a slash at its end. The first entry is right in it.
pub fn listed_folder(entries: &[FileInfo]) -> RawPath {
    let above = |first: &FileInfo| {
        first.path.as_bytes().strip_suffix(first.name.as_bytes()).map(RawPath::from)
    };
    entries.first().and_then(above).unwrap_or_default()
}

fn sandbox_row(sandbox: &SandboxInfo) -> [String; 7] {
    let notes: Vec<_> =
        sandbox.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
    [
        printable(&sandbox.id),
        format!("{:?}", sandbox.state).to_lowercase(),
        printable(&sandbox.image),
        timestamp(sandbox.created_at_ms as i64),
        sandbox.expires_at_ms.map_or("never".into(), |time| timestamp(time as i64)),
        printable(sandbox.name.as_deref().unwrap_or("-")),
        printable(&notes.join(" ")),
    ]
}

fn file_row(file: &FileInfo, folder: &RawPath) -> [String; 6] {
    let below = file.path.as_bytes().strip_prefix(folder.as_bytes());
    let name = below.map_or_else(|| file.name.clone(), RawPath::from);
    [
        permissions(file),
        printable(&file.owner),
        printable(&file.group),
        file.size.to_string(),
        timestamp(file.modified_ns / 1_000_000),
        file.symlink_target
            .as_ref()
            .map_or(name.to_string(), |target| format!("{name} -> {target}")),
    ]
}

/// The kind and the mode, as `ls -l` spells them.
fn permissions(file: &FileInfo) -> String {
    let mut text = String::from(match file.kind {
        FileKind::File => '-',
        FileKind::Directory => 'd',
        FileKind::Symlink => 'l',
        FileKind::Fifo => 'p',
        FileKind::Socket => 's',
        FileKind::Device => 'c',
    });
    for (shift, special_bit, special) in
        [(6, 0o4000, ['S', 's']), (3, 0o2000, ['S', 's']), (0, 0o1000, ['T', 't'])]
    {
        let has = |bit: u32| usize::from(file.mode >> shift & bit != 0);
        let execute = if file.mode & special_bit == 0 { ['-', 'x'] } else { special };
        text.extend([['-', 'r'][has(4)], ['-', 'w'][has(2)], execute[has(1)]]);
    }
    text
}
