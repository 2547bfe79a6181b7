//! `sandbank image build`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandbank_api::{
    BuildEvent, BuildImage, CODE_TEMPLATE, Context, Error, ErrorCode, Limits, NetworkRules, Result,
    Secret, parse_size,
};
use sandbank_client::read_dockerfile;

use crate::docker_config::login_for;
use crate::progress::with_bar;
use crate::pull::pull;
use crate::stdio::{STDERR, Stdin, note, print_json, print_line, printable};

const CODE_DOCKERFILE: &str = include_str!("../../templates/code-interpreter-v1/Dockerfile");
const MAX_SECRET_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// The context: the folder that COPY and ADD read
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// What to call it; the name then serves wherever an image's does
    #[arg(short = 't', long = "tag", visible_alias = "name", value_name = "NAME")]
    #[arg(required_unless_present = "builtin")]
    name: Option<String>,
    /// Build a Dockerfile that comes with Sandbank, by default under its own name
    #[arg(long, value_name = "NAME", value_parser = [CODE_TEMPLATE], conflicts_with_all = ["folder", "file"])]
    builtin: Option<String>,
    /// The Dockerfile, or - for standard input [default: FOLDER/Dockerfile]
    #[arg(short, long, visible_alias = "dockerfile", value_name = "FILE")]
    file: Option<PathBuf>,
    /// The value of an ARG; NAME alone takes it from your variable, if that is set
    #[arg(long, visible_alias = "arg", value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// For RUN --mount=type=secret: id=ID,src=FILE or id=ID,env=VARIABLE
    #[arg(long, value_name = "id=ID,…")]
    secret: Vec<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Let no connection out of the build
    #[arg(long, conflicts_with_all = ["allow", "deny"])]
    no_network: bool,
    /// Let connections out only to these: an address, a CIDR, a name, or *. and a name
    #[arg(long, value_name = "ENTRY")]
    allow: Vec<String>,
    /// Let no connection out to this; it wins over --allow
    #[arg(long, value_name = "ENTRY")]
    deny: Vec<String>,
    /// The limit on a step's memory, like 2GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The limit on a step's processor time, in cores
    #[arg(long, value_name = "CORES")]
    cpus: Option<f64>,
    /// The limit on a step's processes and threads
    #[arg(long, value_name = "COUNT")]
    processes: Option<u64>,
    /// The limit on the disk space that a step writes to, like 10GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk: Option<u64>,
    /// Show no steps and no output
    #[arg(short, long)]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let Arguments { folder, name, file, target, no_cache, quiet, .. } = arguments;
    let Arguments { memory, cpus, processes, disk, .. } = arguments;
    let name = name.or(arguments.builtin.clone()).unwrap_or_default();
    let limits = Limits { memory, cpus, processes, disk };
    let mut request = BuildImage { name, target, no_cache, limits, ..BuildImage::default() };
    let arg = |text: &String| match text.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((text.clone(), std::env::var(text).ok()?)),
    };
    request.args = arguments.build_arg.iter().filter_map(arg).collect();
    request.secrets = arguments.secret.iter().map(|it| secret(it)).collect::<Result<_>>()?;
    let mut rules = NetworkRules::default();
    (rules.enabled, rules.deny) = (!arguments.no_network, arguments.deny);
    rules.allow = Some(arguments.allow).filter(|allow| !allow.is_empty());
    request.network = Some(rules).filter(NetworkRules::closes_anything);
    if file.as_deref() == Some(Path::new("-")) {
        request.dockerfile = read_dockerfile(Stdin).during("standard input")? + "\n";
    }
    let file = file.map(|file| if file.exists() { file } else { folder.join(file) });

    let client = crate::client()?;
    let mut show = |event: &BuildEvent| match (event, event.log_text().filter(|_| !quiet)) {
        (_, None) => Ok(()),
        (BuildEvent::Output { .. }, Some(text)) => STDERR.send(text.as_bytes()),
        (_, Some(line)) => {
            let line = printable(&line.trim_end().replace('\t', " "));
            STDERR.send(format!("{line}\n").as_bytes())
        }
    };
    if arguments.builtin.is_some() {
        request.dockerfile = CODE_DOCKERFILE.into();
    }
    let mut pulled = BTreeSet::new();
    let built = loop {
        let place = (&*folder, file.as_deref());
        let built = with_bar(|it| match arguments.builtin {
            Some(_) => client.build_image(&request, &mut show, it),
            None => client.build_image_at(request.clone(), place, &mut show, it),
        });
        // As for `--image`, a login is unlocked and sent only once a pull without it has failed.
        let missing =
            built.as_ref().err().and_then(unpulled).filter(|it| pulled.insert(it.clone()));
        let Some((login, name)) = missing.and_then(|it| Some((login_for(&it)?, it))) else {
            break built;
        };
        if let Err(error) = pull(&client, &name, Some(login), true) {
            crate::signals::check()?;
            note(format_args!("with your docker login: {}", printable(&error.message)));
            break built;
        }
    };
    let image = built.map_err(|mut error| {
        // The rest is the end of the output, which was shown.
        if error.code == ErrorCode::BuildFailed && !quiet {
            error.message.truncate(error.message.find('\n').unwrap_or(usize::MAX));
        }
        error
    })?;
    if arguments.json { print_json(&image) } else { print_line(printable(&image.id)) }.map(|()| 0)
}

/// The image that a build could not pull. Only the server knows what its variables make of a name.
fn unpulled(error: &Error) -> Option<String> {
    let (_, rest) = error.message.lines().next()?.split_once(": cannot pull ")?;
    Some(rest.split_once(": ")?.0.into())
}

/// As Docker reads it. No error repeats the text, which may hold a value by mistake.
fn secret(text: &str) -> Result<(String, Secret)> {
    let malformed = || Error::invalid("write --secret like id=npm,src=FILE or id=npm,env=VARIABLE");
    let (mut id, mut source, mut variable, mut kind) = (None, None, None, None);
    for field in text.split(',') {
        match field.split_once('=').ok_or_else(malformed)? {
            ("id", value) => id = Some(value),
            ("src" | "source", value) => source = Some(value),
            ("env", value) => variable = Some(value),
            ("type", value @ ("env" | "file")) => kind = Some(value),
            _ => return Err(malformed()),
        }
    }
    let id = id.ok_or_else(malformed)?;
    let is_variable = kind == Some("env")
        || (kind.is_none() && source.is_none() && std::env::var_os(id).is_some());
    let value = match variable.or(is_variable.then_some(source.unwrap_or(id))) {
        Some(name) => std::env::var(name)
            .map_err(|_| Error::invalid("its variable is not set, or is not text")),
        None => read_secret(source.unwrap_or(id)).during("its file"),
    };
    Ok((id.into(), value.during(format_args!("the secret {id}"))?.into()))
}

fn read_secret(path: &str) -> Result<String> {
    let text = std::io::read_to_string(std::io::Read::take(
        std::fs::File::open(path)?,
        MAX_SECRET_BYTES + 1,
    ));
    match text.map_err(|_| Error::invalid("it is not UTF-8 text; give it in base64"))? {
        text if text.len() as u64 > MAX_SECRET_BYTES => {
            Err(Error::invalid("it is larger than 1 MiB"))
        }
        text => Ok(text),
    }
}
