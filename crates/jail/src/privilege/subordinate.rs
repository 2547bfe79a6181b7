//! An ordinary user's subordinate ids, which only the setuid `newuidmap` and `newgidmap` can map.

use std::ffi::CStr;
use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use sandbank_api::local;
use sandbank_guest::GUEST_ID;

use crate::FIRST_HOST_ID;

/// With this set to 1, subordinate ids are left unused.
pub const SINGLE_ID_VARIABLE: &str = "SANDBANK_SINGLE_ID";

/// Takes the process, the first id inside, the count, and the own and first ids of each kind.
const SCRIPT: &str = r#"read -r _ || exit
for program in newuidmap newgidmap; do
    command -v $program >/dev/null || { echo "$program is not installed" >&2; exit 1; }
done
newuidmap "$1" 0 "$4" 1 "$2" "$6" "$3" && newgidmap "$1" 0 "$5" 1 "$2" "$7" "$3""#;

/// Waits outside the namespace, since setuid programs have no power inside it.
pub struct Mapper {
    shell: Child,
    first_ids: [u32; 2],
}

impl Mapper {
    /// An error says why the user has no subordinate ids.
    pub fn start([uid, gid]: [u32; 2]) -> Result<Self, String> {
        if local::variable(SINGLE_ID_VARIABLE).is_some_and(|value| value != "0") {
            return Err(format!("{SINGLE_ID_VARIABLE} is set"));
        }
        let name = account_name(uid).ok_or_else(|| format!("the user {uid} has no account"))?;
        let first_in = |file| {
            let table = fs::read(file).unwrap_or_default();
            first_of_range(&String::from_utf8_lossy(&table), &name, uid)
                .ok_or_else(|| format!("{file} gives {name} no range of {GUEST_ID} ids"))
        };
        let first_ids = [first_in("/etc/subuid")?, first_in("/etc/subgid")?];
        let numbers = [std::process::id(), FIRST_HOST_ID, GUEST_ID, uid, gid];
        let shell = Command::new("/bin/sh")
            .args(["-c", SCRIPT, "sh"])
            .args(numbers.iter().chain(&first_ids).map(u32::to_string))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| format!("cannot run /bin/sh: {error}"))?;
        Ok(Self { shell, first_ids })
    }

    /// Maps the namespace that this process has entered since. Gives the ranges' first ids.
    pub fn map(mut self) -> Result<[u32; 2], String> {
        // If the shell has ended, its status says so.
        let _ = self.shell.stdin.take().map(|mut input| input.write_all(b"\n"));
        match self.shell.wait_with_output() {
            Ok(output) if output.status.success() => Ok(self.first_ids),
            Ok(output) => Err(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
            Err(error) => Err(format!("cannot run newuidmap: {error}")),
        }
    }
}

/// A map can be written only once, so there is no going back from this.
pub fn is_half_mapped() -> bool {
    fs::read("/proc/self/uid_map").is_ok_and(|map| !map.is_empty())
}

fn account_name(uid: u32) -> Option<String> {
    // SAFETY: the process has one thread, so the entry stays as it is until it has been copied.
    let name = unsafe { CStr::from_ptr(libc::getpwuid(uid).as_ref()?.pw_name) };
    Some(name.to_string_lossy().into_owned())
}

/// Lines are `OWNER:FIRST:COUNT`, where the owner is a user's name or number in both files.
fn first_of_range(table: &str, name: &str, uid: u32) -> Option<u32> {
    table.lines().find_map(|line| match line.trim().split(':').collect::<Vec<_>>()[..] {
        [owner, first, count] if owner == name || owner.parse() == Ok(uid) => {
            first.parse().ok().filter(|_| count.parse().is_ok_and(|count: u32| count >= GUEST_ID))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_range_that_is_large_enough_is_taken() {
        let table = "# note\nbob:100000:65536\nann:200000:100\nann:x:65536\n7:300000:65536\r\n";
        assert_eq!(first_of_range(table, "ann", 7), Some(300_000));
        assert_eq!(first_of_range(table, "bob", 8), Some(100_000));
        assert_eq!(first_of_range(table, "ann", 9), None);
    }
}
