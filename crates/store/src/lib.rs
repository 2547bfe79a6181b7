//! Snapshots as Merkle trees of chunks, in a folder or a bucket.
