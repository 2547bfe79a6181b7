//! The paths that `git apply` refuses, because some filesystem would take them for git's own.

/// Whether the path is, or is in, a `.git` folder, however NTFS or HFS+ may spell that.
pub fn is_gits_own(path: &[u8]) -> bool {
    plain_names(path).any(|name| name == ".git" || name == "git~1")
}

/// Whether git refuses a link at this path, as one that could stand in for `.gitmodules`.
pub fn is_refused_link(path: &[u8]) -> bool {
    plain_names(path).any(|name| {
        let is_short_name = name.split_once('~').is_some_and(|(start, number)| {
            name.len() == 8
                && (start == "gitmod" || "gi7eba".starts_with(start))
                && number.bytes().all(|digit| digit.is_ascii_digit())
        });
        name == ".gitmodules" || is_short_name
    })
}

/// The path's names, less all that those filesystems ignore.
fn plain_names(path: &[u8]) -> impl Iterator<Item = String> {
    path.split(|byte| matches!(byte, b'/' | b'\\')).map(|name| {
        let mut name = String::from_utf8_lossy(name).to_ascii_lowercase();
        name.retain(|character| {
            !matches!(u32::from(character), 0x200c..=0x200f | 0x202a..=0x202e | 0x206a..=0x206f | 0xfeff)
        });
        name.split(':').next().unwrap_or_default().trim_end_matches([' ', '.']).to_owned()
    })
}
