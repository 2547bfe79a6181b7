//! Variables, quotes and escapes in the words of an instruction.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use sandbank_api::limits::MAX_DOCKERFILE_BYTES;
use sandbank_api::{Error, ErrorCode, Result};

const MAX_DEPTH: usize = 32;
/// Matching takes time by the cube of the length, at worst.
const MAX_MATCHED_CHARACTERS: usize = 4096;
const MAX_PATTERN_CHARACTERS: usize = 128;

pub struct Expander<'a> {
    pub variables: &'a BTreeMap<String, String>,
    pub escape: char,
}

type Input<'a> = Peekable<Chars<'a>>;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Bare,
    /// Between double quotes.
    Quoted,
    /// Quotes are text.
    Document,
    /// Escapes stay, for the matcher.
    Pattern,
}

impl Expander<'_> {
    pub fn word(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), &[], Mode::Bare, 0)
    }

    pub fn document(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), &[], Mode::Document, 0)
    }

    /// Stops before the first of `ends`, which must come.
    fn until(&self, input: &mut Input, ends: &[char], mode: Mode, depth: usize) -> Result<String> {
        let (mut text, takes_quotes) = (String::new(), matches!(mode, Mode::Bare | Mode::Pattern));
        while let Some(character) = input.next_if(|it| !ends.contains(it)) {
            match character {
                '$' => text += &self.variable(input, mode, depth + 1)?,
                '\'' if takes_quotes => {
                    text.extend(std::iter::from_fn(|| input.next_if(|it| *it != '\'')));
                    input.next().ok_or_else(|| unclosed('\''))?;
                }
                '"' if takes_quotes => {
                    text += &self.until(input, &['"'], Mode::Quoted, depth)?;
                    input.next();
                }
                _ if character != self.escape => text.push(character),
                _ if mode == Mode::Bare => text.extend(input.next()),
                _ if mode == Mode::Pattern => text.extend(['\\'].into_iter().chain(input.next())),
                _ => {
                    let quote = if mode == Mode::Quoted { '"' } else { '$' };
                    let escaped = input.next_if(|it| ['$', quote, self.escape].contains(it));
                    text.push(escaped.unwrap_or(character));
                }
            }
            if text.len() > MAX_DOCKERFILE_BYTES {
                return Err(too_long("a word", MAX_DOCKERFILE_BYTES));
            }
        }
        match ends.last() {
            Some(end) if input.peek().is_none() => Err(unclosed(*end)),
            _ => Ok(text),
        }
    }

    /// What follows a `$`.
    fn variable(&self, input: &mut Input, mode: Mode, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            return Err(Error::invalid(format!("variables can be nested {MAX_DEPTH} deep")));
        }
        let is_braced = input.next_if_eq(&'{').is_some();
        let is_number = input.peek().is_some_and(char::is_ascii_digit);
        let fits =
            |it: &char| it.is_ascii_digit() || (!is_number && (it.is_alphabetic() || *it == '_'));
        let name: String = std::iter::from_fn(|| input.next_if(fits)).collect();
        let value = self.variables.get(&name).cloned();
        match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, true) => return Err(Error::invalid("a name must follow ${")),
            (true, false) => {}
        }
        let has_colon = input.next_if_eq(&':').is_some();
        let set = value.clone().filter(|value| !has_colon || !value.is_empty());
        let mode = if mode == Mode::Document { mode } else { Mode::Bare };
        let result = match input.next().ok_or_else(|| unclosed('}'))? {
            '}' if !has_colon => return Ok(value.unwrap_or_default()),
            '-' => set.unwrap_or(self.until(input, &['}'], mode, depth)?),
            '+' => set.and(Some(self.until(input, &['}'], mode, depth)?)).unwrap_or_default(),
            '?' => {
                let why = self.until(input, &['}'], mode, depth)?;
                let why = if why.is_empty() { "it must be set" } else { &why };
                set.ok_or_else(|| Error::invalid(format!("{name}: {why}")))?
            }
            operator @ ('#' | '%' | '/') if !has_colon => {
                let is_doubled = input.next_if_eq(&operator).is_some();
                let ends: &[char] = if operator == '/' { &['/', '}'] } else { &['}'] };
                let pattern = self.until(input, ends, Mode::Pattern, depth)?;
                input.next_if_eq(&'/');
                let with = self.until(input, &['}'], mode, depth)?;
                edit(&value.unwrap_or_default(), (operator, is_doubled), &pattern, &with)?
            }
            other => {
                let colon = if has_colon { ":" } else { "" };
                let message = format!("${{{name}{colon}{other}…}} is not a form that Docker has");
                return Err(Error::invalid(message));
            }
        };
        input.next();
        Ok(result)
    }
}

fn unclosed(end: char) -> Error {
    Error::invalid(format!("a closing {end} is missing"))
}

fn too_long(what: &str, most: usize) -> Error {
    Error::new(ErrorCode::LimitExceeded, format!("{what} can have {most} characters"))
}

/// `${value#pattern}`, `${value%pattern}` and `${value/pattern/with}`, or their doubled forms.
fn edit(value: &str, operator: (char, bool), pattern: &str, with: &str) -> Result<String> {
    let value: Vec<_> = value.chars().collect();
    if value.len().max(with.len()) > MAX_MATCHED_CHARACTERS {
        return Err(too_long("a value that is matched", MAX_MATCHED_CHARACTERS));
    } else if pattern.len() > MAX_PATTERN_CHARACTERS {
        return Err(too_long("a pattern", MAX_PATTERN_CHARACTERS));
    }
    let pick = |ends: Vec<usize>| if operator.1 { ends.last() } else { ends.first() }.copied();
    let mut pattern = tokens(pattern);
    Ok(match operator.0 {
        '#' => value[pick(matching_starts(&pattern, &value)).unwrap_or(0)..].iter().collect(),
        '%' => {
            pattern.reverse();
            let backwards: Vec<_> = value.iter().rev().copied().collect();
            let cut = pick(matching_starts(&pattern, &backwards)).unwrap_or(0);
            value[..value.len() - cut].iter().collect()
        }
        _ => {
            let (mut text, mut rest) = (String::new(), &value[..]);
            while let Some(first) = rest.first() {
                let length = matching_starts(&pattern, rest).pop().unwrap_or(0);
                if length == 0 {
                    text.push(*first)
                } else {
                    text += with
                }
                rest = &rest[length.max(1)..];
                if length > 0 && !operator.1 {
                    break;
                }
            }
            text + &String::from_iter(rest)
        }
    })
}

#[derive(PartialEq)]
enum Token {
    Exactly(char),
    AnyOne,
    AnyRun,
}

fn tokens(pattern: &str) -> Vec<Token> {
    let mut input = pattern.chars();
    let next = || {
        Some(match input.next()? {
            '*' => Token::AnyRun,
            '?' => Token::AnyOne,
            '\\' => Token::Exactly(input.next()?),
            other => Token::Exactly(other),
        })
    };
    std::iter::from_fn(next).collect()
}

/// The lengths of the starts of `text` that match, shortest first.
fn matching_starts(pattern: &[Token], text: &[char]) -> Vec<usize> {
    pattern.iter().fold(vec![0], |ends, token| match token {
        Token::AnyRun => ends.first().map(|end| (*end..=text.len()).collect()).unwrap_or_default(),
        _ => {
            let fits = |it: &char| *token == Token::AnyOne || *token == Token::Exactly(*it);
            ends.into_iter()
                .filter(|end| text.get(*end).is_some_and(fits))
                .map(|end| end + 1)
                .collect()
        }
    })
}
