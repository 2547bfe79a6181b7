//! Signals only set a flag, which stops the call under way; cleaning up is then ordinary code.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::Relaxed};

use sandbank_api::{Error, Result};
use sandbank_client::Control;

static STOPPED_BY: AtomicI32 = AtomicI32::new(0);
static STOPS_ASKED: AtomicU32 = AtomicU32::new(0);
static RESIZED: AtomicBool = AtomicBool::new(false);

extern "C" fn record(signal: i32) {
    match signal {
        libc::SIGWINCH => RESIZED.store(true, Relaxed),
        _ => {
            stop_as_if(signal);
            STOPS_ASKED.fetch_add(u32::from(signal != libc::SIGALRM), Relaxed);
            // A read or write that began just after the flag was checked needs waking again.
            // SAFETY: `alarm` takes no pointer, cannot fail, and is async-signal-safe.
            unsafe { libc::alarm(1) };
        }
    }
}

/// By hand, because the usual crates set `SA_RESTART`, and a blocked read or write must return.
pub fn install() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGALRM, libc::SIGWINCH] {
        // SAFETY: all zeroes is a valid `sigaction`, the pointers are to a live local, and the
        // handler is async-signal-safe.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            // What `nohup` ignores stays ignored.
            if signal != libc::SIGHUP || action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = record as extern "C" fn(i32) as usize;
                action.sa_flags = if signal == libc::SIGWINCH { libc::SA_RESTART } else { 0 };
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
}

pub fn stop_as_if(signal: i32) {
    let _ = STOPPED_BY.compare_exchange(0, signal, Relaxed, Relaxed);
}

/// The status that a shell gives a command ended by the signal that came, if one did.
pub fn exit_status() -> Option<u8> {
    Some(STOPPED_BY.load(Relaxed) as u8).filter(|signal| *signal != 0).map(|signal| 128 + signal)
}

pub fn check() -> Result<()> {
    exit_status().map_or(Ok(()), |_| Err(Error::cancelled()))
}

/// Whether the terminal has changed its size since this was last asked.
pub fn take_resize() -> bool {
    RESIZED.swap(false, Relaxed)
}

/// For a call that a signal stops.
pub fn control() -> Control {
    let mut control = Control::default();
    control.interrupt = Some(Arc::new(check));
    control
}

/// For cleaning up that may take long: the signals so far do not stop it, and another does.
pub fn control_until_next_signal() -> Control {
    let so_far = STOPS_ASKED.load(Relaxed);
    let mut control = Control::default();
    control.interrupt = Some(Arc::new(move || match STOPS_ASKED.load(Relaxed) == so_far {
        true => Ok(()),
        false => Err(Error::cancelled()),
    }));
    control
}
