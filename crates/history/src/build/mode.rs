//! `--chmod`, in octal or in letters.

use sandbank_api::{Error, Result};

#[derive(Clone, Default)]
pub struct ModeChange(Vec<Clause>);

#[derive(Clone)]
struct Clause {
    /// The bits that it is about.
    whose: u32,
    operator: char,
    bits: u32,
    /// `X`: these too, for a folder or a program.
    searching: u32,
}

impl ModeChange {
    pub fn parse(text: &str) -> Result<Self> {
        let clauses = match u32::from_str_radix(text, 8) {
            Ok(bits @ ..=0o7777) => {
                Some(vec![Clause { whose: 0o7777, operator: '=', bits, searching: 0 }])
            }
            _ => text.split(',').map(clause).collect(),
        };
        let fault = || Error::invalid(format!("{text:?} is not a mode like 755 or u=rwX,go=rX"));
        clauses.map(Self).ok_or_else(fault)
    }

    pub fn apply(&self, mode: u32, is_folder: bool) -> u32 {
        self.0.iter().fold(mode, |mode, Clause { whose, operator, bits, searching }| {
            let bits = (bits | if is_folder || mode & 0o111 != 0 { *searching } else { 0 }) & whose;
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !whose | bits,
            }
        })
    }
}

fn clause(text: &str) -> Option<Clause> {
    let sum = |letters: &str, table: &[(char, u32)]| {
        let bits_of = |letter| Some(table.iter().find(|it| it.0 == letter)?.1);
        letters.chars().try_fold(0, |sum, letter| Some(sum | bits_of(letter)?))
    };
    let (who, rest) = text.split_at(text.find(['+', '-', '='])?);
    let who = if who.is_empty() { "a" } else { who };
    let rights = [('r', 0o444), ('w', 0o222), ('x', 0o111), ('X', 0), ('s', 0o6000), ('t', 0o1000)];
    Some(Clause {
        whose: sum(who, &[('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', 0o7777)])?,
        operator: rest.chars().next()?,
        bits: sum(&rest[1..], &rights)?,
        searching: if rest.contains('X') { 0o111 } else { 0 },
    })
}
