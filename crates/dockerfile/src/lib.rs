//! Reads a Dockerfile, and refuses by its line all that Sandbank cannot build.
//!
//! Words keep their quotes and variables, since those depend on the image below. [`Expander`]
//! takes them off.

mod expand;
mod instruction;
mod lines;

use sandbank_api::limits::{MAX_DOCKERFILE_BYTES, MAX_INSTRUCTIONS};
use sandbank_api::{Error, ErrorCode, Result};

pub use expand::Expander;
pub use instruction::{Action, Command, Copy, From, Mount, Run};
use instruction::{Parsed, parse_instruction};
pub use lines::HereDocument;
use lines::Lines;

pub struct Dockerfile {
    pub escape: char,
    /// The `ARG`s before the first `FROM`.
    pub preamble: Vec<Instruction<Action>>,
    /// There is at least one.
    pub stages: Vec<Stage>,
}

pub struct Stage {
    pub from: Instruction<From>,
    pub instructions: Vec<Instruction<Action>>,
}

pub struct Instruction<T> {
    /// Where it starts, counted from 1.
    pub line: usize,
    /// On one line, without its here-documents.
    pub text: String,
    pub does: T,
}

/// Puts the place of a fault in front of it.
pub fn at_line(line: usize) -> impl Fn(Error) -> Error {
    move |error| error.during(format_args!("Dockerfile line {line}"))
}

fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unsupported, message)
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > MAX_DOCKERFILE_BYTES {
            let message = format!("a Dockerfile can have {} MiB", MAX_DOCKERFILE_BYTES >> 20);
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let text = text.trim_start_matches('\u{feff}');
        let mut file = Self { escape: directives(text)?, preamble: Vec::new(), stages: Vec::new() };
        for (count, logical) in Lines::new(text, file.escape).enumerate() {
            let logical = logical?;
            let (line, text) = (logical.line, logical.text.clone());
            let parsed = parse_instruction(logical, file.escape);
            parsed.and_then(|parsed| file.add(line, text, parsed)).map_err(at_line(line))?;
            if count == MAX_INSTRUCTIONS {
                let message = format!("a Dockerfile can have {MAX_INSTRUCTIONS} instructions");
                return Err(Error::new(ErrorCode::LimitExceeded, message));
            }
        }
        if file.stages.is_empty() {
            return Err(Error::invalid("the Dockerfile has no FROM"));
        }
        Ok(file)
    }

    fn add(&mut self, line: usize, text: String, parsed: Parsed) -> Result<()> {
        match (parsed, self.stages.last_mut()) {
            (Parsed::From(does), _) => {
                if let Some(name) = does.name.as_ref().filter(|it| self.stage_named(it).is_some()) {
                    return Err(Error::invalid(format!("an earlier stage is named {name:?} too")));
                }
                let from = Instruction { line, text, does };
                self.stages.push(Stage { from, instructions: Vec::new() });
            }
            (Parsed::Action(does), Some(stage)) => {
                stage.instructions.push(Instruction { line, text, does })
            }
            (Parsed::Action(does @ Action::Arg(_)), None) => {
                self.preamble.push(Instruction { line, text, does })
            }
            (Parsed::Action(_), None) => {
                return Err(Error::invalid("only ARG can come before the first FROM"));
            }
        }
        Ok(())
    }

    pub fn stage_named(&self, name: &str) -> Option<usize> {
        let is_it = |own: &String| own.eq_ignore_ascii_case(name);
        self.stages.iter().position(|stage| stage.from.does.name.as_ref().is_some_and(is_it))
    }
}

/// Checks the comments at the top that speak to the builder, and gives the escape character.
fn directives(text: &str) -> Result<char> {
    let top: Vec<_> = text.lines().take_while(|line| line.starts_with('#')).collect();
    let header = format!("{}\nFROM scratch\n", top.join("\n"));
    let parsed = parse_dockerfile::parse(&header)
        .map_err(|error| at_line(error.line())(Error::invalid(format!("{error:#}"))))?;
    let found = parsed.parser_directives;
    if let Some(syntax) = found.syntax.map(|syntax| syntax.value) {
        // Mirrors put their own host, and often a folder, in front.
        let repository = syntax.value.rsplit_once("docker/").unwrap_or_default().1;
        let name = repository.split([':', '@']).next();
        if !matches!(name, Some("dockerfile" | "dockerfile-upstream")) {
            let line = header[..syntax.span.start].lines().count();
            let message =
                format!("the syntax {:?} is not supported; only Docker's is", syntax.value);
            return Err(at_line(line)(unsupported(message)));
        }
    }
    Ok(found.escape.map_or('\\', |escape| escape.value.value))
}
