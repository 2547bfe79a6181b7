//! Cuts a Dockerfile into instructions. The parser's own cutting finds a here-document only at the
//! start of a `RUN`, and so not in `RUN cat <<EOF`.

use std::iter::Zip;
use std::ops::RangeFrom;

use sandbank_api::{Error, Result};

use crate::at_line;

pub struct Logical {
    pub line: usize,
    /// With its lines joined, and the comments between them gone.
    pub text: String,
    pub documents: Vec<HereDocument>,
}

pub struct HereDocument {
    pub name: String,
    pub content: String,
    /// Its name has no quotes.
    pub expands: bool,
    /// As it was written, with its last line.
    pub(crate) raw: String,
}

pub struct Lines<'a> {
    rest: Zip<RangeFrom<usize>, std::str::Lines<'a>>,
    escape: char,
}

fn says_something((_, line): &(usize, &str)) -> bool {
    !matches!(line.trim_start().chars().next(), None | Some('#'))
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str, escape: char) -> Self {
        Self { rest: (1..).zip(text.lines()), escape }
    }

    fn documents(&mut self, text: &str) -> Result<Vec<HereDocument>> {
        let words = split_words(text, '\\');
        let is = |keyword: &str| words.first().is_some_and(|it| it.eq_ignore_ascii_case(keyword));
        let mut documents = Vec::new();
        for (index, word) in
            words.iter().enumerate().filter(|_| is("RUN") || is("COPY") || is("ADD"))
        {
            let word = word.trim_start_matches(|it: char| it.is_ascii_digit());
            let Some(marker) = word.strip_prefix("<<").filter(|it| !it.contains('<')) else {
                continue;
            };
            let (strips_tabs, name) = (marker.starts_with('-'), marker.trim_start_matches('-'));
            if !name.is_empty() {
                let unended = || Error::invalid(format!("the here-document {name} has no end"));
                documents.push(self.document(name, strips_tabs).ok_or_else(unended)?);
            } else if let Some(name) = words.get(index + 1).filter(|_| is("RUN")) {
                // With no end, it is a shift, as in `$((1 << 4))`.
                documents.extend(self.document(name, strips_tabs));
            }
        }
        Ok(documents)
    }

    fn document(&mut self, marker: &str, strips_tabs: bool) -> Option<HereDocument> {
        let name = marker.replace(['"', '\'', '\\'], "");
        let (mut content, mut raw, mut rest) = (String::new(), String::new(), self.rest.clone());
        loop {
            let (_, whole) = rest.next()?;
            let line = if strips_tabs { whole.trim_start_matches('\t') } else { whole };
            raw.extend([whole, "\n"]);
            if line == name {
                self.rest = rest;
                return Some(HereDocument { expands: name == marker, name, content, raw });
            }
            content.extend([line, "\n"]);
        }
    }
}

impl Iterator for Lines<'_> {
    type Item = Result<Logical>;

    fn next(&mut self) -> Option<Self::Item> {
        let (line, first) = self.rest.find(says_something)?;
        let (mut text, mut piece) = (String::new(), first.trim_start());
        while let Some(start) = piece.trim_end().strip_suffix(self.escape) {
            text += start;
            piece = self.rest.find(says_something).unwrap_or_default().1;
        }
        let text = (text + piece).trim_end().to_owned();
        let documents = self.documents(&text).map_err(at_line(line));
        Some(documents.map(|documents| Logical { line, text, documents }))
    }
}

/// Cuts at white space that is neither quoted nor escaped.
pub fn split_words(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_gap = |character: char| {
        match (std::mem::take(&mut is_escaped), quote, character) {
            (true, ..) => {}
            (_, None | Some('"'), _) if character == escape => is_escaped = true,
            (_, None, '"' | '\'') => quote = Some(character),
            (_, None, _) => return character.is_ascii_whitespace(),
            (_, Some(open), _) => quote = quote.filter(|_| open != character),
        }
        false
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}
