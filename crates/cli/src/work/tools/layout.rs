//! How toolchains are laid out, and which parts of each may be shown.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use sandbank_manifest::is_credential;

/// What `make install` fills, and a virtual environment.
const PREFIX_PARTS: &[&str] =
    &["bin", "include", "lib", "lib64", "libexec", "share", "ssl", "pyvenv.cfg"];
/// Of pyenv, and the version managers that are modelled on it.
#[rustfmt::skip]
const MANAGER_PARTS: &[&str] = &[
    "bin", "lib", "libexec", "shims", "versions", "version", "installs", "plugins", "pyenv.d",
    "rbenv.d", "completions",
];
pub const RUSTUP_PARTS: &[&str] = &["toolchains", "settings.toml", "update-hashes"];

/// Where installers keep tokens inside a toolchain. Conda's `state` and `env_vars.sh` hold variables.
#[rustfmt::skip]
const PRIVATE_NAMES: &[&str] = &[
    ".git", ".condarc", "condarc", "condarc.d", ".mambarc", "npmrc", "pip.conf", "uv.toml",
    "uv-receipt.toml", "credentials", "credentials.toml", "auth.json", "state", "history",
    "env_vars.sh", "pkgs",
];
/// Folders of settings, and folders that hold a toolchain in each of their own.
const SETTINGS: &[&str] = &["etc", "conda", "activate.d", "conda-meta"];
const COLLECTIONS: &[&str] = &["versions", "envs", "installs", "plugins", "toolchains"];

/// How much of a path is shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// All but its credentials.
    Whole,
    /// Likewise, but only these names at its top.
    Parts(&'static [&'static str]),
    /// Only the programs and libraries at its top.
    Programs,
    File,
    Cache,
}

impl Shape {
    /// Of a folder that is the top of a toolchain.
    pub fn of(folder: &Path) -> Option<Self> {
        let has = |name: &str| folder.join(name).exists();
        let has_python = || {
            let names = names_in(&folder.join("lib")).unwrap_or_default();
            names.iter().any(|name| is_python(name))
        };
        if has("conda-meta")
            || has("condabin")
            || has("bin/go") && (has("VERSION") || has("pkg/tool"))
            || has("bin/java") && has("release")
            || folder.ends_with("node_modules")
        {
            Some(Self::Whole)
        } else if has("shims") && (has("versions") || has("installs")) {
            Some(Self::Parts(MANAGER_PARTS))
        } else if has("pyvenv.cfg")
            || has("bin") && (has("bin/node") || has("lib/node_modules") || has_python())
        {
            Some(Self::Parts(PREFIX_PARTS))
        } else {
            None
        }
    }

    /// Whether a toolchain of this shape has `inside`, which is relative.
    pub fn covers(self, inside: &Path) -> bool {
        match (self, inside.iter().next()) {
            (Self::Parts(parts), Some(first)) => is_among(first, parts),
            _ => true,
        }
    }

    /// The relative paths in `top` that must not show, but for those that are tools themselves.
    /// `None` if it cannot be read.
    pub fn hidden(self, top: &Path, is_tool: impl Fn(&Path) -> bool) -> Option<Vec<PathBuf>> {
        if matches!(self, Self::File | Self::Cache) {
            return Some(Vec::new());
        }
        let mut hidden = Vec::new();
        for name in names_in(top)? {
            let path = top.join(&name);
            match self {
                Self::Programs if is_tool(&path) => {}
                Self::Programs if is_program_or_library(&path) && !is_credential(&path) => {}
                Self::Programs => hidden.push(path),
                _ if self.covers(&name) => find_private(&path, 0, &mut hidden),
                _ => hidden.push(path),
            }
        }
        Some(hidden.iter().filter_map(|path| Some(path.strip_prefix(top).ok()?.into())).collect())
    }

    /// A toolchain's own read-me and the like are not.
    pub fn is_worth_naming(self, hidden: &Path) -> bool {
        match self {
            Self::Programs => hidden.exists(),
            _ => is_private(hidden) && !hidden.ends_with(".git") && !hidden.ends_with("history"),
        }
    }
}

fn is_private(path: &Path) -> bool {
    // These words are also the names of packages.
    let is_package = path.parent().is_some_and(|it| it.ends_with("node_modules")) && path.is_dir();
    is_among(path.file_name().unwrap_or_default(), PRIVATE_NAMES) && !is_package
        || is_credential(path)
}

/// Looks only where settings are kept, since a toolchain's libraries have test keys of their own.
fn find_private(path: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    let name = path.file_name().unwrap_or_default();
    let inside = |folder: &Path| {
        let is_real = depth < 8 && folder.symlink_metadata().is_ok_and(|it| it.is_dir());
        let names = if is_real { names_in(folder).unwrap_or_default() } else { Vec::new() };
        names.iter().map(|name| folder.join(name)).collect::<Vec<_>>()
    };
    if is_private(path) {
        found.push(path.into());
    } else if is_among(name, SETTINGS) {
        // Conda has a record of each package there, and none is a key.
        let is_record =
            |it: &PathBuf| name == "conda-meta" && it.extension() == Some("json".as_ref());
        let settings = inside(path).into_iter().filter(|it| !is_record(it));
        settings.for_each(|it| find_private(&it, depth + 1, found));
    } else if is_among(name, COLLECTIONS) {
        for member in inside(path) {
            inside(&member).iter().for_each(|it| find_private(it, depth + 2, found));
        }
    }
}

fn is_among(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|it| name == *it)
}

/// In order.
pub fn names_in(folder: &Path) -> Option<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    let mut names: Vec<PathBuf> = entries.map(|entry| entry.file_name().into()).collect();
    names.sort();
    Some(names)
}

pub fn is_python(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"python") || name.starts_with(b"pypy")
}

pub fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

fn is_program_or_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    is_program(path)
        || path.is_file() && name.split('.').skip(1).any(|it| it == "so" || it == "jar")
}

/// Without `.` and `..`. Links stay as they are spelt, unless a `..` steps out of one.
pub fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for part in path.components() {
        if part != Component::ParentDir {
            tidied.push(part);
            continue;
        }
        if tidied.is_symlink() {
            tidied = tidied.canonicalize().unwrap_or(tidied);
        }
        tidied.pop();
    }
    tidied
}
