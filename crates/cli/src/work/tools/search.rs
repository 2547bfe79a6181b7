//! Follows `PATH`, links, `#!` lines and virtual environments to the toolchains behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandbank_api::local;
use sandbank_manifest::is_credential;

use super::layout::{Shape, is_program, is_python, names_in, tidy};

/// The `host` image has these already.
const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"];
/// Folders that all kinds of programs keep their things in, and those below the home.
const SHARED: [&str; 7] = ["/home", "/opt", "/root", "/run", "/tmp", "/var/tmp", "/workspace"];
const COMMON: [&str; 4] = [".local/share", ".local/state", ".config", ".cache"];

pub struct Search {
    pub home: PathBuf,
    pub checkout: PathBuf,
    /// No folder that holds one of these is a toolchain.
    guarded: Vec<PathBuf>,
    followed: BTreeSet<PathBuf>,
    pub found: BTreeMap<PathBuf, Shape>,
    pub refused: BTreeSet<PathBuf>,
}

impl Search {
    pub fn new(home: PathBuf, checkout: PathBuf) -> Self {
        let homes = [home.clone()].into_iter().chain(home.canonicalize());
        let mut guarded: Vec<_> = homes.flat_map(|it| COMMON.map(|name| it.join(name))).collect();
        guarded.extend(SHARED.map(PathBuf::from));
        guarded.extend([checkout.clone()].into_iter().chain(local::default_data_dir()));
        let (followed, found, refused) = Default::default();
        Self { home, checkout, guarded, followed, found, refused }
    }

    fn is_shared(&self, folder: &Path) -> bool {
        let real = folder.canonicalize().unwrap_or_else(|_| folder.into());
        self.guarded.iter().any(|it| it.starts_with(folder) || it.starts_with(&real))
    }

    fn is_there_already(&self, path: &Path) -> bool {
        path.starts_with(&self.checkout) || SYSTEM.iter().any(|it| path.starts_with(it))
    }

    /// Says whether it will be in the sandbox.
    pub fn add(&mut self, path: &Path, shape: Shape) -> bool {
        if path.starts_with(&self.checkout) || shape != Shape::Cache && self.is_there_already(path)
        {
            return true;
        } else if !path.exists() {
            return false;
        } else if self.is_shared(path) {
            self.refused.insert(path.into());
            return false;
        }
        self.found.entry(path.into()).or_insert(shape);
        true
    }

    /// Says whether it will be in the sandbox.
    pub fn add_path_entry(&mut self, folder: &Path) -> bool {
        // These are Windows's drives under WSL, where every file looks like a program.
        let drive = folder.strip_prefix("/mnt").ok().and_then(|it| it.iter().next());
        if drive.is_some_and(|name| name.len() == 1) {
            return false;
        }
        // What is in the checkout may be an agent's work, and the rest of /usr leads nowhere else.
        if self.is_there_already(folder) && !folder.starts_with("/usr/local") {
            return true;
        }
        let is_added = self.is_there_already(folder)
            || folder.is_dir() && (self.add_toolchain_of(folder) || self.add_programs(folder));
        for name in names_in(folder).into_iter().flatten().filter(|_| is_added) {
            self.follow(&folder.join(name));
        }
        is_added
    }

    /// Adds the outermost toolchain that has `path`, if there is one.
    fn add_toolchain_of(&mut self, path: &Path) -> bool {
        let known = path.ancestors().find_map(|top| Some((top, *self.found.get(top)?)));
        let has_it =
            |top: &Path, shape: Shape| path.strip_prefix(top).is_ok_and(|it| shape.covers(it));
        if known.is_some_and(|(top, shape)| shape != Shape::Programs && has_it(top, shape)) {
            return true;
        }
        let above = path.ancestors().filter(|top| top.is_dir() && !self.is_shared(top));
        let shaped = above.filter_map(|top| Some((top, Shape::of(top)?)));
        let Some((top, shape)) = shaped.filter(|(top, shape)| has_it(top, *shape)).last() else {
            return false;
        };
        self.add(top, shape);
        self.add_interpreter(top);
        true
    }

