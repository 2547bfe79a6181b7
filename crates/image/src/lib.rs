//! Pulls, imports and unpacks OCI images.
