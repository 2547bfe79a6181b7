//! The filesystem's operations, called as the kernel would, on a bucket in memory.

mod crashes;
mod memory;
mod model;
mod reads;
mod rig;
mod sharing;
