//! `sandbank image`

use std::io::Read;
use std::path::{Path, PathBuf};

use sandbank_api::{Context, Error, ImageInfo, ImportImage, RemoveImage, Result};

use crate::docker_config::Login;
use crate::progress::{short_digest, with_bar};
use crate::pull::{pull, pull_with_saved_login};
use crate::stdio::{Stdin, print_json, print_table, printable, size, timestamp};
use crate::{failure, signals};

const MAX_PASSWORD_BYTES: u64 = 64 * 1024;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the server's images, and your builds
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Build a Dockerfile, with no Docker
    Build(Box<super::build::Arguments>),
    /// Fetch an image from its registry
    Pull {
        /// Like python:3.12-slim, or registry.example/team/app@sha256:DIGEST
        name: String,
        /// Whom to log in as [default: from Docker's config file, else from the server's]
        #[arg(long, value_name = "NAME", requires = "password_stdin")]
        username: Option<String>,
        /// Read the password from standard input
        #[arg(long, requires = "username")]
        password_stdin: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Add the images in an OCI layout or a tar from `docker save`, or a tar of a root filesystem
    Import {
        /// A tar, a folder, or - for standard input
        path: PathBuf,
        /// The name for the archive's one image [default: the names in the archive]
        #[arg(long)]
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove images
    Rm {
        /// Names or ids
        #[arg(value_name = "IMAGE", required = true)]
        names: Vec<String>,
        /// Remove them although snapshots stand on them
        #[arg(long)]
        force: bool,
    },
}

pub fn main(action: Action) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    let (images, json) = match action {
        Action::Ls { json } => (client.images(&control)?, json),
        Action::Build(arguments) => return super::build::main(*arguments),
        Action::Pull { name, username, json, .. } => {
            let image = match username {
                Some(username) => {
                    let login = Login { username, password: read_password()?.into() };
                    pull(&client, &name, Some(login), false)?
                }
                None => pull_with_saved_login(&client, &name)?,
            };
            if json {
                return print_json(&image).map(|()| 0);
            }
            (Vec::from_iter(image), false)
        }
        Action::Import { path, name, json } => {
            let mut request = ImportImage::default();
            request.name = name;
            let images = with_bar(|control| match path == Path::new("-") {
                true => client.import_images(&request, &mut Stdin, control),
                false => client.import_images_at(&request, &path, control),
            });
            (images?, json)
        }
        Action::Rm { names, force } => {
            return failure::for_each(&names, |name| {
                let mut request = RemoveImage::default();
                (request.name, request.force) = (name.into(), force);
                client.remove_image(&request, &control)
            });
        }
    };
    let heading = ["ID", "PLATFORM", "SIZE", "ADDED", "NAMES"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(images.iter().map(row)).collect();
    if json { print_json(&images) } else { print_table(&rows) }.map(|()| 0)
}

fn read_password() -> Result<String> {
    let mut text = String::new();
    Stdin.take(MAX_PASSWORD_BYTES + 1).read_to_string(&mut text).during("--password-stdin")?;
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => Err(Error::invalid("--password-stdin: the input is empty")),
        _ if text.len() as u64 > MAX_PASSWORD_BYTES => {
            Err(Error::invalid("--password-stdin: the input is longer than the limit of 64 KiB"))
        }
        password => Ok(password.into()),
    }
}

fn row(image: &ImageInfo) -> [String; 5] {
    [
        short_digest(&image.id),
        printable(&image.platform),
        size(image.size),
        timestamp(image.added_at_ms as i64),
        if image.names.is_empty() { "-".into() } else { printable(&image.names.join(" ")) },
    ]
}
