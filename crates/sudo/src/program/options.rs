//! The command line. Options end at the first word that is not one, and most have nothing to do.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

pub const USAGE: &str =
    "usage: sudo [-EHSikKlnsvV] [-u USER] [-g GROUP] [-D FOLDER] [NAME=VALUE]... [COMMAND]...";

#[derive(Debug, Default)]
pub struct Options<'a> {
    pub user: Option<&'a [u8]>,
    pub group: Option<&'a [u8]>,
    pub folder: Option<&'a [u8]>,
    pub keep_all_variables: bool,
    pub kept_variables: Vec<&'a [u8]>,
    pub login: bool,
    pub shell: bool,
    /// What to print when there is no command to run; for most such options, nothing.
    pub answer: Option<&'static str>,
    /// Assignments, then the command.
    pub rest: &'a [&'a [u8]],
}

impl<'a> Options<'a> {
    pub fn parse(arguments: &'a [&'a [u8]]) -> Result<Self, String> {
        let mut options = Self { rest: arguments, ..Self::default() };
        while let [[b'-', letters @ ..], rest @ ..] = options.rest {
            options.rest = rest;
            if letters == b"-" {
                break;
            } else if let [b'-', long @ ..] = letters {
                let mut halves = long.splitn(2, |byte| *byte == b'=');
                options.take(halves.next().unwrap_or_default(), halves.next())?;
                continue;
            }
            for at in 0..letters.len() {
                let (letter, after) = letters[at..].split_at(1);
                let takes_value = b"ugDp".contains(&letter[0]);
                options.take(letter, (takes_value && !after.is_empty()).then_some(after))?;
                if takes_value {
                    break;
                }
            }
        }
        Ok(options)
    }

    fn take(&mut self, option: &[u8], attached: Option<&'a [u8]>) -> Result<(), String> {
        let option = String::from_utf8_lossy(option);
        let mut value = || {
            let value = attached.or_else(|| self.rest.split_off_first().copied());
            value.ok_or_else(|| format!("the option {option} needs a value"))
        };
        match (&*option, attached) {
            ("u" | "user", _) => self.user = Some(value()?),
            ("g" | "group", _) => self.group = Some(value()?),
            ("D" | "chdir", _) => self.folder = Some(value()?),
            ("preserve-env", Some(names)) => {
                self.kept_variables.extend(names.split(|byte| *byte == b','));
            }
            ("E" | "preserve-env", None) => self.keep_all_variables = true,
            ("i" | "login", _) => self.login = true,
            ("s" | "shell", _) => self.shell = true,
            // There is never a password, and HOME is always the target's.
            ("p" | "prompt", _) => _ = value()?,
            ("n" | "non-interactive" | "S" | "stdin" | "A" | "askpass" | "H" | "set-home", _) => {}
            ("v" | "validate" | "k" | "reset-timestamp" | "K" | "remove-timestamp", _) => {
                self.answer = Some("");
            }
            ("l" | "list", _) => self.answer = Some("(ALL : ALL) NOPASSWD: ALL"),
            ("V" | "version", _) => self.answer = Some("Sandbank sudo"),
            ("h" | "help", _) => self.answer = Some(USAGE),
            _ => return Err(format!("the option {option} is not supported\n{USAGE}")),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &'static str) -> Result<Options<'static>, String> {
        Options::parse(line.split(' ').map(str::as_bytes).collect::<Vec<_>>().leak())
    }

    #[test]
    fn options_end_at_the_command() {
        let options = parsed("-nEuann ls -u bob").unwrap();
        assert_eq!((options.user, options.keep_all_variables), (Some(&b"ann"[..]), true));
        assert_eq!(options.rest.join(&b' '), b"ls -u bob");
        assert_eq!(parsed("--user=ann -- -x").unwrap().rest, [b"-x"]);
        assert_eq!(parsed("-g staff id").unwrap().rest, [b"id"]);
    }

    #[test]
    fn a_bad_option_is_refused_by_name() {
        assert!(parsed("--edit f").unwrap_err().contains("edit"));
        assert!(parsed("--user").unwrap_err().contains("user needs a value"));
    }
}
