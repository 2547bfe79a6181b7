//! What the options of a new sandbox mean for one that exists. What is left out stays as it is.

use sandbank_api::{CreateSandbox, Error, Mount, RawPath, Result, SandboxInfo, VolumeMount};
use sandbank_client::Sandbox;

use crate::signals;

/// In the metadata: the `--snapshot` that it was made with.
pub const SNAPSHOT_KEY: &str = "work.snapshot";

/// Refuses what cannot change. Gives the mounts that are still to be made.
pub fn check<'a>(
    wanted: &'a CreateSandbox,
    sandbox: &Sandbox,
    info: &SandboxInfo,
) -> Result<Vec<&'a Mount>> {
    let present = match wanted.mounts.is_empty() {
        true => Vec::new(),
        false => sandbox.mounts(&signals::control())?,
    };
    let place = |path: &RawPath| path.clone().starting_at(Some(&info.cwd)).absolute();
    let at_its_path = |mount: &Mount| present.iter().find(|it| it.path == place(&mount.path));
    let is_other_mount = |mount: &Mount| {
        at_its_path(mount)
            .is_some_and(|it| it.url != mount.source.url() || it.read_only != mount.read_only)
    };
    let has_volume = |wanted: &VolumeMount| {
        info.volumes.iter().any(|it| {
            (&it.volume, it.path.absolute(), it.read_only, it.frozen)
                == (&wanted.volume, place(&wanted.path), wanted.read_only, wanted.frozen)
        })
    };
    let running = match wanted.services.is_empty() && !wanted.entrypoint {
        true => Vec::new(),
        false => sandbox.services(&signals::control())?,
    };
    let runs = |name: &str, command: Option<&String>| {
        running.iter().any(|it| it.name == name && command.is_none_or(|text| *text == it.command))
    };
    let has_services = wanted.services.iter().all(|(name, service)| {
        runs(name, service.as_ref().and_then(|service| service.command.as_ref()))
    });
    let started_from = info.metadata.get(SNAPSHOT_KEY);
    let differences = [
        ("--image", wanted.image.as_ref().is_some_and(|image| *image != info.image)),
        ("--snapshot", wanted.snapshot.as_ref().is_some_and(|name| Some(name) != started_from)),
        ("--disk", wanted.limits.disk.is_some_and(|disk| Some(disk) != info.limits.disk)),
        ("--nested", wanted.nested && !info.nested),
        ("--durable", wanted.durable.is_some_and(|durable| durable != info.durable)),
        ("user", wanted.user.as_ref().is_some_and(|user| *user != info.user)),
        ("sudo", wanted.sudo.is_some_and(|sudo| sudo != info.sudo)),
        ("--service", !has_services),
        ("--entrypoint", wanted.entrypoint && !runs("entrypoint", None)),
        ("--grant", wanted.grants.iter().any(|grant| !info.grants.contains(grant))),
        ("--volume", !wanted.volumes.iter().all(has_volume)),
        ("--mount", wanted.mounts.iter().any(is_other_mount)),
    ];
    let fixed: Vec<_> = differences.iter().filter(|it| it.1).map(|it| it.0).collect();
    if !fixed.is_empty() {
        return Err(Error::invalid(format!(
            "{} cannot change in a sandbox that exists, by an option or by the manifest; make \
             another with --name, or remove this one with `sandbank work --rm`",
            fixed.join(", ")
        )));
    }
    Ok(wanted.mounts.iter().filter(|mount| at_its_path(mount).is_none()).collect())
}
