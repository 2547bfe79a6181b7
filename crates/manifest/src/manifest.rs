//! The manifest format. `docs/reference/manifest.md` specifies it.

use std::path::{self, Path, PathBuf};

use sandbank_api::{
    Context, CreateSandbox, Error, ErrorCode, Grant, Limits, Mount, NetworkRules, RawPath, Result,
    SandboxSecret,
};

use crate::document::{Node, from_json, from_toml};
use crate::fields::{Field, Table, plain_key, read_text};
use crate::git::Repository;
use crate::mount;
use crate::mount_url::add_url;
use crate::service::services;
use crate::yaml::from_yaml;

const VERSION: u64 = 1;
const KEYS: &[&str] = &[
    "version",
    "image",
    "env",
    "secrets",
    "user",
    "cwd",
    "sudo",
    "services",
    "entrypoint",
    "limits",
    "nested",
    "durable",
    "track",
    "network",
    "repositories",
    "folders",
    "files",
    "grants",
    "mounts",
];

/// What a sandbox is to be made of. The default asks for nothing.
#[derive(Debug, Default)]
pub struct Manifest {
    settings: CreateSandbox,
    /// In the order in which they are put in.
    pub(crate) entries: Vec<Entry>,
}

#[derive(Debug)]
pub(crate) struct Entry {
    /// Where it stands in the manifest.
    pub place: String,
    pub path: RawPath,
    pub user: Option<String>,
    pub mode: Option<u32>,
    pub exclude: Vec<String>,
    /// The credentials that are to come in.
    pub include: Vec<String>,
    pub content: Content,
}

#[derive(Debug)]
pub(crate) enum Content {
    Text(String),
    LocalFile(PathBuf),
    EmptyFolder,
    LocalFolder(PathBuf),
    Repository(Repository),
}

impl Manifest {
    /// Reads the file, and the variables and key files that it names.
    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(file, &Self::text(file)?)
    }

    /// What [`Self::read`] would parse.
    pub fn text(file: &Path) -> Result<String> {
        syntax_of(file)
            .and_then(|_| read_text(file))
            .map_err(|error| in_manifest(file, error))
            // So that inline text is the same in a checkout on any system.
            .map(|text| text.replace("\r\n", "\n"))
    }

    /// Takes `text` for what `file` holds.
    pub fn parse(file: &Path, text: &str) -> Result<Self> {
        let parse = || {
            if text.trim().is_empty() {
                return Err(Error::invalid("it is empty"));
            }
            let file = path::absolute(file).typed()?;
            Self::from_document(syntax_of(&file)?(text)?, file.parent().unwrap_or(&file))
        };
        parse().map_err(|error| in_manifest(file, error))
    }

    /// Keeps only what may come from the client's variables, and so change while the file does not.
    pub fn only_variables(self) -> Self {
        let mut settings = CreateSandbox::default();
        (settings.env, settings.secrets) = (self.settings.env, self.settings.secrets);
        Self { settings, entries: Vec::new() }
    }

    /// Whether it has files, folders or repositories to put in.
    pub fn has_entries(&self) -> bool {
        !self.entries.is_empty()
    }

    pub(crate) fn from_document(node: Node, base: &Path) -> Result<Self> {
        let top = Field { place: String::new(), node }.table()?;
        // First, because a newer format will have keys that this one lacks.
        top.optional("version", check_version)?;
        top.refuse_unknown(KEYS)?;
        let mut settings = CreateSandbox::default();
        settings.image = top.optional("image", Field::text)?.map(|name| name.trim().into());
        for (name, value) in top.optional("env", |env| env.entries(str::to_owned))?.iter().flatten()
        {
            settings.env.insert(name.clone(), value.text()?);
        }
        for (name, field) in
            top.optional("secrets", |all| all.entries(str::to_owned))?.iter().flatten()
        {
            settings.secrets.insert(name.clone(), secret(name, field)?);
        }
        settings.user = top.optional("user", Field::text)?.map(|user| user.trim().into());
        settings.cwd = top.optional("cwd", Field::path)?;
        settings.sudo = top.optional("sudo", Field::flag)?;
        settings.services = top.optional("services", services)?.unwrap_or_default();
        settings.entrypoint = top.optional("entrypoint", Field::flag)?.unwrap_or_default();
        settings.limits = top.optional("limits", limits)?.unwrap_or_default();
        settings.nested = top.optional("nested", Field::flag)?.unwrap_or_default();
        settings.durable = top.optional("durable", Field::flag)?;
        settings.track = top.optional("track", Field::flag)?;
        settings.network = top.optional("network", network)?;
        settings.grants = top.each("grants", |field| grant(field, base))?;
        settings.mounts = top.each("mounts", |field| mount(field, base))?;
        let mut entries = top.each("repositories", |field| repository(field, base))?;
        entries.extend(top.each("folders", |field| folder(field, base))?);
        entries.extend(top.each("files", |field| file(field, base))?);
        Ok(Self { settings, entries })
    }

    /// Adds its settings to `request`. Where both have one, the request's stands.
    pub fn complete(&self, mut request: CreateSandbox) -> CreateSandbox {
        let CreateSandbox { image, mut env, limits, network, mut grants, mut mounts, .. } =
            self.settings.clone();
        request.image = request.image.or(image);
        request.user = request.user.or(self.settings.user.clone());
        request.cwd = request.cwd.or(self.settings.cwd.clone());
        request.sudo = request.sudo.or(self.settings.sudo);
        if !request.no_services {
            request.services =
                self.settings.services.clone().into_iter().chain(request.services).collect();
            request.entrypoint |= self.settings.entrypoint;
        }
        request.defer_services |= !self.entries.is_empty();
        request.network = request.network.or(network);
        request.nested |= self.settings.nested;
        request.durable = request.durable.or(self.settings.durable);
        request.track = request.track.or(self.settings.track);
        env.retain(|name, _| !request.secrets.contains_key(name));
        let secrets =
            self.settings.secrets.iter().filter(|(name, _)| !request.env.contains_key(*name));
        for (name, secret) in secrets {
            request.secrets.entry(name.clone()).or_insert_with(|| secret.clone());
        }
        env.append(&mut request.env);
        request.limits = Limits {
            memory: request.limits.memory.or(limits.memory),
            cpus: request.limits.cpus.or(limits.cpus),
            processes: request.limits.processes.or(limits.processes),
            disk: request.limits.disk.or(limits.disk),
        };
        let taken = request.grants.iter().map(|grant| &grant.path);
        let taken = taken.chain(request.mounts.iter().map(|mount| &mount.path));
        let taken = taken.chain(request.volumes.iter().map(|volume| &volume.path));
        let taken: Vec<_> = taken.map(RawPath::absolute).collect();
        grants.retain(|grant| !taken.contains(&grant.path.absolute()));
        mounts.retain(|mount| !taken.contains(&mount.path.absolute()));
        grants.append(&mut request.grants);
        mounts.append(&mut request.mounts);
        (request.env, request.grants, request.mounts) = (env, grants, mounts);
        request
    }
}

