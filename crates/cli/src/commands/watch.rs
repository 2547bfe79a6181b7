//! `sandbank watch`

use std::ffi::OsString;

use sandbank_api::{Result, WatchFiles};

use crate::arguments::remote_path;
use crate::signals;
use crate::stdio::{note, print_json, print_line, printable};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "ID:PATH")]
    path: OsString,
    /// First replay what came after this cursor
    #[arg(long)]
    cursor: Option<String>,
    /// Leave out the folders below
    #[arg(long)]
    no_recursive: bool,
    /// Whom to act as [default: user]
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Print each event as a line of JSON, with its cursor
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let (id, path) = remote_path(&arguments.path)?;
    let mut request = WatchFiles::new(path);
    (request.cursor, request.user) = (arguments.cursor, arguments.user);
    request.recursive = Some(!arguments.no_recursive);
    let mut watch = crate::client()?.sandbox(&id).watch(&request, &signals::control())?;
    let mut cursor = watch.cursor().to_owned();
    note(format_args!("watching {} from cursor {}", request.path.absolute(), printable(&cursor)));
    let outcome = watch.try_for_each(|event| {
        let event = event?;
        let kind = format!("{:?}", event.kind).to_lowercase();
        match &event.old_path {
            _ if arguments.json => print_json(&event),
            Some(old_path) => print_line(format_args!("{kind:8}  {old_path} -> {}", event.path)),
            None => print_line(format_args!("{kind:8}  {}", event.path)),
        }?;
        cursor = event.cursor;
        Ok(())
    });
    outcome
        .map(|()| 0)
        .inspect_err(|_| note(format_args!("go on from here with --cursor {}", printable(&cursor))))
}
