//! What one instruction says.

use std::collections::BTreeMap;

use parse_dockerfile::{self as syntax, Flag, Instruction, JsonOrStringArray, UnescapedString};
use sandbank_api::{Error, Result};

use crate::lines::{HereDocument, Logical, split_words};
use crate::unsupported;

pub enum Parsed {
    From(From),
    Action(Action),
}

pub struct From {
    pub base: String,
    pub name: Option<String>,
    pub platform: Option<String>,
}

pub enum Action {
    /// Names and defaults.
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Run(Run),
    /// `COPY` or `ADD`.
    Copy(Copy),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    User(String),
    Workdir(String),
    Volume(Vec<String>),
    /// It speaks to Docker about a running container. The text says what stands in its place.
    Inert(&'static str),
}

pub enum Command {
    Exec(Vec<String>),
    Shell(String),
}

pub struct Run {
    pub command: Command,
    /// A here-document that starts with `#!`. The command is then its interpreter.
    pub script: Option<String>,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
}

/// The fields of a `--mount`, each under its usual name. `type` is always there.
pub type Mount = BTreeMap<&'static str, String>;

#[derive(Default)]
pub struct Copy {
    pub is_add: bool,
    pub sources: Vec<String>,
    pub documents: Vec<HereDocument>,
    pub destination: String,
    pub from: Option<String>,
    pub owner: Option<String>,
    pub mode: Option<String>,
    pub checksum: Option<String>,
    pub exclude: Vec<String>,
    pub keeps_parents: bool,
    pub unpacks: Option<bool>,
}

pub fn parse_instruction(logical: Logical, escape: char) -> Result<Parsed> {
    let Logical { text, documents, .. } = logical;
    // The parser refuses it, though it is how a base's entrypoint is cleared.
    if String::from_iter(text.split_whitespace()).eq_ignore_ascii_case("ENTRYPOINT[]") {
        return Ok(Parsed::Action(Action::Entrypoint(Command::Exec(Vec::new()))));
    }
    let before = format!("# escape={escape}\nFROM scratch\n");
    let raw: String = documents.iter().map(|document| &*document.raw).collect();
    let whole = format!("{before}{text}\n{raw}");
    let parsed = syntax::parse_iter(&whole).and_then(|mut all| all.nth(1).transpose());
    let shown: String = text.chars().take(60).collect();
    let parsed = parsed.map_err(|error| Error::invalid(format!("{error:#}: {shown}")))?;
    let action = match parsed {
        Some(Instruction::From(from)) => {
            let mut platform = None;
            for flag in &from.options {
                match &*flag.name.value {
                    "platform" => platform = Some(value_of(flag)?),
                    _ => return Err(unknown(flag)),
                }
            }
            let name = from.as_.map(|(_, name)| owned(&name));
            return Ok(Parsed::From(From { base: owned(&from.image), name, platform }));
        }
        Some(Instruction::Arg(it)) => {
            let declare = |word: &str| match word.split_once('=') {
                Some((name, default)) => (name.into(), Some(default.into())),
                None => (word.into(), None),
            };
            Action::Arg(split_words(&it.arguments.value, escape).into_iter().map(declare).collect())
        }
        Some(Instruction::Env(it)) => Action::Env(pairs(&it.arguments.value, escape)?),
        Some(Instruction::Label(it)) => Action::Label(pairs(&it.arguments.value, escape)?),
        Some(Instruction::Run(it)) => {
            let start = it.options.last().map_or(it.run.span.end, |flag| flag.span().end);
            let line = whole.get(start..before.len() + text.len()).unwrap_or_default().trim();
            Action::Run(run(&it, line, &documents)?)
        }
        Some(Instruction::Copy(it)) => {
            copy(Copy { documents, ..Copy::default() }, &it.options, &it.src, &it.dest)?
        }
        Some(Instruction::Add(it)) => {
            let add = Copy { is_add: true, documents, ..Copy::default() };
            copy(add, &it.options, &it.src, &it.dest)?
        }
        Some(Instruction::Cmd(it)) => Action::Cmd(command(&it.arguments)),
        Some(Instruction::Entrypoint(it)) => Action::Entrypoint(command(&it.arguments)),
        Some(Instruction::Shell(it)) => Action::Shell(all_owned(&it.arguments)),
        Some(Instruction::User(it)) => Action::User(owned(&it.arguments)),
        Some(Instruction::Workdir(it)) => Action::Workdir(owned(&it.arguments)),
        Some(Instruction::Volume(it)) => Action::Volume(match &it.arguments {
            JsonOrStringArray::Json(paths) => all_owned(&paths.value),
            JsonOrStringArray::String(paths) => all_owned(paths),
        }),
        Some(Instruction::Maintainer(it)) => {
            let name = it.name.value.replace('\'', "");
            Action::Label(vec![("maintainer".into(), format!("'{name}'"))])
        }
        Some(Instruction::Expose(_)) => Action::Inert("any port of a sandbox can have a URL"),
        Some(Instruction::Healthcheck(_)) => Action::Inert("a service has `ready` for that"),
        Some(Instruction::Stopsignal(_)) => {
            Action::Inert("a sandbox that stops kills its processes")
        }
        Some(Instruction::Onbuild(_)) => {
            return Err(unsupported("ONBUILD is not supported; put it in the later Dockerfile"));
        }
        _ => return Err(unsupported(format!("{shown} is not supported; leave it out"))),
    };
    Ok(Parsed::Action(action))
}

fn owned(word: &UnescapedString) -> String {
    word.value.to_string()
}

fn all_owned(words: &[UnescapedString]) -> Vec<String> {
    words.iter().map(owned).collect()
}

fn command(parsed: &syntax::Command) -> Command {
    match parsed {
        syntax::Command::Exec(words) => Command::Exec(all_owned(&words.value)),
        syntax::Command::Shell(text) => Command::Shell(text.value.into()),
        _ => Command::Exec(Vec::new()),
    }
}

fn unknown(flag: &Flag) -> Error {
    let value = flag.value.as_ref().map(|it| format!("={}", it.value)).unwrap_or_default();
    unsupported(format!("--{}{value} is not supported; leave it out", flag.name.value))
}

fn value_of(flag: &Flag) -> Result<String> {
    let missing = || Error::invalid(format!("write --{0} as --{0}=VALUE", flag.name.value));
    flag.value.as_ref().map(owned).ok_or_else(missing)
}

fn is_on(flag: &Flag) -> Result<bool> {
    let value = flag.value.as_ref().map_or(Ok(true), |it| it.value.to_lowercase().parse());
    value.map_err(|_| Error::invalid(format!("--{} is true or false", flag.name.value)))
}

/// `A=1 B=2`, or the older `A 1`.
fn pairs(text: &str, escape: char) -> Result<Vec<(String, String)>> {
    let words = split_words(text, escape);
    if let [name, _, ..] = words[..]
        && !name.contains('=')
    {
        return Ok(vec![(name.into(), text.trim()[name.len()..].trim_start().into())]);
    }
    let pair = |word: &str| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err(Error::invalid(format!("{word:?} is not NAME=VALUE"))),
    };
    words.into_iter().map(pair).collect()
}

