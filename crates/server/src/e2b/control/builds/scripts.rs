//! Text for `/bin/sh` that does what E2B's builder does.

use crate::e2b::envd::STARTUP_FILES;

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// E2B runs every command in a login shell, and in the user's home unless a folder was set.
pub fn in_login_shell(command: &str, has_folder: bool) -> String {
    let start = if has_folder { "" } else { "cd 2>/dev/null; " };
    let shell = r#""$([ -x /bin/bash ] && echo /bin/bash || echo /bin/sh)""#;
    format!("{start}exec {shell} -l -c {}", quoted(command))
}

/// Makes the account if the image lacks it, with no need of `useradd`. A number needs none.
pub fn add_user(user: &str) -> String {
    format!(
        r#"set -e; PATH=$PATH:/usr/bin:/bin; name={}; number=1001; shell=/bin/bash
        case $name in ""|[.-]*|*[!A-Za-z0-9._-]*) echo "that is not an account's name"; exit 1
        ;; *[!0-9]*) ;; *) exit; esac
        if id "$name" >/dev/null 2>&1; then exit; fi
        while grep -q ":$number:" /etc/passwd /etc/group; do number=$((number + 1)); done
        [ -x $shell ] || shell=/bin/sh
        grep -q "^$name:" /etc/group || echo "$name:x:$number:" >>/etc/group
        group=$(grep "^$name:" /etc/group | cut -d: -f3)
        echo "$name:*:$number:$group::/home/$name:$shell" >>/etc/passwd
        mkdir -p "/home/$name"; chown "$number:$group" "/home/$name""#,
        quoted(user.split(':').next().unwrap_or_default())
    )
}

/// What every sandbox of E2B's has, as in [`crate::e2b::envd::furnish`]. It can run again.
pub fn furnish() -> String {
    let files = STARTUP_FILES
        .map(|(path, text)| format!("[ -e {path} ] || printf %s {} >{path}\n", quoted(text)));
    format!(
        "set -e; PATH=$PATH:/usr/bin:/bin; mkdir -p /code /home/user; chmod 777 /code
        {}find /home/user ! -user user -exec chown -h user:user {{}} +
        chmod 777 /usr/local /usr/local/*/ 2>/dev/null || true",
        files.concat()
    )
}

/// E2B adds `ss` to every image, so the check of `wait_for_port` is put in other words.
pub fn ready_check(command: &str) -> String {
    let port = command.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#);
    let Some(port) = port.and_then(|rest| rest.strip_suffix(r#")" ]"#)?.parse::<u16>().ok()) else {
        return command.into();
    };
    // A TCP socket that listens, or a UDP socket with no peer.
    format!("grep -qsE ':{port:04X} 0+:0000 0[A7] ' /proc/net/[tu][cd]p /proc/net/[tu][cd]p6")
}

/// Fails at once if the image lacks the program of `wait_for_url` or `wait_for_process`.
pub fn require_checker(command: &str) -> Option<String> {
    let program = command.split(' ').next().filter(|first| ["curl", "pgrep"].contains(first))?;
    let advice = format!("the ready command needs {program}; install it in an earlier step");
    Some(format!("command -v {program} >/dev/null || {{ echo {}; exit 127; }}", quoted(&advice)))
}
