//! The fixed limits on one image.

/// An index, a manifest, a config or a token.
pub const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
pub const MAX_NESTED_INDEXES: usize = 4;
pub const MAX_LAYERS: usize = 1024;
/// Of all layers together, compressed or not.
pub const MAX_IMAGE_BYTES: u64 = 512 << 30;
/// Of all layers together, with the folders that they only imply.
pub const MAX_MEMBERS: u64 = 10_000_000;
pub const MAX_PATH_BYTES: usize = 4096;
/// The manifests and blobs in an imported archive.
pub const MAX_ARCHIVE_FILES: usize = 20_000;
/// Of those files together, which wait on the disk until the archive has ended.
pub const MAX_ARCHIVE_BYTES: u64 = MAX_IMAGE_BYTES;
pub const MAX_ARCHIVE_IMAGES: usize = 256;
/// As many as the kernel follows in one path.
pub const MAX_LINKS: usize = 40;
