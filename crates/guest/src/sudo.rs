//! The `sudo` of every sandbox: a setuid copy of this program.
//!
//! It asks for no password, and serves root, `user` and the group `sudo`. A host's own sudo cannot
//! be counted on to exist, nor to work without the host's `/etc`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, fs, io};

use rustix::process::{Gid, Uid, getgid, getgroups, getuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sandbank_api::{Context, Error, ErrorCode, RawPath, Result, VERSION};

use crate::accounts::{Account, Accounts};
use crate::process::SEARCH_PATH;
use crate::{GUEST_ID, USER_ID};

const USAGE: &str =
    "usage: sudo [-EHSikKlnsvV] [-u USER] [-g GROUP] [-D FOLDER] [NAME=VALUE]... [COMMAND]...";

#[derive(Debug, Default, PartialEq)]
struct Options {
    user: Option<String>,
    group: Option<String>,
    folder: Option<String>,
    keep_all_variables: bool,
    kept_variables: Vec<String>,
    login: bool,
    shell: bool,
    /// What to print when there is no command to run; for most such options, nothing.
    answer: Option<String>,
    /// Assignments, then the command.
    rest: Vec<OsString>,
}

/// Whether this process was started as `sudo`, or with more privilege than its caller has.
pub fn is_invoked() -> bool {
    // SAFETY: `getauxval` only reads what the kernel gave the process at its start.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let name = env::args_os().next().unwrap_or_default();
    is_privileged || std::path::Path::new(&name).file_name() == Some("sudo".as_ref())
}

pub fn main() -> ExitCode {
    match parse(env::args_os().skip(1)).and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("sudo: {error}");
            ExitCode::FAILURE
        }
    }
}

/// By hand, because options end at the first word that is not one, and most have nothing to do.
fn parse(mut arguments: impl Iterator<Item = OsString>) -> Result<Options> {
    let mut options = Options::default();
    while let Some(argument) = arguments.next() {
        let text = argument.to_string_lossy().into_owned();
        let mut take = |option: &str, attached: Option<&str>| {
            let next = || arguments.next().map(|value| value.to_string_lossy().into_owned());
            options.take(option, attached, next)
        };
        if text == "--" {
            break;
        } else if let Some(long) = text.strip_prefix("--") {
            let (name, value) = long.split_once('=').unzip();
            take(name.unwrap_or(long), value)?;
        } else if let Some(letters) = text.strip_prefix('-') {
            for (at, letter) in letters.char_indices() {
                let rest = &letters[at + letter.len_utf8()..];
                let takes_value = "ugDp".contains(letter);
                take(
                    &letter.to_string(),
                    Some(rest).filter(|rest| takes_value && !rest.is_empty()),
                )?;
                if takes_value {
                    break;
                }
            }
        } else {
            options.rest.push(argument);
            break;
        }
    }
    options.rest.extend(arguments);
    Ok(options)
}

impl Options {
    fn take(
        &mut self,
        option: &str,
        attached: Option<&str>,
        next: impl FnOnce() -> Option<String>,
    ) -> Result<()> {
        let value = || {
            let missing = || Error::invalid(format!("the option {option} needs a value"));
            attached.map(String::from).or_else(next).ok_or_else(missing)
        };
        match (option, attached) {
            ("u" | "user", _) => self.user = Some(value()?),
            ("g" | "group", _) => self.group = Some(value()?),
            ("D" | "chdir", _) => self.folder = Some(value()?),
            ("preserve-env", Some(names)) => {
                self.kept_variables.extend(names.split(',').map(String::from));
            }
            ("E" | "preserve-env", None) => self.keep_all_variables = true,
            ("i" | "login", _) => self.login = true,
            ("s" | "shell", _) => self.shell = true,
            // There is never a password, and HOME is always the target's.
            ("p" | "prompt", _) => drop(value()?),
            ("n" | "non-interactive" | "S" | "stdin" | "A" | "askpass" | "H" | "set-home", _) => {}
            ("v" | "validate" | "k" | "reset-timestamp" | "K" | "remove-timestamp", _) => {
                self.answer = Some(String::new());
            }
            ("l" | "list", _) => self.answer = Some("(ALL : ALL) NOPASSWD: ALL\n".into()),
            ("V" | "version", _) => self.answer = Some(format!("Sandbank sudo {VERSION}\n")),
            ("h" | "help", _) => self.answer = Some(format!("{USAGE}\n")),
            _ => {
                return Err(Error::invalid(format!(
                    "the option {option} is not supported\n{USAGE}"
                )));
            }
        }
        Ok(())
    }
}

