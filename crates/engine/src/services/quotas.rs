//! How much each tenant may have.

use std::sync::Arc;

use sandbank_api::{Error, ErrorCode, Limits, Quota, Result, SnapshotInfo, Tool, check_tools};
use sandbank_jail::GrantRule;
use sandbank_network::Reach;

use super::Services;
use super::builds::counted_bytes;
use crate::machine::enforceable;
use crate::settings::{safety_limits, with_defaults};
use crate::tenant::{Owner, bounded, check_count};

impl Services {
    pub(crate) fn quota(&self, owner: &Owner) -> Quota {
        let Some(name) = owner else {
            let mut all = Quota::default();
            all.host_access = true;
            return all;
        };
        self.quotas.read().get(name).cloned().unwrap_or_default()
    }

    /// Where the server may go for the buckets and pulls of `owner`.
    pub(crate) fn reach(&self, owner: &Owner) -> Reach {
        owner.as_ref().map_or(Reach::Anywhere, |_| Reach::LikeSandbox(Arc::clone(&self.network)))
    }

    /// The limits that a sandbox of `owner` gets for those asked.
    pub(crate) fn limits_for(&self, owner: &Owner, asked: Limits, or: Limits) -> Result<Limits> {
        let most = self.quota(owner).limits;
        if most == Limits::default() {
            return Ok(with_defaults(asked, or));
        }
        Ok(Limits {
            memory: bounded("a sandbox's memory", (asked.memory, or.memory), most.memory)?,
            cpus: bounded("a sandbox's cpus", (asked.cpus, or.cpus), most.cpus)?,
            processes: bounded("processes", (asked.processes, or.processes), most.processes)?,
            disk: bounded("a sandbox's disk", (asked.disk, or.disk), most.disk)?,
        })
    }

    pub(crate) fn require_host_access(&self, owner: &Owner, what: &str) -> Result<()> {
        if self.quota(owner).host_access {
            return Ok(());
        }
        let message = format!("this key may not use {what}; its tenant needs host_access");
        Err(Error::new(ErrorCode::PermissionDenied, message))
    }

    pub(crate) fn check_tools(&self, owner: &Owner, tools: &[Tool]) -> Result<()> {
        check_tools(tools)?;
        if tools.is_empty() { Ok(()) } else { self.require_host_access(owner, "tools") }
    }

    /// Where the tools of `owner` may come from. A private server's own key is its user's alone.
    pub(crate) fn tool_rules(&self, owner: &Owner) -> Vec<GrantRule> {
        match self.settings.is_private && owner.is_none() {
            true => vec![GrantRule { path: "/".into(), writable: false }],
            false => self.settings.grant_rules.clone(),
        }
    }

    /// It blocks.
    pub(crate) fn snapshots_of(&self, owner: &Owner) -> Result<Vec<SnapshotInfo>> {
        let mut own = self.history.store.snapshots_of(owner.as_deref())?;
        own.retain(|info| !info.has_expired());
        Ok(own)
    }

    /// It blocks.
    pub(crate) fn require_snapshot_room(&self, owner: &Owner, is_automatic: bool) -> Result<()> {
        let quota = self.quota(owner);
        let most = quota.snapshots.filter(|_| !is_automatic);
        if most.or(quota.snapshot_bytes).is_none() {
            return Ok(());
        }
        let own = self.snapshots_of(owner)?;
        check_count("snapshots", own.iter().filter(|info| !info.automatic).count(), most)?;
        check_count("bytes of snapshots", counted_bytes(&own) as usize, quota.snapshot_bytes)
    }
}

impl Services {
    /// A limit that someone asked for must hold or be refused; only our own may be left out.
    pub fn default_limits(&self) -> Limits {
        with_defaults(self.settings.default_limits, enforceable(&self.jail, safety_limits()))
    }
}
