//! Finds out what this machine allows, by trying it.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use sandbank_api::{Check, Limits, Result, Verdict, random_hex};

use crate::mounts::mount_table;
use crate::{CgroupChoice, Jail, LateMount, MIN_DISK_BYTES, make_private_folder, remove_path};

const OLDEST_KERNEL: (u32, u32) = (5, 19);

/// Is given the pidfd of a guest.
type Trial = fn(BorrowedFd) -> Result<()>;

#[derive(Default)]
struct Findings(Vec<Check>);

impl Findings {
    fn fine(&mut self, name: &str, detail: impl Into<String>) {
        let (name, detail) = (name.into(), detail.into());
        self.0.push(Check { name, verdict: Verdict::Ok, detail, remedy: None });
    }

    fn lacking(&mut self, name: &str, verdict: Verdict, detail: impl ToString, remedy: &str) {
        let (name, detail) = (name.into(), detail.to_string());
        self.0.push(Check { name, verdict, detail, remedy: Some(remedy.into()) });
    }
}

/// Starts a throwaway sandbox inside `data_dir`, beside any server that is using it.
pub fn examine(data_dir: &Path, try_network: Trial) -> Vec<Check> {
    let mut findings = Findings::default();
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_KERNEL {
        findings.fine("kernel", format!("Linux {release}"));
    } else {
        findings.lacking(
            "kernel",
            Verdict::Missing,
            format!("Linux {release}"),
            "use Linux 5.19 or later",
        );
    }
    if !rustix::process::geteuid().is_root() {
        findings.lacking(
            "privileges",
            Verdict::Missing,
            "not running as root",
            "run Sandbank with sudo",
        );
        return findings.0;
    }
    findings.fine("privileges", "running as root");
    let scratch = data_dir.join(format!("doctor-{}", random_hex(4)));
    let tried = make_private_folder(&scratch)
        .and_then(|()| try_sandbox(&scratch, try_network, &mut findings));
    if let Err(error) = tried.and(remove_path(&scratch)) {
        let remedy = "keep the data folder on a local filesystem, and run any container privileged";
        findings.lacking("sandboxes", Verdict::Missing, error, remedy);
    }
    findings.0
}

fn try_sandbox(scratch: &Path, try_network: Trial, findings: &mut Findings) -> Result<()> {
    let jail = Jail::open(&scratch.canonicalize()?, CgroupChoice::Auto)?;
    let layer = jail.current_host_layer()?;
    let root = jail.mount_root(Path::new("plain"), &[], &layer, None)?;
    let wanted = Limits { memory: Some(1 << 28), cpus: Some(1.0), processes: Some(64), disk: None };
    let limits = jail.cgroups.enforceable(wanted);
    let (guest, cgroup) = jail.launch("trial", &root, Vec::new(), &limits)?;
    findings.fine("sandboxes", "namespaces, the overlay and seccomp work");
    match try_network(guest.process.as_fd()) {
        Ok(()) => findings.fine("network", "nftables can redirect a sandbox's connections"),
        Err(error) => {
            let remedy = "load the modules nf_tables, nft_chain_nat and nft_redir";
            findings.lacking("network", Verdict::Limited, error, remedy);
        }
    }
    drop((guest, cgroup));

    let dropped = root.dropped_options()?.join(" and ");
    if dropped.is_empty() {
        findings.fine("overlay", "folders rename, and hard links stay linked");
    } else {
        let remedy = "keep /usr and the data folder on ext4, XFS or Btrfs";
        findings.lacking(
            "overlay",
            Verdict::Limited,
            format!("the kernel turned off {dropped}"),
            remedy,
        );
    }
    let hidden = mount_table()?
        .into_iter()
        .find(|mount| mount.point.parent().is_some_and(|above| above.starts_with("/usr")));
    if let Some(mount) = hidden {
        let detail =
            format!("{} is a mount of its own, so sandboxes see it empty", mount.point.display());
        findings.lacking(
            "host image",
            Verdict::Limited,
            detail,
            "keep all of /usr on one filesystem",
        );
    } else if jail.host_image.usr_is_mapped {
        findings.fine("host image", "root in a sandbox can change its own /usr");
    } else {
        let detail = "the filesystem of /usr cannot map owners, so sandboxes can only read it";
        findings.lacking("host image", Verdict::Limited, detail, "keep /usr on ext4, XFS or Btrfs");
    }
    for (name, controller, enforced) in [
        ("memory limit", "memory", limits.memory.is_some()),
        ("cpu limit", "cpu", limits.cpus.is_some()),
        ("process limit", "pids", limits.processes.is_some()),
    ] {
        if enforced {
            findings.fine(name, format!("cgroup v{}", jail.cgroups.version()));
        } else {
            let detail = format!("the {controller} cgroup controller is not available");
            let remedy = "enable it in the cgroup above the server's, or run the server as a service with Delegate=yes";
            findings.lacking(name, Verdict::Limited, detail, remedy);
        }
    }
    match LateMount::fuse(true) {
        Ok(_) => findings.fine("bucket mounts", "FUSE works"),
        Err(_) => {
            let remedy = "load the fuse module, and let the server's user open /dev/fuse";
            findings.lacking("bucket mounts", Verdict::Limited, "/dev/fuse cannot be used", remedy);
        }
    }
    match jail.mount_root(Path::new("limited"), &[], &layer, Some(MIN_DISK_BYTES)) {
        Ok(_) => findings.fine("disk limit", "loop devices and mkfs.ext4 work"),
        Err(error) => {
            let remedy = "install e2fsprogs and load the loop module";
            findings.lacking("disk limit", Verdict::Limited, error, remedy);
        }
    }
    Ok(())
}
