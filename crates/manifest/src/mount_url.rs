//! Mounts spelt as URLs. No error repeats a URL, which may hold a key by mistake.

use std::path::Path;

use percent_encoding::percent_decode_str;
use sandbank_api::{Error, Mount, Result};

use crate::document::Node;
use crate::fields::{Field, Table, plain_key};
use crate::mount::{self, Kind};

/// Fields that belong together, each with the variables that may hold it.
type Group = &'static [(&'static str, &'static [&'static str])];

const AWS_KEY_ID: &[&str] = &["AWS_ACCESS_KEY_ID"];
const AWS_SECRET: &[&str] = &["AWS_SECRET_ACCESS_KEY"];

/// The settings that variables give, and the ways to sign in, of which the first found is used.
fn variables(kind: Kind) -> (Group, &'static [Group]) {
    match kind {
        Kind::S3 => (
            &[
                ("endpoint_url", &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]),
                ("region", &["AWS_REGION", "AWS_DEFAULT_REGION"]),
            ],
            &[&[
                ("access_key_id", AWS_KEY_ID),
                ("secret_access_key", AWS_SECRET),
                ("session_token", &["AWS_SESSION_TOKEN"]),
            ]],
        ),
        Kind::R2 => (
            &[("account_id", &["R2_ACCOUNT_ID", "CLOUDFLARE_ACCOUNT_ID"])],
            &[
                &[
                    ("access_key_id", &["R2_ACCESS_KEY_ID"]),
                    ("secret_access_key", &["R2_SECRET_ACCESS_KEY"]),
                ],
                &[("access_key_id", AWS_KEY_ID), ("secret_access_key", AWS_SECRET)],
            ],
        ),
        Kind::Gs => (
            &[],
            &[
                &[
                    ("access_id", &["GS_ACCESS_KEY_ID"]),
                    ("secret_access_key", &["GS_SECRET_ACCESS_KEY"]),
                ],
                &[("access_token", &["GOOGLE_OAUTH_ACCESS_TOKEN", "CLOUDSDK_AUTH_ACCESS_TOKEN"])],
                &[("service_account_file", &["GOOGLE_APPLICATION_CREDENTIALS"])],
            ],
        ),
        Kind::Az => (
            &[
                ("account", &["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]),
                ("endpoint", &["AZURE_STORAGE_SERVICE_ENDPOINT"]),
            ],
            &[
                &[("account_key", &["AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"])],
                &[("sas_token", &["AZURE_STORAGE_SAS_TOKEN"])],
            ],
        ),
        Kind::Box => (
            &[],
            &[
                &[("access_token", &["BOX_ACCESS_TOKEN"])],
                &[
                    ("client_id", &["BOX_CLIENT_ID"]),
                    ("client_secret", &["BOX_CLIENT_SECRET"]),
                    ("token", &["BOX_TOKEN"]),
                ],
            ],
        ),
    }
}

/// Reads `s3://bucket/prefix?field=value:/path[:rw]`; the query may come last instead. Unless it
/// names a profile, what it leaves out comes from `variable`.
pub fn parse_mount_argument(
    text: &str,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Mount> {
    let (head, query) = text.split_once('?').unwrap_or((text, ""));
    let (url, path, read_only) = match (split_path(head), split_path(query)) {
        (Some((url, path, read_only)), _) => (format!("{url}?{query}"), path, read_only),
        (None, Some((query, path, read_only))) => (format!("{head}?{query}"), path, read_only),
        (None, None) => {
            return Err(Error::invalid(
                "write it like s3://bucket/prefix:/mnt/data, with :rw added to allow writes",
            ));
        }
    };
    let mut table = Field { place: String::new(), node: Node::Table(Vec::new()) }.table()?;
    let kind = add_url(&url, &mut table)?;
    if let Some(read_only) = read_only {
        table.add("read_only", &read_only.to_string())?;
    }
    table.refuse_unknown(&kind.keys())?;
    if table.get("profile").is_none() {
        add_variables(kind, &mut table, &variable)?;
    }
    mount::read(path.into(), kind, &table, Path::new(""))
}

/// What stands before `:/path`, the path, and what `:ro` or `:rw` says of being read-only.
fn split_path(text: &str) -> Option<(&str, &str, Option<bool>)> {
    let (text, read_only) = match text.rsplit_once(':')? {
        (before, "ro") => (before, Some(true)),
        (before, "rw") => (before, Some(false)),
        _ => (text, None),
    };
    let (before, path) = text.rsplit_once(':')?;
    (path.starts_with('/') && !path.starts_with("//")).then_some((before, path, read_only))
}

/// Adds the fields that `url` spells. Its prefix is taken as it stands, as `aws s3` takes it.
pub fn add_url(url: &str, table: &mut Table) -> Result<Kind> {
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let (scheme, rest) = address.split_once("://").unwrap_or_default();
    let kind = match &*scheme.trim().to_lowercase() {
        "s3" => Kind::S3,
        "r2" => Kind::R2,
        "gs" => Kind::Gs,
        "az" => Kind::Az,
        "box" => Kind::Box,
        _ => {
            return Err(table.fault("the URL must start with s3://, r2://, gs://, az:// or box://"));
        }
    };
    let (top, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if top.contains([':', '@']) {
        return Err(table.fault(format!(
            "the URL must start with the {}; a key or a host has no place there",
            kind.top()
        )));
    }
    for (key, value) in [(kind.top(), top), ("prefix", prefix)] {
        if !value.is_empty() {
            table.add(key, value)?;
        }
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, "true"));
        let key = plain_key(key);
        if kind.secrets().contains(&&*key) {
            return Err(table.fault(format!(
                "`{key}` must stay out of URLs, which others can see; take it from an environment \
                 variable, or use a profile"
            )));
        }
        let value = percent_decode_str(value).decode_utf8();
        table.add(&key, &value.map_err(|_| table.fault("the query is not UTF-8"))?)?;
    }
    Ok(kind)
}

fn add_variables(
    kind: Kind,
    table: &mut Table,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<()> {
    let value = |names: &[&str]| {
        names.iter().filter_map(|name| variable(name)).find(|value| !value.is_empty())
    };
    let found = |group: Group| -> Vec<_> {
        group.iter().filter_map(|(key, names)| Some((*key, value(names)?))).collect()
    };
    let (settings, ways) = variables(kind);
    let mut fields = found(settings);
    let signs_in = ["service_account_file", "box_config_file", "identity_client_id"];
    if signs_in.iter().all(|key| table.get(key).is_none()) {
        fields.extend(
            ways.iter().copied().map(found).find(|way| !way.is_empty()).unwrap_or_default(),
        );
    }
    fields.retain(|(key, _)| table.get(key).is_none());
    fields.iter().try_for_each(|(key, value)| table.add(key, value))
}
