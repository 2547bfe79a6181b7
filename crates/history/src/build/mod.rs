//! What a build does to a tree with no sandbox: `COPY`, `ADD`, and laying out a `RUN`'s mounts.
//! No name reaches a filesystem here, and stored files go by reference.

mod accounts;
mod edit;
mod mode;
mod pick;
mod unpack;

pub use accounts::{HiddenAccount, home_of, owner_ids};
pub use edit::{Covered, Destination, Editor};
pub use mode::ModeChange;
pub use pick::{Picked, Source};
pub use unpack::is_tar;
