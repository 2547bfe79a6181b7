//! What a C library would supply: the entry point, memory, and the functions that compilers call.

use alloc::format;
use alloc::vec::Vec;
use core::alloc::{GlobalAlloc, Layout};
use core::arch::global_asm;
use core::ffi::{CStr, c_char};

use crate::kernel;

#[cfg(target_arch = "x86_64")]
global_asm!(".globl _start", "_start:", "mov rdi, rsp", "call {}", sym start);
#[cfg(target_arch = "aarch64")]
global_asm!(".globl _start", "_start:", "mov x0, sp", "bl {}", sym start);

/// # Safety
/// `stack` is as the kernel left it: a count, the arguments, a null, the variables, a null.
unsafe extern "C" fn start(stack: *const *const c_char) -> ! {
    let mut next = stack;
    let mut list = || -> Vec<&[u8]> {
        // SAFETY: each of the two lists is read only as far as its null.
        let strings = core::iter::from_fn(|| unsafe {
            next = next.add(1);
            (!(*next).is_null()).then(|| CStr::from_ptr(*next).to_bytes())
        });
        strings.collect()
    };
    let (arguments, variables) = (list(), list());
    let outcome = crate::run(arguments.get(1..).unwrap_or_default(), &variables);
    if let Err(message) = &outcome {
        kernel::print(2, &format!("sudo: {message}\n"));
    }
    kernel::exit(outcome.is_err().into())
}

#[panic_handler]
fn give_up(_: &core::panic::PanicInfo) -> ! {
    kernel::print(2, "sudo: out of memory, or an internal error\n");
    kernel::exit(1)
}

// The `alloc` crate comes compiled for unwinding and names these two, but nothing here unwinds.

#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    kernel::exit(1)
}

struct Pages;

#[global_allocator]
static ALLOCATOR: Pages = Pages;

// SAFETY: each block has its own pages of zeros, and nothing here needs a greater alignment.
unsafe impl GlobalAlloc for Pages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        kernel::map(layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        kernel::map(layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is from `alloc`, and its owner is done with it.
        unsafe { kernel::unmap(block, layout.size()) }
    }
}

// The functions below have C's contracts. Their accesses are volatile, or the compiler would turn
// each loop back into a call of the function itself.

#[unsafe(no_mangle)]
unsafe extern "C" fn memmove(to: *mut u8, from: *const u8, count: usize) -> *mut u8 {
    for step in 0..count {
        let at = if to.cast_const() < from { step } else { count - 1 - step };
        // SAFETY: both blocks have `count` bytes.
        unsafe { to.add(at).write_volatile(from.add(at).read_volatile()) };
    }
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, count: usize) -> *mut u8 {
    // SAFETY: both blocks have `count` bytes.
    (0..count).for_each(|at| unsafe { to.add(at).write_volatile(from.add(at).read_volatile()) });
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memset(to: *mut u8, byte: i32, count: usize) -> *mut u8 {
    // SAFETY: the block has `count` bytes.
    (0..count).for_each(|at| unsafe { to.add(at).write_volatile(byte as u8) });
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcmp(one: *const u8, other: *const u8, count: usize) -> i32 {
    // SAFETY: both blocks have `count` bytes.
    let byte = |block: *const u8, at| i32::from(unsafe { block.add(at).read_volatile() });
    (0..count).map(|at| byte(one, at) - byte(other, at)).find(|gap| *gap != 0).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bcmp(one: *const u8, other: *const u8, count: usize) -> i32 {
    // SAFETY: both blocks have `count` bytes.
    let byte = |block: *const u8, at| unsafe { block.add(at).read_volatile() };
    (0..count).any(|at| byte(one, at) != byte(other, at)).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn strlen(text: *const u8) -> usize {
    // SAFETY: nothing past the string's NUL is read.
    (0..).take_while(|at| unsafe { text.add(*at).read_volatile() } != 0).count()
}
