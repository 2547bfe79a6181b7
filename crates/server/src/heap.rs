//! Gives memory back to the machine, which glibc's allocator hardly does by itself.

use std::thread;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Just below the 16 MiB buffer of each FUSE session, which is then resident only where it is
/// used. Left alone, the threshold rises past that, and each mount costs the whole of it.
const OWN_MAPPING_BYTES: libc::c_int = 15 << 20;
/// `malloc_trim` leaves the top of each arena but the first, so this times the number of arenas
/// bounds the free memory that a server keeps at rest.
const KEPT_AT_THE_TOP_BYTES: libc::c_int = 8 << 20;
/// glibc's own limit is eight for each core.
const ARENAS: libc::c_int = 8;

const INTERVAL: Duration = Duration::from_secs(5);
/// With less processor time than this in an interval, the server counts as quiet.
const QUIET: Duration = Duration::from_millis(100);

/// Call it before other threads start.
pub fn keep_small() {
    // SAFETY: these calls take plain numbers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_AT_THE_TOP_BYTES);
        libc::mallopt(libc::M_ARENA_MAX, ARENAS);
    }
    // Without the thread, freed memory only waits to be used again.
    let _ = thread::Builder::new().name("heap".into()).spawn(trim_when_quiet);
}

/// Not while it is busy, since the pages would only be faulted in again.
fn trim_when_quiet() {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    loop {
        let before = used();
        thread::sleep(INTERVAL);
        if used().saturating_sub(before) < QUIET {
            // SAFETY: it takes a plain number, and the allocator's own locks.
            unsafe { libc::malloc_trim(0) };
        }
    }
}
