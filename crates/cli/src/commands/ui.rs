//! `sandbank ui`

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use sandbank_api::{Context, Result};

use super::env::{is_local, key_for, url_for};
use crate::signals;
use crate::stdio::{note, print_line, printable};

/// How long the browser gets to read the page that leads it on.
const HANDOVER: Duration = Duration::from_secs(5);
const OPENER: &str = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };

#[derive(clap::Args)]
pub struct Arguments {
    /// Open no browser, and print a URL that signs in; it holds the key
    #[arg(long)]
    print: bool,
}

pub fn main(Arguments { print }: Arguments) -> Result<u8> {
    let client = crate::client()?;
    let address = client.open_port(&signals::control())?;
    let (url, key) = (url_for(&client, &address), key_for(&client, &address, is_local(&client))?);
    // A browser sends the fragment to nobody, and the page takes it out of the history.
    let key: String = key.bytes().map(escaped).collect();
    let link = format!("{url}/#key={key}");
    if print {
        return print_line(printable(&link)).map(|()| 0);
    }
    print_line(printable(&format!("{url}/")))?;
    note("if no browser opens signed in, `sandbank ui --print` gives a URL that signs in");
    open(&link).unwrap_or_else(note);
    Ok(0)
}

fn escaped(byte: u8) -> String {
    let is_plain = byte.is_ascii_alphanumeric() || byte == b'_';
    if is_plain { char::from(byte).into() } else { format!("%{byte:02X}") }
}

/// Through a private file, since every user of the machine can read a command line.
fn open(link: &str) -> Result<()> {
    let mut page = tempfile::Builder::new().prefix("sandbank-").suffix(".html").tempfile()?;
    let link = link.replace('&', "&amp;").replace('"', "&quot;");
    write!(page, "<!doctype html><meta http-equiv=refresh content=\"0;url={link}\">")?;
    let opener = std::env::var("BROWSER").ok().filter(|name| !name.is_empty());
    let mut command = Command::new(opener.as_deref().unwrap_or(OPENER));
    command.arg(page.path()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let (mut child, began) = (command.spawn().during("cannot open a browser")?, Instant::now());
    while began.elapsed() < HANDOVER && signals::check().is_ok() {
        if let Some(status) = child.try_wait()?.filter(|status| !status.success()) {
            return Err(std::io::Error::other(status.to_string())).during("cannot open a browser");
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
