//! The store as its callers see it. Most tests run twice: in a folder, and on a real MinIO.
#![allow(clippy::unwrap_used)]

/// Makes two tests of each function that takes a `Site`.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod in_a_folder {
            $(#[test] fn $test() { super::$test(&crate::site::Site::folder()) })*
        }
        mod in_a_bucket {
            $(#[test] fn $test() { super::$test(&crate::site::Site::bucket()) })*
        }
    };
}

mod damage;
mod failures;
mod fixture;
mod gc;
mod index;
mod round_trips;
mod site;
mod support;
mod tree_edits;
