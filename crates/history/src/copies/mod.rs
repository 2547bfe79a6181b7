//! A client's folder in the store: receiving its changes, placing it in a sandbox's tree, and
//! choosing which of the sandbox's changes go back.

mod place;
mod receive;
mod waiting;

pub(crate) use place::finish;
pub use place::{Placement, give, other_owner, place, put_back, real_path};
pub use receive::receive;
pub use waiting::{LeftBehind, Wanted, left_behind};
