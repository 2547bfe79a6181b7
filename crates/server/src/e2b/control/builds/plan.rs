//! What a client asks to have built, checked before anything runs.

use sandbank_api::{PullImage, Secret};
use serde::Deserialize;

use crate::e2b::control::reference::BASE;
use crate::e2b::failure::{Failure, Outcome};

const MAX_STEPS: usize = 1000;
/// What the SDKs mean by `from_base_image`.
const STOCK_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Request {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<RawStep>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Login {
    Registry { username: String, password: Secret },
    Gcp { service_account_json: Secret },
    Aws {},
}

/// The SDKs also send what only they need, such as `forceUpload`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawStep {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

pub struct Plan {
    pub base: Base,
    pub skips_cache: bool,
    pub steps: Vec<Step>,
    pub start: Option<String>,
    pub ready: Option<String>,
}

pub enum Base {
    Image(PullImage),
    Template(String),
}

pub struct Step {
    pub action: Action,
    /// For the log.
    pub text: String,
    /// So do all after it.
    pub skips_cache: bool,
}

pub enum Action {
    Run { command: String, user: Option<String> },
    Copy(Files),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

pub struct Files {
    pub hash: String,
    pub source: String,
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<String>,
}

impl Request {
    pub fn check(self) -> Outcome<Plan> {
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let base = match (given(self.from_image), given(self.from_template)) {
            (Some(image), None) if STOCK_IMAGES.contains(&image.trim()) => {
                Base::Template(BASE.into())
            }
            (Some(image), None) => Base::Image(pull_of(image.trim(), self.from_image_registry)?),
            (None, Some(template)) => Base::Template(template),
            _ => return Err(Failure::invalid("give either fromImage or fromTemplate")),
        };
        if self.steps.len() > MAX_STEPS {
            return Err(Failure::invalid(format!("a template can have {MAX_STEPS} steps")));
        }
        Ok(Plan {
            base,
            skips_cache: self.force == Some(true),
            steps: (1..).zip(self.steps).map(check_step).collect::<Outcome<_>>()?,
            start: given(self.start_cmd),
            ready: given(self.ready_cmd),
        })
    }
}

fn pull_of(image: &str, login: Option<Login>) -> Outcome<PullImage> {
    let mut request = PullImage::default();
    (request.name, request.if_missing) = (image.into(), true);
    (request.username, request.password) = match login {
        None => (None, None),
        Some(Login::Registry { username, password }) => (Some(username), Some(password)),
        // Google's registries take a service account's key as this user's password.
        Some(Login::Gcp { service_account_json }) => {
            (Some("_json_key".into()), Some(service_account_json))
        }
        Some(Login::Aws {}) => {
            let instead = "call from_image with the username AWS, and the password that \
                `aws ecr get-login-password` prints";
            return Err(Failure::unsupported("from_aws_registry", instead));
        }
    };
    Ok(request)
}

fn check_step((number, step): (usize, RawStep)) -> Outcome<Step> {
    let (kind, args) = (step.kind.to_ascii_uppercase(), &step.args[..]);
    let optional = |place: usize| args.get(place).filter(|text| !text.is_empty()).cloned();
    let (action, shown) = match (&*kind, args, step.files_hash) {
        ("RUN", [command] | [command, _], _) => {
            (Action::Run { command: command.clone(), user: optional(1) }, command.clone())
        }
        ("COPY", [source, destination, rest @ ..], Some(hash)) if rest.len() <= 2 => {
            let shown = format!("{source} {destination}");
            let (source, destination) = (fixed_part(source), destination.clone());
            let files = Files { hash, source, destination, owner: optional(2), mode: optional(3) };
            (Action::Copy(files), shown)
        }
        ("ENV", [_, _, ..], _) if args.len().is_multiple_of(2) => {
            let pairs =
                args.as_chunks::<2>().0.iter().map(|[name, value]| (name.clone(), value.clone()));
            // Values may be secret.
            let names = Vec::from_iter(args.iter().step_by(2).map(String::as_str));
            (Action::Env(pairs.collect()), names.join(" "))
        }
        ("WORKDIR", [path], _) if !path.is_empty() => (Action::Workdir(path.clone()), path.clone()),
        ("USER", [user], _) if !user.is_empty() => (Action::User(user.clone()), user.clone()),
        ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER", ..) => {
            return Err(Failure::invalid(format!("step {number}: {kind} has the wrong arguments")));
        }
        _ => {
            let instead = "use RUN, COPY, ENV, WORKDIR or USER";
            return Err(Failure::unsupported(&format!("{kind:?} in step {number}"), instead));
        }
    };
    Ok(Step { action, text: format!("{kind} {shown}"), skips_cache: step.force == Some(true) })
}

/// The folders before the first name with a wildcard. A client sends only what matches, so all
/// that arrives below them is copied.
fn fixed_part(source: &str) -> String {
    let names = source.split('/').take_while(|name| !name.contains(['*', '?', '[', '{']));
    let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
    if names.is_empty() { ".".into() } else { names.join("/") }
}