    /// A folder of programs that belongs to no known toolchain, with the libraries beside a `bin`.
    fn add_programs(&mut self, folder: &Path) -> bool {
        let prefix = folder.parent().filter(|_| folder.ends_with("bin"));
        let prefix = prefix.filter(|it| *it == self.home.join(".local") || !self.is_shared(it));
        for name in ["lib", "lib64", "libexec"] {
            if let Some(libraries) = prefix.map(|it| it.join(name)).filter(|it| it.is_dir()) {
                self.add(&libraries, Shape::Whole);
            }
        }
        self.add(folder, Shape::Programs)
    }

    /// Adds what a program that is in the sandbox needs to start.
    fn follow(&mut self, program: &Path) {
        if !is_program(program) || !self.followed.insert(program.into()) {
            return;
        }
        let next = match (fs::read_link(program), program.parent()) {
            (Ok(target), Some(folder)) => Some(folder.join(target)),
            _ => interpreter_of(program),
        };
        // A link among its folders leads elsewhere inside, too.
        for path in next.into_iter().chain(program.canonicalize()) {
            self.add_program(&tidy(&path));
        }
    }

    fn add_program(&mut self, program: &Path) {
        if program.starts_with(&self.checkout) || !is_program(program) {
            return;
        }
        if !self.is_there_already(program) && !self.add_toolchain_of(program) {
            match program.parent() {
                Some(folder) if self.found.contains_key(folder) => {}
                Some(folder) if folder.ends_with("bin") => drop(self.add_programs(folder)),
                _ if is_credential(program) => drop(self.refused.insert(program.into())),
                _ => drop(self.add(program, Shape::File)),
            }
        }
        self.follow(program);
    }

    /// The active environments, and the project's own: near its root, or above `current`.
    pub fn add_environments(&mut self, current: &Path) {
        for name in ["VIRTUAL_ENV", "CONDA_PREFIX", "GOROOT", "JAVA_HOME", "PYENV_ROOT"] {
            let top = std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
            if let Some(top) = top.map(|it| tidy(&it)).filter(|it| !self.is_there_already(it)) {
                self.add_toolchain_of(&top);
            }
        }
        let inside = |folder: &Path| -> Vec<PathBuf> {
            names_in(folder).into_iter().flatten().map(|name| folder.join(name)).collect()
        };
        let above = current.ancestors().take_while(|it| it.starts_with(&self.checkout));
        let near: Vec<_> = above.flat_map(inside).filter(|it| it.is_dir()).collect();
        let deeper = near.iter().flat_map(|it| [it.join(".venv"), it.join("venv")]);
        for folder in deeper.chain(near.clone()).filter(|it| it.join("pyvenv.cfg").is_file()) {
            if let Ok(real) = folder.canonicalize()
                && !self.is_there_already(&real)
            {
                self.add_toolchain_of(&real);
            }
            self.add_interpreter(&folder);
        }
    }

    /// A project's files may be anyone's, so an environment can lead only to a Python.
    fn add_interpreter(&mut self, environment: &Path) {
        let settings = environment.join("pyvenv.cfg");
        let Some(settings) = start_of(&settings, 64 << 10) else { return };
        let settings = String::from_utf8_lossy(&settings);
        let home = settings.lines().filter_map(|line| line.split_once('='));
        let home = home.filter(|(key, _)| key.trim() == "home").map(|(_, it)| Path::new(it.trim()));
        let folders = [environment.join("bin")].into_iter().chain(home.map(tidy));
        for folder in folders.filter(|it| it.is_absolute()) {
            for python in ["python", "python3"].map(|name| folder.join(name)) {
                let Ok(real) = python.canonicalize() else { continue };
                if !is_python(&real) || real.starts_with(&self.checkout) {
                    continue;
                }
                // Links within the checkout are copied with it.
                let mut python = python;
                while python.starts_with(&self.checkout)
                    && let Ok(target) = fs::read_link(&python)
                {
                    python = tidy(&python.with_file_name("").join(target));
                }
                self.add_program(&python);
                self.add_program(&real);
            }
        }
    }
}

/// The first bytes of a regular file.
fn start_of(path: &Path, most: u64) -> Option<Vec<u8>> {
    let (file, mut start) = (path.is_file().then(|| File::open(path))?.ok()?, Vec::new());
    file.take(most).read_to_end(&mut start).ok().map(|_| start)
}

/// What a script's `#!` line names.
fn interpreter_of(program: &Path) -> Option<PathBuf> {
    let start = start_of(program, 256)?;
    let word =
        start.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(PathBuf::from(OsStr::from_bytes(word))).filter(|it| it.is_absolute())
}
