//! A sandbox's users and groups.

use sandbank_api::{AddGroup, AddUser, Result};

use crate::{Control, Sandbox};

impl Sandbox {
    /// Makes a user unless there is one, and gives its id.
    pub fn add_user(&self, request: &AddUser, control: &Control) -> Result<u32> {
        self.post("/users", request, control)
    }

    /// Makes a group unless there is one, and gives its id.
    pub fn add_group(&self, request: &AddGroup, control: &Control) -> Result<u32> {
        self.post("/groups", request, control)
    }
}
