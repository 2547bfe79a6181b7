//! Arguments that several commands share, and how their values are spelt.

mod services;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use clap::Args;
use sandbank_api::{
    Compression, Context, CreateSandbox, Error, Grant, Limits, Mount, NetworkRules, RawPath,
    Result, SandboxSecret, VolumeMount, is_variable_name, parse_size,
};
use sandbank_manifest::{Manifest, parse_mount_argument};

pub const MOUNT_SYNTAX: &str = "URL:PATH[:rw]";
pub const SECRET_SYNTAX: &str = "NAME@HOST[,HOST]";

/// What a new sandbox is made of.
#[derive(Args, Clone)]
#[command(next_help_heading = "Sandbox")]
pub struct SandboxArguments {
    /// A TOML, YAML or JSON file that declares the sandbox; other options come before it
    #[arg(long, value_name = "FILE")]
    pub manifest: Option<PathBuf>,
    /// An OCI image, pulled if it is missing, or the name of a snapshot [default: host]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Start with this snapshot's files
    #[arg(long)]
    snapshot: Option<String>,
    /// The limit on memory, like 2GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The limit on processor time, in cores, like 0.5
    #[arg(long, value_name = "CORES")]
    cpus: Option<f64>,
    /// The limit on processes and threads
    #[arg(long, value_name = "COUNT")]
    processes: Option<u64>,
    /// The limit on disk space, like 10GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk: Option<u64>,
    /// Let no process become root or another user; --user root still works
    #[arg(long)]
    no_sudo: bool,
    /// Allow that, although the template or the manifest does not
    #[arg(long, conflicts_with = "no_sudo")]
    sudo: bool,
    /// Let commands make user namespaces and mounts, as bubblewrap and Chromium do
    #[arg(long)]
    nested: bool,
    /// Whether what is synced outlives a power cut [default: true, but false for a run without --keep]
    #[arg(long, value_name = "BOOL")]
    durable: Option<bool>,
    /// Show a folder of the server's machine at PATH; its config must allow it
    #[arg(long, value_name = "HOST:PATH[:rw]")]
    grant: Vec<OsString>,
    /// Show a bucket at PATH, like s3://bucket/prefix:/mnt/data; see `sandbank mount --help`
    #[arg(long, value_name = MOUNT_SYNTAX)]
    mount: Vec<String>,
    /// Show a volume at PATH; :frozen gives a read-only copy as of the start
    #[arg(long, value_name = "NAME:PATH[:ro|:frozen]", value_parser = parse_volume)]
    volume: Vec<VolumeMount>,
    /// Let it use your variable NAME in HTTPS requests to HOST, without seeing its value
    #[arg(long, value_name = SECRET_SYNTAX)]
    secret: Vec<String>,
    /// Let no connection out
    #[arg(long, conflicts_with_all = ["allow", "deny"])]
    no_network: bool,
    /// Let connections out, whatever the rules of the snapshot or the manifest
    #[arg(long, conflicts_with = "no_network")]
    network: bool,
    /// Let connections out only to these: an address, a CIDR, a name, or *. and a name
    #[arg(long, value_name = "ENTRY")]
    allow: Vec<String>,
    /// Let no connection out to this; it wins over --allow
    #[arg(long, value_name = "ENTRY")]
    deny: Vec<String>,
    #[command(flatten)]
    services: services::ServiceArguments,
}

impl SandboxArguments {
    /// The request has the manifest's settings too.
    pub fn request(self) -> Result<(CreateSandbox, Manifest)> {
        let manifest = self.manifest.as_deref().map(Manifest::read).transpose()?;
        let manifest = manifest.unwrap_or_default();
        Ok((self.request_over(&manifest, None)?, manifest))
    }

