//! `sandbank tenant`

use sandbank_api::{Error, Quota, Result, TenantInfo, parse_size};

use crate::stdio::{print_json, print_table, printable, size};
use crate::{failure, signals};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the tenants, with their quotas
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Change a tenant's quota, and make the tenant if need be; what is not named stays
    Quota(Bounds),
    /// Delete tenants, with their keys, sandboxes, volumes and snapshots
    Rm {
        #[arg(value_name = "TENANT", required = true)]
        names: Vec<String>,
        /// Say that their files are to go
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct Bounds {
    tenant: String,
    /// The most sandboxes
    #[arg(long, value_name = "COUNT")]
    sandboxes: Option<u64>,
    /// The most volumes
    #[arg(long, value_name = "COUNT")]
    volumes: Option<u64>,
    /// The most snapshots, automatic ones aside
    #[arg(long, value_name = "COUNT")]
    snapshots: Option<u64>,
    /// How much its snapshots may add to the store, like 100GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    snapshot_bytes: Option<u64>,
    /// The most memory for each sandbox
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The most cores for each sandbox
    #[arg(long, value_name = "CORES")]
    cpus: Option<f64>,
    /// The most processes for each sandbox
    #[arg(long, value_name = "COUNT")]
    processes: Option<u64>,
    /// The most disk for each sandbox, and for each volume
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk: Option<u64>,
    /// Let it use the grants and bucket profiles in the server's config
    #[arg(long)]
    host_access: bool,
    /// First remove every bound, and host access
    #[arg(long)]
    reset: bool,
}

impl Bounds {
    fn laid_over(&self, mut quota: Quota) -> Quota {
        quota.sandboxes = self.sandboxes.or(quota.sandboxes);
        quota.volumes = self.volumes.or(quota.volumes);
        quota.snapshots = self.snapshots.or(quota.snapshots);
        quota.snapshot_bytes = self.snapshot_bytes.or(quota.snapshot_bytes);
        quota.limits.memory = self.memory.or(quota.limits.memory);
        quota.limits.cpus = self.cpus.or(quota.limits.cpus);
        quota.limits.processes = self.processes.or(quota.limits.processes);
        quota.limits.disk = self.disk.or(quota.limits.disk);
        quota.host_access |= self.host_access;
        quota
    }
}

pub fn main(action: Action) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    match action {
        Action::Ls { json: true } => print_json(&client.tenants(&control)?)?,
        Action::Ls { json: false } => print(&client.tenants(&control)?)?,
        Action::Quota(bounds) => {
            let old = client.tenants(&control)?.into_iter().find(|one| one.name == bounds.tenant);
            let old = old.filter(|_| !bounds.reset).map(|one| one.quota).unwrap_or_default();
            print(&[client.set_quota(&bounds.tenant, &bounds.laid_over(old), &control)?])?;
        }
        Action::Rm { force: false, .. } => {
            return Err(Error::invalid(
                "this deletes their sandboxes, volumes and snapshots; add --force, or only revoke their keys",
            ));
        }
        Action::Rm { names, .. } => {
            return failure::for_each(&names, |name| client.delete_tenant(name, &control));
        }
    }
    Ok(0)
}

fn print(tenants: &[TenantInfo]) -> Result<()> {
    let heading = "NAME SANDBOXES VOLUMES SNAPSHOTS STORED MEMORY CPUS PROCESSES DISK HOST";
    let mut words = heading.split(' ').map(String::from);
    let mut rows = vec![std::array::from_fn(|_| words.next().unwrap_or_default())];
    let count = |bound: Option<u64>| bound.map_or("-".into(), |count| count.to_string());
    let bytes = |bound: Option<u64>| bound.map_or("-".into(), size);
    rows.extend(tenants.iter().map(|TenantInfo { name, quota }| {
        [
            printable(name),
            count(quota.sandboxes),
            count(quota.volumes),
            count(quota.snapshots),
            bytes(quota.snapshot_bytes),
            bytes(quota.limits.memory),
            quota.limits.cpus.map_or("-".into(), |cpus| cpus.to_string()),
            count(quota.limits.processes),
            bytes(quota.limits.disk),
            if quota.host_access { "yes" } else { "no" }.into(),
        ]
    }));
    print_table(&rows)
}
