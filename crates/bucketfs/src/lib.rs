//! A bucket as a FUSE filesystem. It knows no sandboxes.
