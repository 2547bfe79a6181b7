//! Takes, compares, restores and moves snapshots of a root filesystem.
