//! `sandbank volume`

use sandbank_api::{CreateVolume, DeleteVolume, Result, VolumeInfo, parse_size};

use crate::stdio::{print_json, print_line, print_table, printable, size, timestamp};
use crate::{failure, signals};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make a volume, and print its id
    Create {
        name: String,
        /// The most disk that it takes, like 10GiB
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        size_limit: Option<u64>,
        /// Start with this volume's files
        #[arg(long, value_name = "VOLUME")]
        copy_of: Option<String>,
    },
    /// List the server's volumes
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete volumes, with their files
    Rm {
        /// Names or ids
        #[arg(value_name = "VOLUME", required = true)]
        names: Vec<String>,
        /// Delete them although running or paused sandboxes mount them
        #[arg(long)]
        force: bool,
    },
}

pub fn main(action: Action) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    match action {
        Action::Create { name, size_limit, copy_of } => {
            let mut request = CreateVolume::default();
            (request.name, request.size_limit, request.copy_of) = (name, size_limit, copy_of);
            print_line(printable(&client.create_volume(&request, &control)?.id))?;
        }
        Action::Ls { json: true } => print_json(&client.volumes(&control)?)?,
        Action::Ls { json: false } => {
            let heading = ["ID", "NAME", "LIMIT", "CREATED", "SANDBOXES"].map(String::from);
            let volumes = client.volumes(&control)?;
            print_table(&[heading].into_iter().chain(volumes.iter().map(row)).collect::<Vec<_>>())?;
        }
        Action::Rm { names, force } => {
            let mut request = DeleteVolume::default();
            request.force = force;
            return failure::for_each(&names, |name| {
                client.volume(name).delete(&request, &control)
            });
        }
    }
    Ok(0)
}

fn row(volume: &VolumeInfo) -> [String; 5] {
    [
        printable(&volume.id),
        printable(&volume.name),
        volume.size_limit.map_or("none".into(), size),
        timestamp(volume.created_at_ms as i64),
        volume.sandboxes.len().to_string(),
    ]
}
