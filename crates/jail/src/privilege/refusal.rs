//! Works out what bars an ordinary user from user namespaces.

use std::{fs, io};

use super::Refusal;

pub fn explain(error: io::Error) -> Refusal {
    let (barrier, remedy) = barrier(|path| fs::read_to_string(path).ok());
    Refusal {
        cause: format!("an ordinary user cannot use a user namespace here ({error}): {barrier}"),
        remedy: format!("{remedy}, or run Sandbank as root"),
    }
}

/// `read` gives the content of a file.
fn barrier(read: impl Fn(&str) -> Option<String>) -> (&'static str, &'static str) {
    let is = |setting: &str, value| {
        read(&format!("/proc/sys/{setting}")).is_some_and(|text| text.trim() == value)
    };
    let is_filtered = read("/proc/self/status").is_some_and(|status| {
        status.lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"]))
    });
    if is("user/max_user_namespaces", "0") {
        ("a sysctl allows none", "run `sysctl user.max_user_namespaces=30000` as root")
    } else if is("kernel/unprivileged_userns_clone", "0") {
        ("a sysctl bars them", "run `sysctl kernel.unprivileged_userns_clone=1` as root")
    } else if is_filtered
        || ["/.dockerenv", "/run/.containerenv"].into_iter().any(|mark| read(mark).is_some())
    {
        (
            "a container or a seccomp filter bars them",
            "start the container with `--security-opt seccomp=unconfined --security-opt \
             apparmor=unconfined --security-opt systempaths=unconfined`",
        )
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        (
            "AppArmor restricts them",
            "give the sandbank program an AppArmor profile with the rule `userns,` (see \
             docs/without-root.md), or run `sysctl kernel.apparmor_restrict_unprivileged_userns=0` as root",
        )
    } else {
        (
            "the kernel lacks them, they are used up, or this is a chroot",
            "use a kernel with CONFIG_USER_NS, and raise the sysctl user.max_user_namespaces",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_barrier_has_its_own_remedy() {
        for (file, content, remedy) in [
            ("/proc/sys/user/max_user_namespaces", "0\n", "max_user_namespaces=30000"),
            ("/proc/sys/kernel/unprivileged_userns_clone", "0\n", "userns_clone=1"),
            ("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n", "AppArmor profile"),
            ("/proc/self/status", "Name:\tx\nSeccomp:\t2\n", "seccomp=unconfined"),
            ("/.dockerenv", "", "seccomp=unconfined"),
            ("/proc/sys/kernel/unprivileged_userns_clone", "1\n", "CONFIG_USER_NS"),
        ] {
            let (_, found) = barrier(|path| (path == file).then(|| content.to_owned()));
            assert!(found.contains(remedy), "{file}: {found}");
        }
    }
}