fn run(parsed: &syntax::RunInstruction, line: &str, documents: &[HereDocument]) -> Result<Run> {
    let words = split_words(line, '\\');
    let is_alone = line.starts_with("<<") && matches!(words[..], [_] | ["<<" | "<<-", _]);
    let (command, script) = match documents {
        [] if line.is_empty() => return Err(Error::invalid("RUN needs a command")),
        [] => (command(&parsed.arguments), None),
        [only] if is_alone => {
            match only.content.lines().next().and_then(|it| it.strip_prefix("#!")) {
                // As the kernel does, with one argument at most.
                Some(first) => {
                    let words = first.trim().splitn(2, [' ', '\t']).map(|word| word.trim().into());
                    (Command::Exec(words.collect()), Some(only.content.clone()))
                }
                None => (Command::Shell(only.content.clone()), None),
            }
        }
        _ => {
            let raw: String = documents.iter().map(|document| &*document.raw).collect();
            (Command::Shell(format!("{line}\n{raw}")), None)
        }
    };
    let mut run = Run { command, script, mounts: Vec::new(), is_offline: false };
    for flag in &parsed.options {
        match (&*flag.name.value, flag.value.as_ref().map(|it| &*it.value)) {
            ("mount", _) => run.mounts.push(mount(&value_of(flag)?)?),
            ("network", Some("none")) => run.is_offline = true,
            ("network", Some("default")) | ("security", Some("sandbox")) => {}
            _ => return Err(unknown(flag)),
        }
    }
    Ok(run)
}

fn mount(text: &str) -> Result<Mount> {
    let text = text.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(text);
    let fields = text.split(',').filter(|field| !field.is_empty());
    let fields = fields.map(|field| field.split_once('=').unwrap_or((field, "true")));
    let kind = fields.clone().find(|(name, _)| *name == "type").map_or("bind", |(_, kind)| kind);
    let known: &[&'static str] = match kind {
        "bind" => &["target", "source", "from", "rw", "ro"],
        "cache" => &["target", "id", "source", "from", "sharing", "mode", "uid", "gid", "rw", "ro"],
        "secret" => &["target", "id", "source", "env", "required", "mode", "uid", "gid"],
        "tmpfs" => &["target"],
        _ => {
            return Err(unsupported(format!(
                "a mount of type={kind} is not supported; use bind, cache, secret or tmpfs"
            )));
        }
    };
    let mut mount = Mount::from([("type", kind.to_owned())]);
    for (name, value) in fields.filter(|(name, _)| *name != "type") {
        let usual = match name {
            "dst" | "destination" => "target",
            "src" => "source",
            "readonly" => "ro",
            "readwrite" => "rw",
            name => name,
        };
        let Some(usual) = known.iter().find(|it| **it == usual) else {
            return Err(Error::invalid(format!("a {kind} mount has no option {name:?}")));
        };
        mount.insert(usual, value.into());
    }
    if kind != "secret" && !mount.contains_key("target") {
        return Err(Error::invalid(format!("a {kind} mount needs a target")));
    }
    Ok(mount)
}

fn copy(
    mut copy: Copy,
    flags: &[Flag],
    sources: &[syntax::Source],
    destination: &UnescapedString,
) -> Result<Action> {
    for flag in flags {
        match (&*flag.name.value, copy.is_add) {
            ("chown", _) => copy.owner = Some(value_of(flag)?),
            ("chmod", _) => copy.mode = Some(value_of(flag)?),
            ("exclude", _) => copy.exclude.push(value_of(flag)?),
            // It only lets Docker reuse a layer. Here every copy is by reference.
            ("link", _) => _ = is_on(flag)?,
            ("from", false) => copy.from = Some(value_of(flag)?),
            ("parents", false) => copy.keeps_parents = is_on(flag)?,
            ("checksum", true) => copy.checksum = Some(value_of(flag)?),
            ("unpack", true) => copy.unpacks = Some(is_on(flag)?),
            _ => return Err(unknown(flag)),
        }
    }
    for source in sources {
        if let syntax::Source::Path(path) = source {
            copy.sources.push(owned(path));
        }
    }
    Ok(Action::Copy(Copy { destination: owned(destination), ..copy }))
}
