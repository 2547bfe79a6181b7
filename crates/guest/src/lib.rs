//! Process 1 of a sandbox: opens files and starts commands.
