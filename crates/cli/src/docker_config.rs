//! The credentials that `docker login` has kept for a registry.
//!
//! By hand, so that a login goes only to the very host and port that it was made for.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandbank_api::text::decode;
use sandbank_api::{Context, Error, RawPath, Result, Secret};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::stdio::{note, printable};

const HUB: &str = "docker.io";
/// What Docker files the Hub's login under.
const HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Deserialize)]
pub struct Login {
    #[serde(rename = "Username")]
    pub username: String,
    #[serde(rename = "Secret")]
    pub password: Secret,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Auth>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    /// `username:password`, in base64.
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

/// A config that cannot be used is only warned of, because the image may need no login.
pub fn login_for(image: &str) -> Option<Login> {
    let folder = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
    let folder = folder.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")))?;
    let file = folder.join("config.json");
    read(&file, &registry_of(image)?).unwrap_or_else(|error| {
        let (file, cause) = (RawPath::from(&*file), printable(&error.message));
        note(format_args!("warning: no login is taken from {file}: {cause}"));
        None
    })
}

/// `None` for what is no plain reference, lest the server read another host out of it.
fn registry_of(image: &str) -> Option<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:/@[]".contains(&byte);
    if !image.bytes().all(is_plain) || image.contains("//") {
        return None;
    }
    match image.split_once('/') {
        Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => Some(host(first)),
        Some((first, _)) if first != first.to_lowercase() => None,
        _ => Some(HUB.into()),
    }
}

/// A key of the config is a host, or a URL.
fn host(key: &str) -> String {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    match key.split_once('/').map_or(key, |(host, _)| host).to_lowercase() {
        host if host == "index.docker.io" || host == "registry-1.docker.io" => HUB.into(),
        host => host,
    }
}

/// The error quotes nothing, because it could be a secret.
fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_str(&decode(json)?).map_err(|error| {
        Error::invalid(format!("it is not the expected JSON, at line {}", error.line()))
    })
}

fn entry<'a, T>(entries: &'a BTreeMap<String, T>, registry: &str) -> Option<&'a T> {
    let by_url = || entries.iter().find(|(key, _)| host(key) == registry).map(|(_, entry)| entry);
    entries.get(registry).or_else(by_url)
}

fn read(file: &Path, registry: &str) -> Result<Option<Login>> {
    let config: Config = match fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => parse(&bytes.typed()?)?,
    };
    let login = match entry(&config.cred_helpers, registry).unwrap_or(&config.creds_store).as_str()
    {
        "" => entry(&config.auths, registry).map(Auth::login).transpose()?,
        helper => {
            let program = format!("docker-credential-{helper}");
            ask(&program, if registry == HUB { HUB_KEY } else { registry }).during(&program)?
        }
    };
    match login {
        Some(login) if login.username == IDENTITY_TOKEN => {
            Err(Error::invalid("identity tokens are not supported; use --username"))
        }
        login => Ok(login.filter(|login| !login.username.is_empty())),
    }
}

/// The user name that marks the secret as a token for OAuth's refresh flow.
const IDENTITY_TOKEN: &str = "<token>";

impl Auth {
    fn login(&self) -> Result<Login> {
        let login =
            |name: &str, secret: &str| Login { username: name.into(), password: secret.into() };
        if !self.identitytoken.is_empty() {
            return Ok(login(IDENTITY_TOKEN, &self.identitytoken));
        }
        if self.auth.is_empty() {
            return Ok(login(&self.username, &self.password));
        }
        let pair = BASE64_STANDARD.decode(self.auth.trim()).ok();
        let pair = pair.and_then(|bytes| String::from_utf8(bytes).ok());
        let halves = pair.as_deref().and_then(|pair| pair.split_once(':'));
        let login = halves.map(|(name, secret)| login(name, secret));
        login.ok_or_else(|| Error::invalid("`auth` is not USERNAME:PASSWORD in base64"))
    }
}

fn ask(program: &str, registry: &str) -> Result<Option<Login>> {
    let mut command = Command::new(program);
    let mut helper =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().typed()?;
    // A helper that does not read says why by its status.
    let _ = helper.stdin.take().map(|mut input| input.write_all(registry.as_bytes()));
    match helper.wait_with_output().typed()? {
        output if output.status.success() => parse(&output.stdout).map(Some),
        output if output.stdout.starts_with(b"credentials not found") => Ok(None),
        output => Err(Error::invalid(format!("it failed ({})", output.status))),
    }
}

#[test]
fn a_login_is_for_one_host_and_port() {
    for (image, registry) in [
        ("python:3.12", Some(HUB)),
        ("team/app", Some(HUB)),
        ("index.docker.io/team/app", Some(HUB)),
        ("docker.io.example/app", Some("docker.io.example")),
        ("Registry.Example:5000/docker.io/app", Some("registry.example:5000")),
        ("localhost/app", Some("localhost")),
        ("Registry/app", None),
        ("https://registry.example/app", None),
    ] {
        assert_eq!(registry_of(image).as_deref(), registry, "{image}");
    }
    let keys = [HUB_KEY, "https://a.example:5000/v2/"];
    let entries = BTreeMap::from(keys.map(|key| (key.to_owned(), key)));
    assert_eq!(entry(&entries, HUB), Some(&keys[0]));
    assert_eq!(entry(&entries, "a.example:5000"), Some(&keys[1]));
    assert_eq!(entry(&entries, "a.example"), None);
}
