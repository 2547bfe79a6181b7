//! What all sandboxes share: the server's settings.

use std::path::PathBuf;
use std::sync::Arc;

use sandbank_api::{Result, Secret};

use crate::dns::Resolver;
use crate::inject::Trust;
use crate::policy::Opening;
use crate::proxy::Proxies;

#[derive(Clone, Debug, Default)]
pub struct HostSettings {
    /// Addresses or CIDRs, each with or without `:PORT`, that are open though closed by default.
    pub open: Vec<String>,
    /// Name servers to ask in place of the host's own resolver.
    pub resolvers: Option<Vec<String>>,
    /// More authorities to trust for the hosts of secrets.
    pub ca_file: Option<PathBuf>,
    /// The outbound proxy's URL, in place of the environment's. Empty for none.
    pub proxy: Option<Secret>,
    /// In place of the environment's `NO_PROXY`.
    pub no_proxy: Option<Vec<String>>,
}

pub struct Host {
    pub(crate) open: Vec<Opening>,
    pub(crate) resolver: Resolver,
    pub(crate) trust: Trust,
    pub(crate) proxies: Proxies,
}

impl Host {
    pub fn new(settings: &HostSettings) -> Result<Arc<Self>> {
        let open: Result<_> = settings.open.iter().map(|text| Opening::parse(text)).collect();
        let open = open.map_err(|error| error.during("`network.open`"))?;
        let resolver = Resolver::new(settings.resolvers.as_deref())
            .map_err(|error| error.during("`network.resolvers`"))?;
        let trust = Trust::new(settings.ca_file.as_deref())
            .map_err(|error| error.during("`network.ca_file`"))?;
        let proxy = settings.proxy.as_ref().map(Secret::expose);
        let proxies = Proxies::new(proxy, settings.no_proxy.as_deref())
            .map_err(|error| error.during("`network.proxy`"))?;
        Ok(Arc::new(Self { open, resolver, trust, proxies }))
    }
}
