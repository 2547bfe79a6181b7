//! The sandbox that is kept for a checkout.

mod approval;
mod checkout;
mod enter;
mod head;
mod home;
mod options;
mod tools;

use std::path::PathBuf;

use sandbank_api::{Error, ErrorCode, Result};
use sandbank_client::{Client, Sandbox};

pub use checkout::Checkout;
pub use enter::{Wishes, enter};

/// The root of the checkout that the current folder is in, and its sandbox of that name.
pub fn find(client: &Client, name: Option<&str>) -> Result<(PathBuf, Sandbox)> {
    let checkout = Checkout::here(client)?;
    let Some(info) = checkout.sandbox(client, name)? else {
        let option = name.map(|name| format!(" --name {name}")).unwrap_or_default();
        let message = format!(
            "{} has no {}sandbox; `sandbank work{option}` makes one, and `sandbank work --list` \
             shows those that it has",
            checkout.root.display(),
            if name.is_some() { "such " } else { "unnamed " },
        );
        return Err(Error::new(ErrorCode::NotFound, message));
    };
    Ok((checkout.root, client.sandbox(&info.id)))
}
