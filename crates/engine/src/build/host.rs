//! Notices software that was put on the host by something other than its package manager.

use std::os::unix::fs::MetadataExt;

use walkdir::WalkDir;

/// Where `pip`, `npm` and `make install` put things.
const LOCAL_FOLDERS: [&str; 6] = ["bin", "sbin", "lib", "lib64", "include", "share"];

/// Changes when any of those files does. It blocks.
pub fn local_software() -> String {
    let mut hasher = blake3::Hasher::new();
    for folder in LOCAL_FOLDERS {
        let walk = WalkDir::new(format!("/usr/local/{folder}")).sort_by_file_name().into_iter();
        // Merely to run a Python program writes there.
        for entry in walk.filter_entry(|entry| entry.file_name() != "__pycache__").flatten() {
            if let Some(found) = entry.metadata().ok().filter(|found| !found.is_dir()) {
                let stamp = (entry.path(), found.size(), found.mtime(), found.mtime_nsec());
                hasher.update(format!("{stamp:?}").as_bytes());
            }
        }
    }
    hasher.finalize().to_string()
}