fn syntax_of(file: &Path) -> Result<fn(&str) -> Result<Node>> {
    match &*file.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
        "toml" => Ok(from_toml),
        "yaml" | "yml" => Ok(from_yaml),
        "json" => Ok(from_json),
        _ => Err(Error::invalid("its name must end in .toml, .yaml, .yml or .json")),
    }
}

fn in_manifest(file: &Path, error: Error) -> Error {
    error.during(format_args!("the manifest {}", RawPath::from(file)))
}

fn check_version(field: &Field) -> Result<()> {
    match field.count()? {
        VERSION => Ok(()),
        0 => Err(field.fault("the first version is 1")),
        newer => {
            let message = format!(
                "it is in format version {newer}, and this Sandbank reads up to {VERSION}; upgrade Sandbank"
            );
            Err(Error::new(ErrorCode::Unsupported, message))
        }
    }
}

/// Its hosts, or a table with those and the variable that has the value.
fn secret(name: &str, field: &Field) -> Result<SandboxSecret> {
    let host = |field: &Field| Ok(field.text()?.trim().to_owned());
    let (variable, hosts) = match field.node {
        Node::List(_) => (None, field.items().iter().map(host).collect::<Result<_>>()?),
        Node::Table(_) if field.table()?.get("value").is_none() => {
            let table = field.table_of(&["hosts", "env"])?;
            table.required("hosts", |_| Ok(()))?;
            (table.optional("env", Field::text)?, table.each("hosts", host)?)
        }
        _ => {
            return Err(field.fault(
                "expected a list of hosts, or a table with `hosts` and `env`; the value comes \
                 from a variable, never from the file",
            ));
        }
    };
    Ok(SandboxSecret { value: field.variable(variable.as_deref().unwrap_or(name))?.into(), hosts })
}

