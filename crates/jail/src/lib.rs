//! Namespaces, cgroups and the root filesystem of a sandbox.
