//! `sandbank env`

use std::collections::BTreeMap;

use sandbank_api::local::{KEY_VARIABLE, variable};
use sandbank_api::{CreateVercelToken, Error, ErrorCode, Result, ServerAddress};
use sandbank_client::Client;

use crate::arguments::parse_seconds;
use crate::signals;
use crate::stdio::{note, print_json, print_line, quoted};

const URLS: [&str; 3] = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"];
const DOMAIN: &str = "E2B_DOMAIN";
const KEY: &str = "E2B_API_KEY";
/// Older SDKs refuse a key of another form than E2B's unless this is false.
const CHECK_KEY: &str = "E2B_VALIDATE_API_KEY";
/// While this is true, the SDKs call no server.
const DEBUG: &str = "E2B_DEBUG";
const VERCEL: [&str; 4] =
    ["SANDBANK_VERCEL_URL", "VERCEL_TOKEN", "VERCEL_TEAM_ID", "VERCEL_PROJECT_ID"];
/// Vercel's SDK prefers this to its token, and would send it to the server.
const VERCEL_OIDC: &str = "VERCEL_OIDC_TOKEN";

#[derive(clap::Args)]
pub struct Arguments {
    /// Add those of Vercel's SDK. They replace your own for Vercel, so they are not the default
    #[arg(long)]
    vercel: bool,
    /// How long the token for Vercel's SDK holds, like 2h or 30d [default: 1d]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds, requires = "vercel")]
    valid_for: Option<f64>,
    /// Print what removes the variables, and let a private server end once idle
    #[arg(long, conflicts_with = "json")]
    unset: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { vercel, valid_for, unset, json }: Arguments) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    let is_local = is_local(&client);
    if unset {
        let others = VERCEL.into_iter().filter(|_| vercel || variable(VERCEL[0]).is_some());
        let names: Vec<_> =
            URLS.into_iter().chain([DOMAIN, KEY, CHECK_KEY]).chain(others).collect();
        print_line(format_args!("unset {}", names.join(" ")))?;
        return if is_local { client.close_port(&control) } else { Ok(()) }.map(|()| 0);
    }
    let address = client.open_port(&control)?;
    let url = url_for(&client, &address);
    let key = key_for(&client, &address, is_local)?;
    advise(&address, url);

    let mut variables = BTreeMap::from(URLS.map(|name| (name, url.to_owned())));
    variables.extend([(DOMAIN, address.domain.clone()), (KEY, key.clone())]);
    if !has_e2b_form(&key) {
        variables.insert(CHECK_KEY, "false".into());
        note(format_args!(
            "the key is not e2b_ and hex digits, so {CHECK_KEY} turns that check off; \
             for an SDK that still refuses it, give the server a key of that form"
        ));
    }
    if variable(DEBUG).is_some() {
        variables.insert(DEBUG, "false".into());
    }
    if vercel {
        let mut request = CreateVercelToken::default();
        request.valid_for = valid_for;
        let token = client.create_vercel_token(&request, &control)?.token.expose().to_owned();
        let values = [format!("{url}/vercel"), token, "sandbank".into(), "sandbank".into()];
        variables.extend(VERCEL.into_iter().zip(values));
        variables.extend(variable(VERCEL_OIDC).map(|_| (VERCEL_OIDC, String::new())));
    }
    let line = |(name, value): (&&str, &String)| format!("export {name}={}", quoted(value));
    let lines = || variables.iter().map(line).collect::<Vec<_>>().join("\n");
    if json { print_json(&variables) } else { print_line(lines()) }.map(|()| 0)
}

pub fn is_local(client: &Client) -> bool {
    client.url().to_ascii_lowercase().starts_with("unix:")
}

pub fn url_for<'a>(client: &'a Client, address: &'a ServerAddress) -> &'a str {
    if is_local(client) { &address.url } else { client.url().trim_end_matches('/') }
}

/// The key that is kept in the data folder may hold on the Unix socket alone.
pub fn key_for(client: &Client, address: &ServerAddress, is_local: bool) -> Result<String> {
    let key =
        if address.takes_key || !is_local { client.api_key()? } else { variable(KEY_VARIABLE) };
    key.ok_or_else(|| {
        let message = format!("the server's port has a key of its own; set {KEY_VARIABLE} to it");
        Error::new(ErrorCode::Unauthorized, message)
    })
}

fn advise(address: &ServerAddress, url: &str) {
    if address.is_private {
        note(
            "the private server now has a port, and stays until it has been idle for a day; \
             to undo this: eval \"$(sandbank env --unset)\"",
        );
    }
    let place = url.split_once("://").map_or(url, |(_, place)| place);
    if place.contains('/') {
        note(
            "E2B's signed URLs lose the path in the server's URL; give the server a name of its own",
        );
    }
    let is_loopback =
        |place: &str| ["localhost", "127.", "[::1]"].iter().any(|it| place.starts_with(it));
    if is_loopback(&address.domain) && !is_loopback(place) {
        note(
            "get_host will work only on the server's machine, until its config has network.domain",
        );
    }
    if variable("SANDBANK_CA_FILE").is_some() {
        note("E2B's SDKs trust a private certificate by SSL_CERT_FILE or NODE_EXTRA_CA_CERTS");
    }
}

fn has_e2b_form(key: &str) -> bool {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    key.strip_prefix("e2b_").is_some_and(|rest| !rest.is_empty() && rest.bytes().all(is_digit))
}
