//! The variables of a Dockerfile, and the steps that its instructions become with them.

use std::collections::BTreeMap;

use sandbank_api::{DEFAULT_USER, Error, ErrorCode, Result, Secret};
use sandbank_dockerfile::{self as syntax, Command, Expander};
use sandbank_image::own_platform;

use super::Stage;
use super::copy::{CopyStep, Origin};
use super::mounts::{Mount, MountKind};
use super::run::RunStep;
use crate::services::BaseImage;

pub type Variables = BTreeMap<String, String>;

/// What a command has if its image sets none.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];
const ACCOUNT_TOOLS: [&str; 8] = [
    "useradd",
    "adduser",
    "groupadd",
    "addgroup",
    "usermod -u",
    "usermod --uid",
    "groupmod -g",
    "groupmod --gid",
];

/// These reach a `RUN` with no `ARG`.
pub fn is_proxy_arg(name: &str) -> bool {
    PROXY_ARGS.iter().any(|known| known.eq_ignore_ascii_case(name))
}

pub fn platform_args() -> Variables {
    let platform = own_platform();
    let (system, processor) = platform.split_once('/').unwrap_or_default();
    let values = [("PLATFORM", &*platform), ("OS", system), ("ARCH", processor), ("VARIANT", "")];
    let both = |(name, value): (&str, &str)| {
        ["BUILD", "TARGET"].map(|it| (format!("{it}{name}"), value.into()))
    };
    values.into_iter().flat_map(both).collect()
}

pub fn check_platform(asked: &str) -> Result<()> {
    let (own, asked) =
        (own_platform(), asked.replace("x86_64", "amd64").replace("aarch64", "arm64"));
    let mut names = asked.strip_prefix("linux/").unwrap_or(&asked).split('/');
    match names.next() {
        Some(name) if matches!(name, "" | "linux") || own == format!("linux/{name}") => Ok(()),
        _ => Err(Error::new(
            ErrorCode::Unsupported,
            format!("the platform {asked} is not supported; this server builds for {own}"),
        )),
    }
}

/// A stage, and what its instructions have set that an image does not keep.
#[derive(Clone)]
pub struct Scope {
    pub stage: Stage,
    pub args: Variables,
    pub labels: Variables,
    pub shell: Vec<String>,
    /// The stage has its own `CMD`, which an `ENTRYPOINT` leaves alone.
    pub has_cmd: bool,
    pub escape: char,
}

impl Scope {
    pub fn new(stage: Stage, escape: char) -> Self {
        let (shell, labels) = (vec!["/bin/sh".into(), "-c".into()], Variables::new());
        let args = match &stage.base {
            BaseImage::Oci(image) => image.account_env(),
            BaseImage::Host(_) => Variables::new(),
        };
        Self { stage, args, labels, shell, has_cmd: false, escape }
    }

    fn expanding<T>(&self, work: impl FnOnce(&Expander) -> T) -> T {
        let mut variables = Variables::from([("PATH".into(), PATH.into())]);
        variables.extend(self.args.clone().into_iter().chain(self.stage.settings.env.clone()));
        work(&Expander { variables: &variables, escape: self.escape })
    }

    pub fn word(&self, text: &str) -> Result<String> {
        self.expanding(|expander| expander.word(text))
    }

    fn optional(&self, text: Option<&String>) -> Result<Option<String>> {
        Ok(text.map(|text| self.word(text)).transpose()?.filter(|word| !word.is_empty()))
    }

    /// Each sees the variables as they were before all of them.
    pub fn pairs(&self, pairs: &[(String, String)]) -> Result<Variables> {
        pairs.iter().map(|(name, value)| Ok((self.word(name)?, self.word(value)?))).collect()
    }

