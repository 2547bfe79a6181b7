//! `sandbank mount`

use std::ffi::OsString;

use sandbank_api::{FlushMounts, MountInfo, Result, Unmount};

use crate::arguments::{MOUNT_SYNTAX, parse_mount, raw};
use crate::signals;
use crate::stdio::{note, print_json, print_table, printable, size};

const MOUNT_HELP: &str = "\
The URL starts with s3://, r2://, gs://, az:// or box://. Other fields go in its query:
  sandbank mount ID 's3://bucket/prefix?endpoint_url=http://127.0.0.1:9000:/mnt/data:rw'
Keys come from the usual variables, such as AWS_ACCESS_KEY_ID, or from the server with ?profile=NAME.";

#[derive(clap::Args)]
#[command(after_help = MOUNT_HELP)]
#[command(group = clap::ArgGroup::new("action").args(["mount", "flush", "unmount"]))]
pub struct Arguments {
    /// The sandbox. Given alone, its mounts are listed
    id: String,
    /// Show a bucket at PATH, read-only unless :rw is added
    #[arg(value_name = MOUNT_SYNTAX)]
    mount: Option<String>,
    /// Wait until the changes in every mount, or in the one at PATH, are in the bucket
    #[arg(long, value_name = "PATH")]
    flush: Option<Option<OsString>>,
    /// Flush the mount at PATH, and remove it
    #[arg(long, value_name = "PATH")]
    unmount: Option<OsString>,
    /// With --unmount, give up the changes that are not in the bucket yet
    #[arg(long, requires = "unmount", conflicts_with_all = ["mount", "flush"])]
    discard: bool,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["flush", "unmount"])]
    json: bool,
}

pub fn main(Arguments { id, mount, flush, unmount, discard, json }: Arguments) -> Result<u8> {
    let mount = mount.as_deref().map(parse_mount).transpose()?;
    let (sandbox, control) = (crate::client()?.sandbox(&id), signals::control());
    if let Some(mount) = mount {
        let info = sandbox.mount(&mount, &control)?;
        if json {
            print_json(&info)?;
        }
    } else if let Some(path) = flush {
        let mut request = FlushMounts::default();
        request.path = path.as_deref().map(raw);
        sandbox.flush(&request, &control)?;
    } else if let Some(path) = unmount {
        let mut request = Unmount::new(raw(&path));
        request.discard = discard;
        sandbox.unmount(&request, &control)?;
    } else {
        let mounts = sandbox.mounts(&control)?;
        if json { print_json(&mounts) } else { list(&mounts) }?;
    }
    Ok(0)
}

fn list(mounts: &[MountInfo]) -> Result<()> {
    const MOST_ERRORS: usize = 10;
    let heading = ["PATH", "URL", "ACCESS", "PROFILE", "PENDING"].map(String::from);
    print_table(&[heading].into_iter().chain(mounts.iter().map(row)).collect::<Vec<_>>())?;
    for MountInfo { backlog, .. } in mounts {
        for change in backlog.pending.iter().take(MOST_ERRORS) {
            if let Some(error) = &change.error {
                note(format_args!("{} is not uploaded: {}", change.path, printable(error)));
            }
        }
        for conflict in &backlog.conflicts {
            let kept = conflict.kept_as.as_ref().map(|path| format!("; this version is {path}"));
            let (path, kept) = (&conflict.path, kept.unwrap_or_default());
            note(format_args!("another writer changed {path} first{kept}"));
        }
    }
    Ok(())
}

fn row(mount: &MountInfo) -> [String; 5] {
    [
        mount.path.to_string(),
        printable(&mount.url),
        if mount.read_only { "ro" } else { "rw" }.into(),
        printable(mount.profile.as_deref().unwrap_or("-")),
        match mount.backlog.pending_count {
            0 => "0".into(),
            count => format!("{count} ({})", size(mount.backlog.pending_bytes)),
        },
    ]
}
