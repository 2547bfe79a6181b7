//! How each version of cgroups spells a limit.

use sandbank_api::Limits;

use super::layout::Controller;

/// The kernel's default, over which processor time is shared out.
const PERIOD_MICROSECONDS: f64 = 100_000.0;

pub struct Setting {
    pub controller: Controller,
    pub file: &'static str,
    pub value: String,
    /// The file exists only where the kernel accounts for swap.
    pub optional: bool,
}

pub fn for_limits(limits: &Limits, unified: bool) -> Vec<Setting> {
    let mut settings = Vec::new();
    let mut add = |controller, file: &'static str, value: String| {
        let optional = file.contains("swap") || file.contains("memsw");
        settings.push(Setting { controller, file, value, optional });
    };
    match limits.memory {
        Some(bytes) if unified => {
            add(Controller::Memory, "memory.max", bytes.to_string());
            add(Controller::Memory, "memory.swap.max", "0".into());
        }
        Some(bytes) => {
            add(Controller::Memory, "memory.limit_in_bytes", bytes.to_string());
            add(Controller::Memory, "memory.memsw.limit_in_bytes", bytes.to_string());
        }
        None => {}
    }
    match limits.cpus.map(|cpus| (cpus * PERIOD_MICROSECONDS).round()) {
        Some(quota) if unified => {
            add(Controller::Cpu, "cpu.max", format!("{quota} {PERIOD_MICROSECONDS}"))
        }
        Some(quota) => add(Controller::Cpu, "cpu.cfs_quota_us", quota.to_string()),
        None => {}
    }
    if let Some(count) = limits.processes {
        add(Controller::Pids, "pids.max", count.to_string());
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_has_its_own_files_and_formats() {
        let limits = Limits { memory: Some(4096), cpus: Some(0.5), processes: Some(9), disk: None };
        let written: Vec<_> = for_limits(&limits, true)
            .iter()
            .map(|one| format!("{}={}", one.file, one.value))
            .collect();
        assert_eq!(
            written,
            ["memory.max=4096", "memory.swap.max=0", "cpu.max=50000 100000", "pids.max=9"]
        );
    }
}