    /// The options come before `manifest`, and that before `rules`.
    pub fn request_over(
        self,
        manifest: &Manifest,
        rules: Option<NetworkRules>,
    ) -> Result<CreateSandbox> {
        let Self { image, snapshot, memory, cpus, processes, disk, grant, mount, .. } = self;
        let mut request = CreateSandbox::default();
        (request.image, request.snapshot) = (image, snapshot);
        request.limits = Limits { memory, cpus, processes, disk };
        request.grants = grant.iter().map(|text| parse_grant(text)).collect::<Result<_>>()?;
        request.mounts = mount.iter().map(|text| parse_mount(text)).collect::<Result<_>>()?;
        request.volumes = self.volume;
        request.secrets = secrets(&self.secret)?;
        (request.nested, request.durable) = (self.nested, self.durable);
        request.sudo = (self.sudo || self.no_sudo).then_some(self.sudo);
        request.no_services = self.services.no_services;
        let mut request = manifest.complete(request);
        request.network = request.network.take().or(rules);
        self.services.apply(&mut request)?;
        // Rule by rule, or a --deny would drop the manifest's allow list and so open more.
        if self.network {
            (request.network, request.replace_network) = (Some(NetworkRules::default()), true);
        }
        if self.no_network {
            request.network.get_or_insert_default().enabled = false;
        }
        if !self.allow.is_empty() {
            let rules = request.network.get_or_insert_default();
            (rules.enabled, rules.allow) = (true, Some(self.allow));
        }
        if !self.deny.is_empty() {
            request.network.get_or_insert_default().deny.extend(self.deny);
        }
        Ok(request)
    }
}

/// For commands that have no `--user` and `--cwd` of their own.
#[derive(Args)]
pub struct DefaultArguments {
    /// Whom commands and file calls act as by default [default: the image's USER, or user]
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Where commands and relative paths start [default: the image's WORKDIR, or /workspace]
    #[arg(long, value_name = "PATH")]
    cwd: Option<OsString>,
}

impl DefaultArguments {
    pub fn apply(self, request: &mut CreateSandbox) {
        request.user = self.user.or(request.user.take());
        request.cwd = self.cwd.as_deref().map(raw).or(request.cwd.take());
    }
}

/// Not left to clap, whose errors repeat the value.
pub fn parse_mount(text: &str) -> Result<Mount> {
    parse_mount_argument(text, |name| std::env::var(name).ok())
        .map_err(|error| error.during("the mount"))
}

fn parse_grant(text: &OsStr) -> Result<Grant> {
    let bytes = text.as_bytes();
    let writable = bytes.strip_suffix(b":rw");
    match split_at_last_colon(writable.or(bytes.strip_suffix(b":ro")).unwrap_or(bytes)) {
        Some((host, inside)) if !host.is_empty() && !inside.is_empty() => {
            let host = path::absolute(OsStr::from_bytes(host)).during("--grant")?;
            Ok(Grant {
                host_path: host.as_path().into(),
                path: inside.into(),
                read_only: writable.is_none(),
            })
        }
        _ => Err(Error::invalid(format!(
            "--grant {} must look like /data:/mnt/data, with :rw added to allow writes",
            raw(text)
        ))),
    }
}

fn parse_volume(text: &str) -> Result<VolumeMount> {
    let split = text.rsplit_once(':').filter(|(_, mode)| ["ro", "rw", "frozen"].contains(mode));
    let (place, mode) = split.unwrap_or((text, "rw"));
    match place.split_once(':') {
        Some((volume, path)) if !volume.is_empty() && !path.is_empty() && !path.contains(':') => {
            Ok(VolumeMount {
                volume: volume.into(),
                path: path.into(),
                read_only: mode != "rw",
                frozen: mode == "frozen",
            })
        }
        _ => {
            Err(Error::invalid("write it like cache:/mnt/cache, with :ro or :frozen added or not"))
        }
    }
}

pub fn split_at_last_colon(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = bytes.iter().rposition(|byte| *byte == b':')?;
    Some((&bytes[..colon], &bytes[colon + 1..]))
}

pub fn raw(text: &OsStr) -> RawPath {
    text.as_bytes().into()
}

/// Reads `NAME=VALUE`, or `NAME` for the value that this process has.
pub fn environment(variables: &[String]) -> Result<BTreeMap<String, String>> {
    let pair = |text: &String| match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => std::env::var(text).map(|value| (text.clone(), value)).map_err(|error| {
            Error::invalid(format!("--env {text}: {error}; set it, or write {text}=VALUE"))
        }),
    };
    variables.iter().map(pair).collect()
}