    pub fn argv(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(words) => words.clone(),
            Command::Shell(text) => self.shell.iter().chain([text]).cloned().collect(),
        }
    }

    pub fn copy_step(&self, copy: &syntax::Copy, from: Origin) -> Result<CopyStep> {
        let words = |all: &[String]| all.iter().map(|it| self.word(it)).collect::<Result<Vec<_>>>();
        let is_remote = |source: &String| source.contains("://") || source.starts_with("git@");
        let (urls, sources): (Vec<_>, Vec<_>) =
            words(&copy.sources)?.into_iter().partition(is_remote);
        let is_git = |url: &String| {
            !url.starts_with("http")
                || url.split(['#', '?']).next().is_some_and(|it| it.ends_with(".git"))
        };
        if !copy.is_add && !urls.is_empty() {
            return Err(Error::invalid("COPY takes no URL; use ADD"));
        } else if urls.iter().any(is_git) {
            let message =
                "ADD takes only http and https URLs, and no git repository; use RUN git clone";
            return Err(Error::new(ErrorCode::Unsupported, message));
        } else if copy.checksum.is_some() && (urls.len() != 1 || !sources.is_empty()) {
            return Err(Error::invalid("--checksum needs exactly one source, which is a URL"));
        }
        let document = |it: &syntax::HereDocument| match it.expands {
            true => Ok((it.name.clone(), self.expanding(|words| words.document(&it.content))?)),
            false => Ok((it.name.clone(), it.content.clone())),
        };
        Ok(CopyStep {
            from,
            sources,
            documents: copy.documents.iter().map(document).collect::<Result<_>>()?,
            urls,
            checksum: self.optional(copy.checksum.as_ref())?,
            destination: self.optional(Some(&copy.destination))?.unwrap_or(".".into()),
            owner: self.optional(copy.owner.as_ref())?,
            mode: self.optional(copy.mode.as_ref())?,
            exclude: words(&copy.exclude)?,
            keeps_parents: copy.keeps_parents,
            keeps_link: false,
            unpacks_sources: copy.unpacks.unwrap_or(copy.is_add),
            unpacks_urls: copy.unpacks.unwrap_or(false),
        })
    }

    /// With no mounts yet.
    pub fn run_step(&self, run: &syntax::Run, given: &Variables) -> RunStep {
        let (argv, script) = (self.argv(&run.command), run.script.clone());
        let names_tool = |text: &String| ACCOUNT_TOOLS.iter().any(|tool| text.contains(tool));
        let texts = || argv.iter().chain(&script);
        let (mut env, mut passing_env) = (self.args.clone(), given.clone());
        let set = &self.stage.settings.env;
        env.retain(|name, _| !set.contains_key(name));
        passing_env.retain(|name, _| {
            is_proxy_arg(name) && !set.contains_key(name) && !env.contains_key(name)
        });
        // A script may call those tools too, so root sees `user` only where it asks for it.
        let is_gap = |it: char| !it.is_alphanumeric() && !"_-/".contains(it);
        let names_user = |text: &String| text.split(is_gap).any(|word| word == DEFAULT_USER);
        let user = self.stage.settings.user.as_deref().unwrap_or("root");
        let may_call_tool = matches!(self.stage.base, BaseImage::Oci(_))
            && matches!(user.split(':').next(), Some("root" | "0"))
            && !texts().any(names_user);
        let (hides_user, is_offline) = (may_call_tool || texts().any(names_tool), run.is_offline);
        RunStep { argv, script, env, passing_env, is_offline, hides_user, ..RunStep::default() }
    }

    pub fn add_mount(
        &self,
        step: &mut RunStep,
        fields: &syntax::Mount,
        from: Origin,
        secrets: &BTreeMap<String, Secret>,
    ) -> Result<()> {
        let field = |name: &str| self.optional(fields.get(name));
        let number = |name: &str, radix: u32, default: u32| {
            let parsed = field(name)?.map(|text| u16::from_str_radix(&text, radix).map(u32::from));
            parsed
                .unwrap_or(Ok(default))
                .map_err(|_| Error::invalid(format!("a mount's {name} is not a number")))
        };
        let (mut target, source) = (field("target")?, field("source")?);
        let (kind, mode) = match &*fields["type"] {
            "bind" => (MountKind::Bind { from, source: source.unwrap_or_default() }, 0),
            "tmpfs" => (MountKind::Empty, 0o1777),
            "cache" => {
                let place = self.stage.absolute(target.as_deref().unwrap_or_default());
                let id = field("id")?.unwrap_or(place.to_string());
                let first = fields.get("from").map(|_| (from, source.unwrap_or_default()));
                let is_read_only = field("ro")?.is_some_and(|it| it != "false");
                (MountKind::Cache { id, first, is_read_only }, 0o755)
            }
            _ => {
                let name =
                    target.as_deref().and_then(|path| path.rsplit('/').next()).map(String::from);
                let id = field("id")?.or(source).or(name);
                let id = id.ok_or_else(|| Error::invalid("a secret mount needs an id"))?;
                let Some(secret) = secrets.get(&id) else {
                    let message = format!("the secret {id:?} is required; give it to the build");
                    let is_required =
                        field("required")?.is_some_and(|it| !it.eq_ignore_ascii_case("false"));
                    return if is_required { Err(Error::invalid(message)) } else { Ok(()) };
                };
                if let Some(name) = field("env")? {
                    step.passing_env.insert(name.clone(), secret.expose().into());
                    step.secret_ids.insert(name.clone(), id.clone());
                    // The key and the snapshots have only that it was given.
                    step.env.insert(name, String::new());
                    if target.is_none() {
                        return Ok(());
                    }
                }
                target.get_or_insert(format!("/run/secrets/{id}"));
                (MountKind::Secret { id }, 0o400)
            }
        };
        let target = target.ok_or_else(|| Error::invalid("a mount's target is empty"))?;
        step.mounts.push(Mount {
            target: self.stage.absolute(&target),
            kind,
            mode: number("mode", 8, mode)? & 0o7777,
            owner: format!("{}:{}", number("uid", 10, 0)?, number("gid", 10, 0)?),
        });
        Ok(())
    }
}
