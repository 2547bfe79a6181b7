//! The `/etc` of the host image.

use std::fs;
use std::path::Path;

use sandbank_api::{RESOLVER, Result};
use sandbank_guest::USER_ID;

use super::builder::Builder;
use crate::enter::HOSTNAME;

/// What programs in `/usr` need in order to run. Files that may hold a token or name a private
/// server (`pip.conf`, `npmrc`, `gitconfig`, `apt`, `maven/settings.xml`) are not on the list.
const FROM_HOST: &[&str] = &[
    "alpine-release",
    "alternatives",
    "ca-certificates",
    "ca-certificates.conf",
    "crypto-policies",
    "debian_version",
    "fonts",
    "groff",
    "inputrc",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "locale.alias",
    "login.defs",
    "lsb-release",
    "magic",
    "magic.mime",
    "manpath.config",
    "matplotlibrc",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/tls/cert.pem",
    "pki/tls/openssl.cnf",
    "protocols",
    "redhat-release",
    "rpc",
    "services",
    "shells",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
    "vim",
];

/// Folders whose names carry a version.
const FROM_HOST_BY_PREFIX: [&str; 4] = ["python3", "java", "perl", "ImageMagick"];

/// Any user becomes any other with no password only through `sudo`; these are for `su` as root,
/// `useradd` and the like.
const PAM_RULES: &str = "auth sufficient pam_rootok.so\nauth required pam_deny.so\n\
    account required pam_permit.so\nsession required pam_permit.so\npassword required pam_unix.so\n";

const PROFILE: &str = r#"for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset script
if [ -n "${BASH-}" ] && [ -n "${PS1-}" ]; then . /etc/bash.bashrc; fi
"#;

pub fn generate(layer: &Builder) -> Result<()> {
    let etc = Path::new("etc");
    FROM_HOST.iter().try_for_each(|name| layer.copy_from_host(&etc.join(name)))?;
    for entry in fs::read_dir("/etc")? {
        let name = entry?.file_name();
        if FROM_HOST_BY_PREFIX.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            layer.copy_from_host(&etc.join(name))?;
        }
    }
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let passwd = format!(
        "root:x:0:0:root:/root:{shell}\n\
         user:x:{USER_ID}:{USER_ID}::/home/user:{shell}\n\
         nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"
    );
    let group = format!(
        "root:x:0:\ntty:x:5:\nmail:x:8:\nsudo:x:27:user\nusers:x:100:\nuser:x:{USER_ID}:\nnogroup:x:65534:\n"
    );
    layer.file("etc/passwd", passwd, 0o644)?;
    layer.file("etc/group", group, 0o644)?;
    layer.file("etc/shadow", "root:*:::::::\nuser:*:::::::\nnobody:*:::::::\n", 0o600)?;
    layer.file("etc/hostname", format!("{HOSTNAME}\n"), 0o644)?;
    layer.file("etc/hosts", format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"), 0o644)?;
    layer.file("etc/resolv.conf", format!("nameserver {RESOLVER}\n"), 0o644)?;
    let lookups = "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n";
    layer.file("etc/nsswitch.conf", lookups, 0o644)?;
    layer.file("etc/profile", PROFILE, 0o644)?;
    layer.file(
        "etc/bash.bashrc",
        "if [ -n \"${PS1-}\" ]; then PS1='\\u@\\h:\\w\\$ '; fi\n",
        0o644,
    )?;
    for folder in ["etc/pam.d", "etc/profile.d", "etc/skel"] {
        layer.folder(folder, 0o755, 0)?;
    }
    layer.file("etc/pam.d/other", PAM_RULES, 0o644)?;
    layer.link("etc/localtime", "/usr/share/zoneinfo/UTC")?;
    layer.link("etc/mtab", "/proc/mounts")
}
