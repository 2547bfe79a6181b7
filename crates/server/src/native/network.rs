//! A sandbox's network rules, and its ports.

use super::Routes;

pub fn routes() -> Routes {
    Routes::new()
}
