//! Packs folders into tar streams, and unpacks tar and zip archives safely.
//!
//! Both calls block, work through folder handles with the calling thread's credentials, and touch
//! the caller's stream from that thread alone. An [`Error`](sandbank_api::Error) that the stream
//! returns comes back unchanged. [`stream`] has the same formats and rules with no folder.

mod docker_ignore;
mod exclude;
pub mod limits;
mod member;
mod pace;
mod pack;
pub mod stream;
mod tar_format;
mod unpack;

pub use docker_ignore::{DockerIgnore, Wildcard};
pub use exclude::Exclude;
pub use pack::{Form, PackOptions, Screen, Screened, pack};
pub use unpack::{Recovered, Target, UnpackOptions, recover, unpack};
