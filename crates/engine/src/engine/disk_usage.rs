//! What `sandbank df` shows.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use sandbank_api::{Context, DiskUsage, ItemUsage, Result};
use sandbank_jail::{IMAGES, LAYERS};

use super::Engine;
use crate::metrics::bytes_in;
use crate::sandbox::Sandbox;
use crate::services::Services;
use crate::tenant::{Owner, Viewer};

impl Engine {
    pub async fn disk_usage(&self) -> Result<DiskUsage> {
        let volumes = self.volumes.identities();
        let sandboxes = self.registry.settled();
        self.with_snapshots(move |access| measure(access, &access.viewer, &sandboxes, volumes))
            .await
    }
}

fn measure(
    services: &Services,
    viewer: &Viewer,
    sandboxes: &[Arc<Sandbox>],
    volumes: Vec<(String, String, Owner)>,
) -> Result<DiskUsage> {
    let (data_dir, store) = (&services.settings.data_dir, &services.history.store);
    let is_main = viewer.owner().is_none();
    let mut usage = DiskUsage::default();
    let mut tenants = BTreeMap::<String, u64>::new();
    let mut add = |list: &mut Vec<ItemUsage>, owner: Owner, item: ItemUsage| match owner {
        Some(tenant) if is_main => *tenants.entry(tenant).or_default() += item.bytes,
        _ => list.push(item),
    };
    for sandbox in sandboxes.iter().filter(|one| is_main || viewer.is(&one.tenant)) {
        let (id, name, bytes) =
            (sandbox.id.clone(), sandbox.name.clone(), sandbox.monitor.footprint.measure()?);
        add(&mut usage.sandboxes, sandbox.tenant.clone(), ItemUsage { id, name, bytes });
    }
    for (id, name, owner) in volumes {
        if is_main || viewer.is(&owner) {
            let bytes = bytes_in(&data_dir.join("volumes").join(&id))?;
            add(&mut usage.volumes, owner, ItemUsage { id, name: Some(name), bytes });
        }
    }
    usage.tenants.extend(tenants.into_iter().map(|(id, bytes)| ItemUsage {
        id,
        name: None,
        bytes,
    }));
    for list in [&mut usage.sandboxes, &mut usage.volumes, &mut usage.tenants] {
        list.sort_by_cached_key(|item| (Reverse(item.bytes), item.id.clone()));
    }
    usage.node = services.settings.node.as_ref().map(|node| node.name.clone());
    if !is_main {
        let all = store.snapshots()?.into_iter().map(|snapshot| snapshot.info);
        let own: Vec<_> = all.filter(|info| viewer.is(&info.tenant)).collect();
        usage.store = crate::services::counted_bytes(&own);
        return Ok(usage);
    }
    let disk = rustix::fs::statvfs(data_dir).during("cannot measure the disk")?;
    Ok(DiskUsage {
        store: store.pack_bytes()?,
        store_cache: Some(bytes_in(&data_dir.join("store-cache"))?),
        layers: Some(bytes_in(&data_dir.join(LAYERS))?),
        images: Some(bytes_in(&data_dir.join(IMAGES))?),
        free: Some(disk.f_bavail.saturating_mul(disk.f_frsize)),
        ..usage
    })
}
