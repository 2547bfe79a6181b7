//! Checks the caller, becomes the target, and is replaced by the command.

#![no_std]
#![no_main]

extern crate alloc;

mod accounts;
mod kernel;
mod options;
mod runtime;

use alloc::borrow::Cow;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use alloc::{format, vec};

use accounts::{Account, Accounts};
use kernel::Errno;
use options::{Options, USAGE};

const SEARCH_PATH: &[u8] = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const ALWAYS_KEPT: [&[u8]; 5] = [b"TERM", b"COLORTERM", b"LANG", b"LANGUAGE", b"TZ"];
/// Variables that name a file here make programs trust the server, in a sandbox that has secrets.
const TRUST_FOLDER: &[u8] = b"/sys/sandbank/";
const USER_ID: u32 = 1000;

/// Names and values.
type Environment<'a> = Vec<(&'a [u8], Cow<'a, [u8]>)>;

fn run(arguments: &[&[u8]], variables: &[&[u8]]) -> Result<(), String> {
    let options = Options::parse(arguments)?;
    let accounts =
        Accounts { passwd: kernel::read(c"/etc/passwd"), group: kernel::read(c"/etc/group") };
    authorize(&accounts)?;
    let name = options.user.unwrap_or(b"root");
    let target = accounts.find(name.strip_prefix(b"#").unwrap_or(name));
    let target = target.ok_or_else(|| unknown("user", name))?;
    let gid = match options.group {
        Some(name) => accounts.find_group(name).ok_or_else(|| unknown("group", name))?,
        None => target.gid,
    };
    let assignments = options.rest.iter().map_while(|word| assignment(word));
    let words = &options.rest[assignments.clone().count()..];
    let command = match (words, options.answer) {
        _ if options.login || options.shell => shell_command(&target, options.login, words),
        ([], Some("")) => return Ok(()),
        ([], Some(answer)) => return Ok(kernel::print(1, &format!("{answer}\n"))),
        ([_, ..], None | Some("")) => words.to_vec(),
        _ => return Err(USAGE.into()),
    };
    let mut environment = environment(variables, &options, &accounts, &target);
    assignments.for_each(|(name, value)| set(&mut environment, name, value.into()));

    let failed =
        |step, what, errno| format!("cannot {step} {}: {errno}", <[u8]>::escape_ascii(what));
    kernel::become_user(target.uid, gid, &accounts.groups_of(&target))
        .map_err(|errno| failed("become", target.name, errno))?;
    if let Some(folder) = options.folder.or(options.login.then_some(target.home)) {
        kernel::enter(folder).map_err(|errno| failed("enter", folder, errno))?;
    }
    Err(failed("run", command[0], execute(&command, &environment)))
}

fn unknown(kind: &str, name: &[u8]) -> String {
    format!("the sandbox has no {kind} called \"{}\"", name.escape_ascii())
}

fn authorize(accounts: &Accounts) -> Result<(), &'static str> {
    let map = kernel::read(c"/proc/self/uid_map");
    if !String::from_utf8_lossy(&map).split_ascii_whitespace().eq(["0", "0", "65536"]) {
        return Err("there is no root to become: this is not a sandbox, or its server has a \
            single id; see sandbank doctor");
    }
    let status = kernel::read(c"/proc/self/status");
    if kernel::uid() != 0 && String::from_utf8_lossy(&status).contains("NoNewPrivs:\t1") {
        return Err("no process here may gain rights, as in a sandbox that was made without sudo");
    }
    let is_member = |gid| kernel::groups().contains(&gid);
    if [0, USER_ID].contains(&kernel::uid()) || accounts.find_group(b"sudo").is_some_and(is_member)
    {
        return Ok(());
    }
    Err("only root, user and the members of the group sudo may use sudo")
}

fn shell_command<'a>(target: &Account<'a>, login: bool, words: &[&'a [u8]]) -> Vec<&'a [u8]> {
    let mut command = vec![target.shell];
    if login {
        command.push(b"-l");
    }
    if !words.is_empty() {
        command.extend([b"-c", &br#""$@""#[..], target.shell]);
        command.extend(words);
    }
    command
}

fn assignment(word: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = word.iter().position(|byte| *byte == b'=')?;
    Some((&word[..at], &word[at + 1..]))
}

fn set<'a>(environment: &mut Environment<'a>, name: &'a [u8], value: Cow<'a, [u8]>) {
    environment.retain(|(other, _)| *other != name);
    environment.push((name, value));
}

fn environment<'a>(
    variables: &[&'a [u8]],
    options: &Options,
    accounts: &'a Accounts,
    target: &Account<'a>,
) -> Environment<'a> {
    let mut environment: Environment = vec![(b"PATH", SEARCH_PATH.into())];
    for (name, value) in variables.iter().filter_map(|variable| assignment(variable)) {
        if options.keep_all_variables
            || options.kept_variables.contains(&name)
            || ALWAYS_KEPT.contains(&name)
            || name.starts_with(b"LC_")
            || value.windows(TRUST_FOLDER.len()).any(|part| part == TRUST_FOLDER)
        {
            set(&mut environment, name, value.into());
        }
    }
    let digits = |id: u32| Cow::Owned(id.to_string().into_bytes());
    let caller = accounts.with_id(kernel::uid());
    for (name, value) in [
        ("HOME", target.home.into()),
        ("SHELL", target.shell.into()),
        ("USER", target.name.into()),
        ("LOGNAME", target.name.into()),
        ("SUDO_USER", caller.map_or(digits(kernel::uid()), |caller| caller.name.into())),
        ("SUDO_UID", digits(kernel::uid())),
        ("SUDO_GID", digits(kernel::gid())),
    ] {
        set(&mut environment, name.as_bytes(), value);
    }
    environment
}

/// Looks for the program as `execvp` does. Returns only if it cannot be run.
fn execute(command: &[&[u8]], environment: &Environment) -> Errno {
    let variables = environment.iter().map(|(name, value)| [name, &b"="[..], value].concat());
    let variables: Vec<_> = variables.collect();
    let attempt = |program: &[u8]| match kernel::execute(program, command, &variables) {
        Errno::NOEXEC => {
            let script = [&[&b"/bin/sh"[..], program], &command[1..]].concat();
            kernel::execute(script[0], &script, &variables)
        }
        errno => errno,
    };
    if command[0].contains(&b'/') {
        return attempt(command[0]);
    }
    let path = environment.iter().find(|(name, _)| name == b"PATH");
    let mut outcome = Errno::NOENT;
    for folder in path.map_or(SEARCH_PATH, |(_, path)| path).split(|byte| *byte == b':') {
        let folder = if folder.is_empty() { b"." } else { folder };
        match attempt(&[folder, b"/", command[0]].concat()) {
            Errno::NOENT | Errno::NOTDIR => {}
            Errno::ACCESS => outcome = Errno::ACCESS,
            errno => return errno,
        }
    }
    outcome
}
