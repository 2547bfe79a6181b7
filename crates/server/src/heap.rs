//! Gives memory back to the machine, which glibc's allocator hardly does by itself.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Just below the 16 MiB buffer of each FUSE session, which is then resident only where it is
/// used. Left alone, the threshold rises past that, and each mount costs the whole of it.
const OWN_MAPPING_BYTES: libc::c_int = 15 << 20;
const KEPT_AT_THE_TOP_BYTES: libc::c_int = 32 << 20;
/// What a trim leaves at the top. This is glibc's default.
const PADDING_BYTES: libc::c_int = 128 << 10;
/// glibc's own limit is eight for each core.
const ARENAS: libc::c_int = 16;
/// Freeing at least 64 KiB makes glibc look at the top of the arena.
const NUDGE_BYTES: usize = 128 << 10;
const NUDGE_STACK_BYTES: usize = 128 << 10;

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
    let (mut worked_at, mut quiet_intervals) = (Duration::ZERO, 0_u64);
    loop {
        let before = used();
        thread::sleep(INTERVAL);
        if used().saturating_sub(before) < QUIET {
            // SAFETY: it takes a plain number, and the allocator's own locks.
            unsafe { libc::malloc_trim(0) };
            if used().saturating_sub(worked_at) >= QUIET {
                (worked_at, quiet_intervals) = (used(), 0);
            }
            quiet_intervals += 1;
            // Not just once, since idle threads and connections end only later.
            if quiet_intervals.is_power_of_two() {
                trim_tops();
            }
        }
    }
}

/// `malloc_trim` leaves the top of each arena but the first. Only a `free` in it shrinks that.
fn trim_tops() {
    // SAFETY: each stores one word. Other threads read it with no lock, and either value will do.
    let keep = |threshold, padding| unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, threshold);
        libc::mallopt(libc::M_TOP_PAD, padding);
    };
    keep(0, 0);
    // A new thread takes an arena that no thread has, or else each of the others in turn.
    nudge_arenas(2 * ARENAS);
    keep(KEPT_AT_THE_TOP_BYTES, PADDING_BYTES);
}

/// Each thread keeps its arena until the later ones have ended.
fn nudge_arenas(threads: libc::c_int) {
    drop(black_box(Vec::<u8>::with_capacity(NUDGE_BYTES)));
    if threads > 0 {
        let next = thread::Builder::new()
            .stack_size(NUDGE_STACK_BYTES)
            .spawn(move || nudge_arenas(threads - 1));
        drop(next.map(thread::JoinHandle::join));
    }
}
