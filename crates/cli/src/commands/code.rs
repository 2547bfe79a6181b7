//! `sandbank code` and `sandbank context`

use std::io::Read;
use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use clap::Subcommand;
use sandbank_api::{
    CodeContext, CodeEvent, CodeResult, Context, CreateContext, Error, RawPath, Result, RunCode,
};

use crate::arguments::{environment, parse_seconds};
use crate::execution::TIMED_OUT;
use crate::stdio::{STDERR, STDOUT, note, print_json, print_line, print_table, printable};
use crate::{changes, output, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// The code. Without it, standard input is read
    code: Option<String>,
    /// A kernel's name or language [default: python]
    #[arg(short, long)]
    language: Option<String>,
    /// Run in this context, in place of the language's default one
    #[arg(short, long, conflicts_with = "language")]
    context: Option<String>,
    /// Set a variable for this run
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Interrupt the code after this long, like 90s or 10m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<f64>,
    /// Take snapshots around the run, and say on standard error what it changed
    #[arg(long)]
    track: bool,
    /// Save pictures in this folder, as result-1.png and so on
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// Print each event as a line of JSON
    #[arg(long, conflicts_with = "output")]
    json: bool,
}

#[derive(Subcommand)]
pub enum Action {
    /// Make a context, with variables of its own, and print its id
    Create {
        /// The sandbox
        id: String,
        /// A kernel's name or language [default: python]
        #[arg(short, long)]
        language: Option<String>,
        /// The folder that it starts in
        #[arg(long)]
        cwd: Option<PathBuf>,
        /// Whom it runs as
        #[arg(short, long)]
        user: Option<String>,
    },
    /// List a sandbox's contexts
    Ls {
        /// The sandbox
        id: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Interrupt the code that runs in a context
    Interrupt(Named),
    /// Clear a context's variables, by ending its kernel
    Restart(Named),
    /// Remove a context
    Rm(Named),
}

#[derive(clap::Args)]
pub struct Named {
    /// The sandbox
    id: String,
    /// The context. A language's default one has its name
    #[arg(default_value = "python")]
    context: String,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let mut request = RunCode::default();
    match arguments.code.filter(|code| code != "-") {
        Some(code) => request.code = code,
        None => _ = std::io::stdin().read_to_string(&mut request.code).during("standard input")?,
    }
    request.code = request.code.trim_start_matches('\u{feff}').to_owned();
    (request.language, request.context) = (arguments.language, arguments.context);
    request.env = environment(&arguments.env)?;
    (request.timeout, request.track) = (arguments.timeout, arguments.track);
    let (sandbox, control) = (crate::client()?.sandbox(&arguments.id), signals::control());
    let mut pictures = Pictures { folder: arguments.output.as_deref(), count: 0 };
    let mut show = |event| if arguments.json { print_event(&event) } else { pictures.show(event) };
    let outcome = sandbox.run_code(&request, &mut show, &control)?;
    let exit = outcome.command.exit;
    if request.track {
        let done = sandbox.client().changes_of(outcome.command.clone(), &control);
        changes::report(done, &sandbox.info(&control)?.cwd)?;
    }
    if arguments.json {
        print_event(&CodeEvent::Finished(Box::new(outcome)))?;
    }
    Ok(match exit {
        Some(exit) if exit.timed_out => TIMED_OUT,
        exit => exit.is_none_or(|exit| exit.code != 0).into(),
    })
}

fn print_event(event: &CodeEvent) -> Result<()> {
    print_line(serde_json::to_string(event).map_err(std::io::Error::from)?)
}

/// Where pictures go, and how many there have been.
struct Pictures<'a> {
    folder: Option<&'a Path>,
    count: usize,
}

impl Pictures<'_> {
    fn show(&mut self, event: CodeEvent) -> Result<()> {
        match event {
            CodeEvent::Stdout(text) => STDOUT.send(text.as_bytes()),
            CodeEvent::Stderr(text) => STDERR.send(text.as_bytes()),
            CodeEvent::Result(result) => {
                result.text.iter().try_for_each(print_line)?;
                self.save(*result)
            }
            CodeEvent::Exception(error) => {
                let summary = format!("{}: {}", error.name, error.value);
                let text = match error.traceback.trim_end() {
                    traceback if traceback.contains(summary.trim_end()) => traceback.to_owned(),
                    traceback => format!("{traceback}\n{summary}"),
                };
                STDERR.send(format!("{}\n", text.trim_start()).as_bytes())
            }
            _ => Ok(()),
        }
    }

    fn save(&mut self, result: CodeResult) -> Result<()> {
        let encoded = [("png", result.png), ("jpg", result.jpeg), ("pdf", result.pdf)];
        let decoded = encoded.into_iter().find_map(|(kind, it)| Some((kind, STANDARD.decode(it?))));
        let svg = result.svg.map(|svg| ("svg", Ok(svg.into_bytes())));
        let Some((kind, content)) = decoded.or(svg) else { return Ok(()) };
        let Some(folder) = self.folder else {
            note("to save this picture, give --output");
            return Ok(());
        };
        let content = content.map_err(|_| Error::invalid("the kernel's picture is not base64"))?;
        std::fs::create_dir_all(folder).during(RawPath::from(folder))?;
        // An earlier run's pictures stay.
        let path = loop {
            self.count += 1;
            let path = folder.join(format!("result-{}.{kind}", self.count));
            if path.symlink_metadata().is_err() {
                break path;
            }
        };
        output::write_whole(&path, |file| file.write_all(&content).typed())?;
        note(format_args!("saved {}", RawPath::from(&*path)));
        Ok(())
    }
}

pub fn context(action: Action) -> Result<u8> {
    let (client, control) = (crate::client()?, signals::control());
    match action {
        Action::Create { id, language, cwd, user } => {
            let mut request = CreateContext::default();
            (request.language, request.user) = (language, user);
            request.cwd = cwd.as_deref().map(RawPath::from);
            print_line(printable(&client.sandbox(&id).create_context(&request, &control)?.id))?;
        }
        Action::Ls { id, json } => {
            let contexts = client.sandbox(&id).contexts(&control)?;
            let heading = ["ID", "LANGUAGE", "USER", "FOLDER"].map(String::from);
            let rows: Vec<_> = [heading].into_iter().chain(contexts.iter().map(row)).collect();
            if json { print_json(&contexts) } else { print_table(&rows) }?;
        }
        Action::Interrupt(it) => {
            _ = client.sandbox(&it.id).interrupt_context(&it.context, &control)?
        }
        Action::Restart(it) => _ = client.sandbox(&it.id).restart_context(&it.context, &control)?,
        Action::Rm(it) => client.sandbox(&it.id).remove_context(&it.context, &control)?,
    }
    Ok(0)
}

fn row(CodeContext { id, language, cwd, user }: &CodeContext) -> [String; 4] {
    [printable(id), printable(language), printable(user), cwd.to_string()]
}
