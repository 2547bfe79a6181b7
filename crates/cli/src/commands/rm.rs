//! `sandbank rm`

use sandbank_api::{Error, Result};

use crate::{failure, signals};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    if let Some(path) = arguments.ids.iter().find(|id| id.contains(':')) {
        let message = format!(
            "{path} is a path, and `rm` deletes sandboxes; use `sandbank exec ID -- rm PATH`"
        );
        return Err(Error::invalid(message));
    }
    let client = crate::client()?;
    let mut status = 0;
    for id in &arguments.ids {
        signals::check()?;
        if let Err(error) = client.sandbox(id).delete(&signals::control()) {
            failure::report(&error);
            status = 1;
        }
    }
    Ok(status)
}
