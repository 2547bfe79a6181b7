//! The toolchains that `PATH` and a project lead to, and their caches.

mod caches;
mod cargo_config;
mod layout;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};

use sandbank_api::limits::{MAX_HIDDEN_PATHS, MAX_TOOLS};
use sandbank_api::{RawPath, Tool};

use super::checkout::Checkout;
use crate::stdio::note;
use layout::Shape;
use search::Search;

/// Holds `PATH` again, for login shells to restore it from.
pub const PATH_COPY: &str = "SANDBANK_WORK_PATH";

const SYSTEM_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// They say where a toolchain is, or which one to use. No other variable comes in.
#[rustfmt::skip]
const VARIABLES: &[&str] = &[
    "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "PYENV_ROOT", "PYENV_VERSION", "VIRTUAL_ENV",
    "NVM_DIR", "NVM_BIN", "GOROOT", "GOPATH", "GOTOOLCHAIN", "CONDA_PREFIX", "CONDA_DEFAULT_ENV",
    "CONDA_EXE", "JAVA_HOME",
];

/// Below the home: settings that people may miss, since they are left out for their tokens.
#[rustfmt::skip]
const KNOWN_CREDENTIALS: &[&str] = &[
    ".ssh", ".netrc", ".git-credentials", ".npmrc", ".pypirc", ".condarc", ".pip/pip.conf",
    ".config/pip/pip.conf", ".config/uv/uv.toml", ".local/share/uv/credentials", ".config/go/env",
];

/// What a sandbox gets of this machine.
#[derive(Default)]
pub struct Toolbox {
    pub mounts: Vec<Tool>,
    /// `None` unsets one that an earlier visit may have set.
    pub env: BTreeMap<String, Option<String>>,
    /// The user's home has the same path inside, so that tools find their folders.
    pub home: Option<PathBuf>,
    /// Settings to write, and folders that tools must be able to write in.
    pub files: BTreeMap<PathBuf, String>,
    pub writable: BTreeSet<PathBuf>,
    left_out: BTreeSet<PathBuf>,
    /// Why there is nothing.
    reason: Option<String>,
}

impl Toolbox {
    pub fn left_behind(reason: String) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }

    pub fn find(checkout: &Checkout) -> Self {
        let Some(home) = env::home_dir().filter(|it| it.is_absolute() && it.parent().is_some())
        else {
            return Self::left_behind("you have no home folder".into());
        };
        let mut search = Search::new(layout::tidy(&home), checkout.root.clone());
        let mut path: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        path.retain(|folder| !folder.is_absolute() || search.add_path_entry(&layout::tidy(folder)));
        search.add_environments(&checkout.current);
        path.extend(SYSTEM_PATH.map(PathBuf::from).into_iter().chain([home.join(".local/bin")]));
        let mut seen = BTreeSet::new();
        path.retain(|folder| seen.insert(folder.clone()));

        let mut tools = Self { home: Some(search.home.clone()), ..Self::default() };
        tools.env.extend(VARIABLES.iter().map(|name| (name.to_string(), env::var(name).ok())));
        let joined = env::join_paths(&path).ok().map(|it| it.to_string_lossy().into_owned());
        tools.env.extend(["PATH", PATH_COPY].map(|name| (name.into(), joined.clone())));
        tools.env.insert("HOME".into(), Some(search.home.to_string_lossy().into()));
        let extras = caches::add(&mut search, &path);
        tools.env.extend(extras.env);
        (tools.files, tools.writable) = (extras.files, extras.writable);
        let known = KNOWN_CREDENTIALS.iter().map(|name| search.home.join(name));
        tools.left_out.extend(known.chain(extras.credentials).filter(|path| path.exists()));
        tools.left_out.append(&mut search.refused);
        tools.mount(&search.found);
        tools
    }

    /// Mounts cannot nest, so what lies in another tool shows through that one, or not at all.
    fn mount(&mut self, found: &BTreeMap<PathBuf, Shape>) {
        let mut outer: Option<(&Path, Vec<PathBuf>)> = None;
        for (path, shape) in found {
            if let Some((top, hidden)) = &outer
                && let Ok(inside) = path.strip_prefix(top)
            {
                if *shape == Shape::Cache || hidden.iter().any(|name| inside.starts_with(name)) {
                    self.left_out.insert(path.clone());
                }
                continue;
            }
            let hidden = shape.hidden(path, |inner| found.contains_key(inner)).map(|hidden| {
                let nested = found.iter().filter(|_| *shape == Shape::Programs);
                let nested = nested.filter(|(it, _)| it.parent() == Some(path));
                let nested = nested.flat_map(|(inner, shape)| {
                    let name = Path::new(inner.file_name().unwrap_or_default());
                    let inside = shape.hidden(inner, |_| false).unwrap_or_default();
                    inside.into_iter().map(move |it| name.join(it))
                });
                Vec::from_iter(hidden.into_iter().chain(nested).collect::<BTreeSet<_>>())
            });
            match hidden.filter(|it| it.len() <= MAX_HIDDEN_PATHS && self.mounts.len() < MAX_TOOLS)
            {
                None => drop(self.left_out.insert(path.clone())),
                Some(hidden) => {
                    let whole = hidden.iter().map(|name| path.join(name));
                    self.left_out.extend(whole.filter(|it| shape.is_worth_naming(it)));
                    self.mounts.push(Tool {
                        path: (**path).into(),
                        cache: *shape == Shape::Cache,
                        hidden: hidden.iter().map(|name| (**name).into()).collect(),
                    });
                    outer = Some((path, hidden));
                }
            }
        }
    }

    /// Says what came in and what did not. The server's `warnings` name what it refused.
    pub fn tell(&self, warnings: &[String]) {
        if let Some(reason) = &self.reason {
            return note(format_args!("your toolchains and their caches stay behind: {reason}"));
        }
        let came = |tool: &&Tool| !warnings.iter().any(|it| it.starts_with(&tool.left_out()));
        for (cache, heading) in [
            (false, "brought in, read-only"),
            (true, "brought in as caches, whose changes stay inside"),
        ] {
            let tools = self.mounts.iter().filter(came).filter(|tool| tool.cache == cache);
            let lines: String = tools.map(|tool| format!("\n  {}", tool.path)).collect();
            if !lines.is_empty() {
                note(format_args!("{heading}:{lines}"));
            }
        }
        let lines = self.left_out.iter().map(|path| format!("\n  {}", RawPath::from(&**path)));
        let lines: String = lines.collect();
        note(format_args!("left out:{lines}\n  the rest of your home, and your other variables"));
    }
}