fn run(options: Options) -> Result<()> {
    let accounts = Accounts::current();
    authorize(&accounts)?;
    let mut target =
        accounts.find(options.user.as_deref().unwrap_or("root").trim_start_matches('#'))?;
    if let Some(group) = &options.group {
        let unknown = || Error::invalid(format!("the sandbox has no group called {group:?}"));
        target.gid = accounts.find_group(group).ok_or_else(unknown)?;
    }
    let is_assignment = |word: &&OsString| word.as_bytes().contains(&b'=');
    let (assignments, words) =
        options.rest.split_at(options.rest.iter().take_while(is_assignment).count());
    let mut command = match (words, &options.answer) {
        _ if options.login || options.shell => shell_command(&target, options.login, words),
        ([], Some(answer)) => {
            return Ok(io::Write::write_all(&mut io::stdout(), answer.as_bytes())?);
        }
        (_, Some(answer)) if !answer.is_empty() => return Err(Error::invalid(USAGE)),
        ([], None) => return Err(Error::invalid(USAGE)),
        ([program, arguments @ ..], _) => {
            let mut command = Command::new(program);
            command.args(arguments);
            command
        }
    };
    set_environment(&mut command, &options, &accounts, &target);
    for assignment in assignments {
        let mut halves = assignment.as_bytes().splitn(2, |byte| *byte == b'=');
        let mut half = || std::ffi::OsStr::from_bytes(halves.next().unwrap_or_default());
        command.env(half(), half());
    }
    if let Some(folder) = options.folder.as_ref().or(options.login.then_some(&target.home)) {
        command.current_dir(folder);
    }
    become_user(&target).during(format_args!("cannot become {}", target.name))?;
    let program = RawPath::from(command.get_program().as_bytes());
    Err(command.exec()).during(format_args!("cannot run {program}"))
}

fn authorize(accounts: &Accounts) -> Result<()> {
    let refusal = |reason: &str| Err(Error::new(ErrorCode::PermissionDenied, reason));
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if !map.split_whitespace().eq(["0", "0", &GUEST_ID.to_string()]) {
        return refusal("Sandbank acts as sudo only inside a sandbox");
    }
    let in_group = |gid| getgroups().is_ok_and(|groups| groups.contains(&Gid::from_raw(gid)));
    if [0, USER_ID].contains(&getuid().as_raw())
        || accounts.find_group("sudo").is_some_and(in_group)
    {
        return Ok(());
    }
    refusal("only root, user and the members of the group sudo may use sudo")
}

fn shell_command(target: &Account, login: bool, words: &[OsString]) -> Command {
    let mut command = Command::new(&target.shell);
    if login {
        command.arg("-l");
    }
    if !words.is_empty() {
        command.args(["-c", r#""$@""#, &target.shell]).args(words);
    }
    command
}

fn set_environment(
    command: &mut Command,
    options: &Options,
    accounts: &Accounts,
    target: &Account,
) {
    let is_kept = |name: &str| {
        options.keep_all_variables
            || options.kept_variables.iter().any(|kept| kept == name)
            || ["TERM", "COLORTERM", "LANG", "LANGUAGE", "TZ"].contains(&name)
            || name.starts_with("LC_")
    };
    command.env_clear().env("PATH", SEARCH_PATH);
    command.envs(env::vars_os().filter(|(name, _)| is_kept(&name.to_string_lossy())));
    command.envs([
        ("HOME", target.home.clone()),
        ("SHELL", target.shell.clone()),
        ("USER", target.name.clone()),
        ("LOGNAME", target.name.clone()),
        ("SUDO_USER", accounts.user_name(getuid().as_raw())),
        ("SUDO_UID", getuid().as_raw().to_string()),
        ("SUDO_GID", getgid().as_raw().to_string()),
    ]);
}

fn become_user(target: &Account) -> rustix::io::Result<()> {
    let groups: Vec<_> = target.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
    let (uid, gid) = (Uid::from_raw(target.uid), Gid::from_raw(target.gid));
    set_thread_groups(&groups)?;
    set_thread_res_gid(gid, gid, gid)?;
    set_thread_res_uid(uid, uid, uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Options> {
        parse(line.split(' ').map(OsString::from))
    }

    #[test]
    fn options_end_at_the_command() {
        let options = parsed("-nEuann ls -u bob").unwrap();
        assert_eq!((options.user.as_deref(), options.keep_all_variables), (Some("ann"), true));
        assert_eq!(options.rest, ["ls", "-u", "bob"]);
        assert_eq!(parsed("--user=ann -- -x").unwrap().rest, ["-x"]);
    }

    #[test]
    fn an_unknown_option_is_refused_by_name() {
        assert!(parsed("--edit f").unwrap_err().message.contains("edit"));
    }
}