/// Reads each `NAME@HOST`, with the value that this process has. Not left to clap, whose errors
/// repeat what may be the value.
pub fn secrets(arguments: &[String]) -> Result<BTreeMap<String, SandboxSecret>> {
    let mut secrets = BTreeMap::<String, SandboxSecret>::new();
    for argument in arguments {
        let parts = argument.split_once('@').filter(|(name, _)| is_variable_name(name));
        let (name, hosts) = parts.ok_or_else(|| {
            Error::invalid(
                "write --secret like API_KEY@api.example.com: the name of a variable, with no $ \
                 and no value, and the hosts that it is for",
            )
        })?;
        let value = std::env::var(name).map_err(|_| {
            // With `$NAME@HOST`, the shell has put the value here.
            let is_usual = !name.contains(|letter: char| letter.is_ascii_lowercase());
            let shown = if is_usual { name } else { "before the @" };
            Error::invalid(format!("--secret: the variable {shown} is not set, or is not text"))
        })?;
        let new = SandboxSecret { value: value.into(), hosts: Vec::new() };
        secrets.entry(name.into()).or_insert(new).hosts.extend(hosts.split(',').map(String::from));
    }
    Ok(secrets)
}

/// The changes of an update that sets each of these secrets.
pub fn secret_changes(
    secrets: BTreeMap<String, SandboxSecret>,
) -> BTreeMap<String, Option<SandboxSecret>> {
    secrets.into_iter().map(|(name, secret)| (name, Some(secret))).collect()
}

/// Reads a number of seconds, or a duration with units.
pub fn parse_seconds(text: &str) -> Result<f64> {
    let with_units = || humantime::parse_duration(text).ok().map(|duration| duration.as_secs_f64());
    let seconds = text.trim().parse::<f64>().ok().or_else(with_units);
    seconds
        .filter(|seconds| seconds.is_finite() && *seconds > 0.0)
        .ok_or_else(|| Error::invalid("give a time above zero, like 90, 90s or \"1h 30m\""))
}

/// How a tar is compressed.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Gzip,
    Zstd,
}

impl From<Format> for Compression {
    fn from(format: Format) -> Self {
        match format {
            Format::Gzip => Self::Gzip,
            Format::Zstd => Self::Zstd,
        }
    }
}

/// One end of a copy.
#[derive(Debug, PartialEq)]
pub enum Location {
    /// `-`: standard input or output.
    Stream,
    Local(PathBuf),
    Remote {
        id: String,
        path: RawPath,
    },
}

impl Location {
    /// As in scp, a colon before any slash marks a remote path.
    pub fn parse(text: &OsStr) -> Self {
        let bytes = text.as_bytes();
        match bytes.iter().position(|byte| b":/".contains(byte)) {
            Some(colon @ 1..) if bytes[colon] == b':' => {
                let path = Some(&bytes[colon + 1..]).filter(|path| !path.is_empty());
                let id = String::from_utf8_lossy(&bytes[..colon]).into_owned();
                Self::Remote { id, path: path.unwrap_or(b".").into() }
            }
            _ if bytes == b"-" => Self::Stream,
            _ => Self::Local(text.into()),
        }
    }
}

/// Reads `ID:PATH`, or `ID` for its folder.
pub fn remote_path(text: &OsStr) -> Result<(String, RawPath)> {
    match Location::parse(text) {
        Location::Remote { id, path } => Ok((id, path)),
        Location::Local(id) if !id.as_os_str().as_bytes().contains(&b'/') => {
            Ok((id.to_string_lossy().into_owned(), ".".into()))
        }
        _ => Err(Error::invalid(format!(
            "{} names no sandbox; write ID:PATH, with an id from `sandbank ls`",
            raw(text)
        ))),
    }
}

pub fn local_name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_colon_before_any_slash_names_a_sandbox() {
        let parse = |text: &str| Location::parse(text.as_ref());
        let remote = |path: &str| Location::Remote { id: "box".into(), path: path.into() };
        assert_eq!(parse("box:a:b/c"), remote("a:b/c"));
        assert_eq!(parse("box:"), remote("."));
        assert_eq!(parse("./box:a"), Location::Local("./box:a".into()));
        assert_eq!(parse("-"), Location::Stream);
    }

    #[test]
    fn a_grant_is_read_only_unless_it_says_otherwise() {
        let grant =
            |read_only| Ok(Grant { host_path: "/a:b".into(), path: "/c".into(), read_only });
        assert_eq!(parse_grant("/a:b:/c".as_ref()), grant(true));
        assert_eq!(parse_grant("/a:b:/c:rw".as_ref()), grant(false));
        assert!(parse_grant("/a:rw".as_ref()).is_err());
    }

    #[test]
    fn times_take_units_and_must_be_positive() {
        assert_eq!(["1.5", "1m 30s"].map(parse_seconds), [Ok(1.5), Ok(90.0)]);
        assert!(["0", "-1", "nan", "inf", "soon"].iter().all(|text| parse_seconds(text).is_err()));
    }
}
