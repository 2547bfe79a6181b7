//! Local files that a command makes.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use sandbank_api::{Context, RawPath, Result};

/// Has `write` fill the file, which appears only when whole. A pipe or a device is written as it is.
pub fn write_whole<T>(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<T>) -> Result<T> {
    let name = RawPath::from(path);
    if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
        return write(&mut File::create(path).during(name)?);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).during(&name)?;
    let mut staged = tempfile::Builder::new()
        .prefix(".sandbank-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(&path))
        .during(&name)?;
    let result = write(staged.as_file_mut())?;
    staged.persist(&path).during(&name)?;
    Ok(result)
}
