//! Starts a stage's services, to find out whether a sandbox could start from it.

use sandbank_api::{CreateSandbox, Result, ServiceInfo};

use super::{Builder, Stage};
use crate::Cancel;
use crate::engine::DoorOptions;

impl Builder {
    /// Gives them as they were once all were ready. What they write is not kept.
    pub async fn try_services(&mut self, stage: &Stage) -> Result<Vec<ServiceInfo>> {
        // A tenant may have room for only one sandbox.
        self.leave_workshop().await;
        let (mut request, whole) = (CreateSandbox::default(), stage.clone());
        request.snapshot = Some(self.work(move |job| job.keep(&whole)).await?.info.id);
        (request.network, request.defer_services) = (self.network(stage), true);
        (request.limits, request.durable, request.track) =
            (self.options.limits, Some(false), Some(false));
        request.metadata = [("sandbank.purpose".into(), "build".into())].into();
        let options = DoorOptions { is_temporary: true, ..DoorOptions::default() };
        let made = self.engine.create_with(request, options, &self.cancel).await?;
        let sandbox = self.engine.sandbox(&made.id)?;
        let started = sandbox.start_services(Default::default(), &self.cancel).await;
        let deleted = self.engine.delete(&sandbox.id, &Cancel::new()).await;
        started.and_then(|services| deleted.map(|()| services))
    }
}
