//! The folders that tools keep apart from their programs: caches, and toolchains that they manage.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};

use super::cargo_config;
use super::layout::{RUSTUP_PARTS, Shape, is_program, names_in, tidy};
use super::search::Search;

/// What those tools need besides mounts.
#[derive(Default)]
pub struct Extras {
    pub env: BTreeMap<String, Option<String>>,
    pub files: BTreeMap<PathBuf, String>,
    pub writable: BTreeSet<PathBuf>,
    pub credentials: Vec<PathBuf>,
}

/// The folder that a variable names, or the first of several.
fn folder_in(variable: &str) -> Option<PathBuf> {
    let first = env::split_paths(&env::var_os(variable)?).next();
    first.filter(|it| it.is_absolute()).map(|it| tidy(&it))
}

/// Adds the folders of the tools that are on `path`, or in the project's environment.
pub fn add(search: &mut Search, path: &[PathBuf]) -> Extras {
    let (home, mut extras) = (search.home.clone(), Extras::default());
    let own = search.checkout.join(".venv/bin");
    let has = |name: &str| path.iter().chain([&own]).any(|it| is_program(&it.join(name)));
    let cache = folder_in("XDG_CACHE_HOME").unwrap_or(home.join(".cache"));
    let data = folder_in("XDG_DATA_HOME").unwrap_or(home.join(".local/share"));
    let go = folder_in("GOPATH").unwrap_or(home.join("go"));
    let npm = folder_in("NPM_CONFIG_CACHE").unwrap_or(home.join(".npm"));
    // The program, the variable for its folder, that folder's default, and the part to bring.
    for (program, variable, default, part, shape) in [
        ("python3", "PIP_CACHE_DIR", cache.join("pip"), "", Shape::Cache),
        ("uv", "UV_CACHE_DIR", cache.join("uv"), "", Shape::Cache),
        ("uv", "UV_PYTHON_INSTALL_DIR", data.join("uv/python"), "", Shape::Whole),
        // Its logs, beside the cache, quote command lines.
        ("npm", "npm_config_cache", npm, "_cacache", Shape::Cache),
        ("go", "GOMODCACHE", go.join("pkg/mod"), "", Shape::Cache),
        ("go", "GOCACHE", cache.join("go-build"), "", Shape::Cache),
    ] {
        let folder = folder_in(variable).unwrap_or(default);
        let brought = tidy(&folder.join(part));
        let is_brought = has(program) && brought.is_dir() && search.add(&brought, shape);
        if is_brought && !part.is_empty() {
            extras.writable.insert(folder.clone());
        }
        extras.env.insert(variable.into(), is_brought.then(|| folder.to_string_lossy().into()));
    }
    // Else uv warns that it cannot link from its cache, which is another filesystem.
    let link_mode = extras.env["UV_CACHE_DIR"].as_ref().map(|_| "copy".into());
    extras.env.insert("UV_LINK_MODE".into(), link_mode);
    if has("go") && folder_in("GOPATH").is_some() {
        extras.writable.extend([go.join("pkg"), go]);
    }
    if has("rustup") || has("cargo") {
        let rustup = folder_in("RUSTUP_HOME").unwrap_or(home.join(".rustup"));
        search.add(&rustup, Shape::Parts(RUSTUP_PARTS));
        add_cargo(search, &folder_in("CARGO_HOME").unwrap_or(home.join(".cargo")), &mut extras);
    }
    add_nvm(search, &folder_in("NVM_DIR").unwrap_or(home.join(".nvm")), path);
    extras
}

fn add_cargo(search: &mut Search, cargo: &Path, extras: &mut Extras) {
    if cargo.starts_with(&search.checkout) {
        return;
    }
    for name in ["registry", "git"] {
        search.add(&cargo.join(name), Shape::Cache);
    }
    extras.writable.insert(cargo.into());
    extras.credentials.extend(["credentials.toml", "credentials"].map(|name| cargo.join(name)));
    let config = ["config", "config.toml"].map(|name| cargo.join(name));
    if let Some(file) = config.into_iter().find(|file| file.is_file()) {
        match cargo_config::without_credentials(&file) {
            Some(text) => drop(extras.files.insert(file, text)),
            None => extras.credentials.push(file),
        }
    }
}

/// With one of its Nodes on `path`, the others come too, so that `nvm use` works.
fn add_nvm(search: &mut Search, nvm: &Path, path: &[PathBuf]) {
    if !path.iter().any(|folder| folder.starts_with(nvm)) {
        return;
    }
    let versions = nvm.join("versions/node");
    for top in names_in(&versions).into_iter().flatten().map(|name| versions.join(name)) {
        Shape::of(&top).map(|shape| search.add(&top, shape));
    }
    search.add(&nvm.join("alias"), Shape::Whole);
    for name in ["nvm.sh", "nvm-exec"] {
        search.add(&nvm.join(name), Shape::File);
    }
}
