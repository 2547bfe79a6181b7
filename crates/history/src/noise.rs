//! Files that programs make along the way. They never block a merge, and a summary folds them.

use std::sync::Arc;

use sandbank_api::{NoiseKind, RawPath, Result};
use sandbank_archive::Exclude;

use crate::View;
use crate::view::Folder;

const MAX_GITIGNORE_BYTES: u64 = 1 << 20;

/// A repository in one of these is work like any other.
const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/run"];
const CACHE_NAMES: [&str; 11] = [
    ".cache",
    ".hypothesis",
    ".mypy_cache",
    ".npm",
    ".parcel-cache",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".venv",
    "__pycache__",
    "node_modules",
];
const LOG_NAMES: [&str; 6] =
    [".bash_history", ".lesshst", ".node_repl_history", ".python_history", ".viminfo", "nohup.out"];

pub struct Noise<'a> {
    views: Vec<&'a View>,
    top: Option<&'a RawPath>,
    /// The folders above the last path, from `/` down. Paths mostly come in order, and so share them.
    trail: Vec<Arc<Rules>>,
}

/// What one folder says about all that is below it.
struct Rules {
    name: Vec<u8>,
    /// The folder itself, in each view that has it.
    folders: Vec<Option<Folder>>,
    is_repository: bool,
    /// Its `.gitignore` in each view.
    ignores: Vec<Option<Exclude>>,
}

impl<'a> Noise<'a> {
    /// A path counts as ignored if any of the views ignores it.
    pub fn new(views: &[&'a View]) -> Self {
        Self { views: views.to_vec(), top: None, trail: Vec::new() }
    }

    /// For paths in `top`, looks no higher than that. All in a `.git` stays noise.
    pub fn within(self, top: Option<&'a RawPath>) -> Self {
        Self { top: top.filter(|it| !it.as_bytes().ends_with(b"/.git")), ..self }
    }

    /// Whether a `.gitignore` ignores the path, whatever its name.
    pub fn is_ignored(&mut self, path: &RawPath, is_folder: bool) -> Result<bool> {
        let found = self.find(path, is_folder, |_, _, _| None)?;
        Ok(found.is_some_and(|(_, kind)| kind == NoiseKind::Ignored))
    }

    /// The outermost part of an absolute path that is noise, if any is, and its kind.
    pub fn of(&mut self, path: &RawPath, is_folder: bool) -> Result<Option<(RawPath, NoiseKind)>> {
        self.find(path, is_folder, by_name)
    }

    fn find(
        &mut self,
        path: &RawPath,
        is_folder: bool,
        by_name: fn(&[u8], &[u8], bool) -> Option<NoiseKind>,
    ) -> Result<Option<(RawPath, NoiseKind)>> {
        let top = self.top.filter(|top| path.is_within(top));
        let first = top.map_or(0, |top| top.names().count());
        let names: Vec<_> = path.names().collect();
        let whole = [b"/", &names.join(&b'/')[..]].concat();
        let (mut above, mut temporary, mut end) = (Vec::new(), None, 0);
        for (depth, name) in names.iter().enumerate() {
            let (rules, start) = (self.rules_of(&names[..depth])?, end + 1);
            end = start + name.len();
            if depth < first {
                continue;
            }
            if rules.is_repository {
                (above, temporary) = (Vec::new(), None);
            }
            if rules.ignores.iter().any(Option::is_some) {
                above.push((start, rules));
            }
            let (part, is_folder) = (&whole[..end], is_folder || end < whole.len());
            let is_ignored_in = |view: usize| {
                let nearest =
                    above.iter().rev().find_map(|(start, rules): &(usize, Arc<Rules>)| {
                        rules.ignores[view].as_ref()?.verdict(&part[*start..], is_folder)
                    });
                nearest == Some(true)
            };
            let is_ignored = || !above.is_empty() && (0..self.views.len()).any(is_ignored_in);
            let kind = by_name(part, name, is_folder);
            if let Some(kind) = kind.or_else(|| is_ignored().then_some(NoiseKind::Ignored)) {
                return Ok(temporary.or(Some((part.into(), kind))));
            } else if depth < 2 && TEMPORARY_FOLDERS.iter().any(|it| part == it.as_bytes()) {
                temporary = Some((part.into(), NoiseKind::Temporary));
            }
        }
        Ok(temporary)
    }

    /// Of the folder with these names. The trail must lead to its parent.
    fn rules_of(&mut self, names: &[&[u8]]) -> Result<Arc<Rules>> {
        let name = names.last().copied().unwrap_or_default();
        if let Some(rules) = self.trail.get(names.len()).filter(|rules| rules.name == name) {
            return Ok(Arc::clone(rules));
        }
        self.trail.truncate(names.len());
        let (folders, ignores) = Default::default();
        let mut rules = Rules { name: name.into(), folders, is_repository: false, ignores };
        for (index, view) in self.views.iter().enumerate() {
            let child = |folder: &Option<Folder>, name: &[u8]| {
                folder.as_ref().map_or(Ok(None), |folder| view.child(folder, name))
            };
            let node = match self.trail.last() {
                Some(parent) => child(&parent.folders[index], name)?,
                None => Some(view.root()?),
            };
            let folder = node.and_then(|node| node.folder().cloned());
            rules.is_repository |= child(&folder, b".git")?.is_some();
            let file = child(&folder, b".gitignore")?;
            let text = view.read_whole(file.as_ref(), MAX_GITIGNORE_BYTES)?;
            rules.ignores.push(text.and_then(|text| compile(&String::from_utf8_lossy(&text))));
            rules.folders.push(folder);
        }
        let rules = Arc::new(rules);
        self.trail.push(Arc::clone(&rules));
        Ok(rules)
    }
}

/// As in git, a line that makes no sense matches nothing.
fn compile(text: &str) -> Option<Exclude> {
    let sound_lines = || {
        let is_sound = |line: &String| Exclude::new(std::slice::from_ref(line)).is_ok();
        text.lines().map(String::from).filter(is_sound).collect::<Vec<_>>()
    };
    Exclude::new(&[text.into()]).or_else(|_| Exclude::new(&sound_lines())).ok()
}

fn by_name(path: &[u8], name: &[u8], is_folder: bool) -> Option<NoiseKind> {
    let is_among = |names: &[&str]| names.iter().any(|known| known.as_bytes() == name);
    let ends_with = |end: &str| !is_folder && name.ends_with(end.as_bytes());
    Some(match path {
        b"/var/cache" | b"/var/lib/apt/lists" | b"/etc/ld.so.cache" => NoiseKind::Cache,
        b"/var/log" => NoiseKind::Log,
        _ if name == b".git" && is_folder => NoiseKind::Git,
        _ if is_among(&CACHE_NAMES) || ends_with(".pyc") => NoiseKind::Cache,
        _ if is_among(&LOG_NAMES) || ends_with(".log") => NoiseKind::Log,
        _ if [".tmp", ".swp", "~"].into_iter().any(ends_with) => NoiseKind::Temporary,
        _ => return None,
    })
}
