//! The fixed limits on archives. Each keeps an archive from deciding how much memory is used.

/// The longest path of a member, and the longest target of a link.
pub const MAX_MEMBER_PATH_BYTES: usize = 64 << 10;
/// The most that the extended headers of one tar member may hold.
pub const MAX_HEADER_BYTES: u64 = 4 << 20;
/// The most separate pieces of data in one sparse file.
pub const MAX_SPARSE_RANGES: usize = 1 << 20;
/// The largest zstd window, as a power of two: 128 MiB, which `--long` and `--ultra` use.
pub const MAX_ZSTD_WINDOW_LOG: u32 = 27;
/// The memory for the names and attributes of an archive's folders: over a million of them.
pub const MAX_FOLDER_RECORD_BYTES: usize = 256 << 20;
