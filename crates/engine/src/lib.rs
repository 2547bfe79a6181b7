//! Sandboxes, their files and their commands, with no HTTP.
