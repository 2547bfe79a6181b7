//! `sandbank key`

use sandbank_api::{CreateKey, KeyInfo, Result};

use crate::stdio::{note, print_json, print_line, print_table, printable, timestamp};
use crate::{failure, signals};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make a key for a tenant, and print it
    Create {
        /// Whose key it is; the tenant is made if need be
        tenant: String,
        /// What the key is for
        #[arg(long)]
        note: Option<String>,
        /// Print the key with its id, as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the tenants' keys
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke keys; what their tenants have stays
    Revoke {
        /// As `sandbank key ls` shows them
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
}

pub fn main(action: Action) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    match action {
        Action::Create { tenant, note: purpose, json } => {
            let mut request = CreateKey::default();
            (request.tenant, request.note) = (tenant, purpose.unwrap_or_default());
            let made = client.create_key(&request, &control)?;
            if json {
                print_json(&made)?;
            } else {
                print_line(printable(made.key.expose()))?;
                note(format_args!(
                    "its id is {}; it cannot be shown again",
                    printable(&made.info.id)
                ));
            }
        }
        Action::Ls { json: true } => print_json(&client.keys(&control)?)?,
        Action::Ls { json: false } => {
            let mut rows = vec![["ID", "TENANT", "CREATED", "NOTE"].map(String::from)];
            rows.extend(client.keys(&control)?.iter().map(row));
            print_table(&rows)?;
        }
        Action::Revoke { ids } => {
            return failure::for_each(&ids, |id| client.revoke_key(id, &control));
        }
    }
    Ok(0)
}

fn row(KeyInfo { id, tenant, note, created_at_ms }: &KeyInfo) -> [String; 4] {
    [printable(id), printable(tenant), timestamp(*created_at_ms as i64), printable(note)]
}
