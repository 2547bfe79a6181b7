//! Connections out of a sandbox and into it.
