//! What all sandboxes share: the server's settings.

use std::sync::Arc;

use sandbank_api::Result;

use crate::dns::Resolver;
use crate::policy::Opening;

#[derive(Clone, Debug, Default)]
pub struct HostSettings {
    /// Addresses or CIDRs, each with or without `:PORT`, that are open though closed by default.
    pub open: Vec<String>,
    /// Name servers to ask in place of the host's own resolver.
    pub resolvers: Option<Vec<String>>,
}

pub struct Host {
    pub(crate) open: Vec<Opening>,
    pub(crate) resolver: Resolver,
}

impl Host {
    pub fn new(settings: &HostSettings) -> Result<Arc<Self>> {
        let open: Result<_> = settings.open.iter().map(|text| Opening::parse(text)).collect();
        let open = open.map_err(|error| error.during("`network.open`"))?;
        let resolver = Resolver::new(settings.resolvers.as_deref())
            .map_err(|error| error.during("`network.resolvers`"))?;
        Ok(Arc::new(Self { open, resolver }))
    }
}