fn limits(field: &Field) -> Result<Limits> {
    let table = field.table_of(&["memory", "cpus", "processes", "disk"])?;
    Ok(Limits {
        memory: table.optional("memory", Field::size)?,
        cpus: table.optional("cpus", Field::number)?,
        processes: table.optional("processes", Field::count)?,
        disk: table.optional("disk", Field::size)?,
    })
}

fn network(field: &Field) -> Result<NetworkRules> {
    let mut rules = NetworkRules::default();
    if !matches!(field.node, Node::Table(_)) || field.text().is_ok() {
        let expected = |_| field.fault("expected true, false, or a table with `allow` or `deny`");
        rules.enabled = field.flag().map_err(expected)?;
        return Ok(rules);
    }
    let table = field.table_of(&["enabled", "allow", "deny"])?;
    let entry = |field: &Field| Ok(field.text()?.trim().to_owned());
    rules.enabled = table.optional("enabled", Field::flag)?.unwrap_or(true);
    rules.deny = table.each("deny", entry)?;
    // Taken as absent, a list whose entries were all struck out would allow everything.
    rules.allow = match field.entries(plain_key)?.get("allow") {
        Some(allow) if allow.node == Node::Null => {
            return Err(allow.fault("write [] to allow nothing, or leave the key out"));
        }
        allow => allow.map(|_| table.each("allow", entry)).transpose()?,
    };
    Ok(rules)
}

fn grant(field: &Field, base: &Path) -> Result<Grant> {
    let table = field.table_of(&["host_path", "path", "read_only"])?;
    Ok(Grant {
        host_path: table.required("host_path", |field| local_path(field, base))?.as_path().into(),
        path: table.required("path", Field::path)?,
        read_only: table.optional("read_only", Field::flag)?.unwrap_or(true),
    })
}

fn mount(field: &Field, base: &Path) -> Result<Mount> {
    let mut table = field.table()?;
    let kind = add_url(&table.required("url", Field::text)?, &mut table)?;
    table.refuse_unknown(&[vec!["url", "path"], kind.keys()].concat())?;
    mount::read(table.required("path", Field::path)?, kind, &table, base)
}

fn repository(field: &Field, base: &Path) -> Result<Entry> {
    let table = field.table_of(&["path", "url", "ref", "subpath", "exclude", "user"])?;
    entry(field, &table, Content::Repository(Repository::read(&table, base)?))
}

fn folder(field: &Field, base: &Path) -> Result<Entry> {
    let table = field.table_of(&["path", "source", "exclude", "include", "mode", "user"])?;
    let content = match table.optional("source", |field| source(field, base, true))? {
        Some(folder) => Content::LocalFolder(folder),
        None if let Some(key) =
            ["exclude", "include"].iter().find(|it| table.get(it).is_some()) =>
        {
            return Err(table.fault(format!("`{key}` needs a `source`")));
        }
        None => Content::EmptyFolder,
    };
    entry(field, &table, content)
}

fn file(field: &Field, base: &Path) -> Result<Entry> {
    let table = field.table_of(&["path", "content", "source", "mode", "user"])?;
    table.refuse_both("content", "source")?;
    let local = table.optional("source", |field| source(field, base, false))?;
    let text = table.optional("content", Field::text)?;
    let content = local.map(Content::LocalFile).or(text.map(Content::Text));
    entry(field, &table, content.ok_or_else(|| table.fault("give `content` or `source`"))?)
}

fn entry(field: &Field, table: &Table, content: Content) -> Result<Entry> {
    Ok(Entry {
        place: field.place.clone(),
        path: table.required("path", Field::path)?,
        user: table.optional("user", Field::text)?,
        mode: table.optional("mode", Field::mode)?,
        exclude: table.each("exclude", Field::text)?,
        include: table.each("include", Field::text)?,
        content,
    })
}

fn local_path(field: &Field, base: &Path) -> Result<PathBuf> {
    match field.text()? {
        text if text.is_empty() => {
            Err(field.fault("it is empty; write . for the manifest's folder"))
        }
        text => Ok(base.join(text).components().collect()),
    }
}

/// Looked at now, so that a slip shows before a sandbox is made.
fn source(field: &Field, base: &Path, folder: bool) -> Result<PathBuf> {
    let path = local_path(field, base)?;
    let name = RawPath::from(&*path);
    match path.metadata().during(&name).map_err(|error| field.locate(error))?.is_dir() {
        true if !folder => Err(field.fault(format!("{name} is a folder; list it in `folders`"))),
        false if folder => Err(field.fault(format!("{name} is a file; list it in `files`"))),
        _ => Ok(path),
    }
}
