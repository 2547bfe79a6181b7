//! The programs that a sandbox keeps running.

use sandbank_api::{Result, ServiceInfo, StartServices};

use crate::{Control, Sandbox};

impl Sandbox {
    /// By name.
    pub fn services(&self, control: &Control) -> Result<Vec<ServiceInfo>> {
        self.get("/services", control)
    }

    /// Starts those that its create deferred, or restarts one, and waits until they are ready.
    pub fn start_services(
        &self,
        request: &StartServices,
        control: &Control,
    ) -> Result<Vec<ServiceInfo>> {
        self.post("/services", request, control)
    }
}
