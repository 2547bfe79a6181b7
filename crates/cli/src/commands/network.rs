//! `sandbank network`

use sandbank_api::{Error, NetworkInfo, NetworkRules, Refusal, Result};
use sandbank_client::Sandbox;

use crate::signals;
use crate::stdio::{note, print_json, print_line, print_table, printable, timestamp};

#[derive(clap::Args)]
#[command(after_help = "An ENTRY is an address, a CIDR, a name, or *. and a name.")]
pub struct Arguments {
    /// The sandbox. Given alone, its rules and refusals are shown
    id: String,
    /// Turn the network on
    #[arg(long, conflicts_with = "off")]
    on: bool,
    /// Turn the network off, and keep the lists
    #[arg(long)]
    off: bool,
    /// Add to the allow list. Once there is one, nothing else is allowed
    #[arg(long, value_name = "ENTRY")]
    allow: Vec<String>,
    /// Add to the deny list, which wins over the allow list
    #[arg(long, value_name = "ENTRY")]
    deny: Vec<String>,
    /// First take this out of both lists
    #[arg(long, value_name = "ENTRY", conflicts_with = "clear")]
    remove: Vec<String>,
    /// First drop both lists
    #[arg(long)]
    clear: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<u8> {
    let Arguments { id, on, off, allow, deny, remove, clear, json } = arguments;
    let (sandbox, control) = (crate::client()?.sandbox(&id), signals::control());
    let mut info = sandbox.network(&control)?;
    if on || off || clear || [&allow, &deny, &remove].iter().any(|list| !list.is_empty()) {
        let mut rules = NetworkRules::default();
        rules.enabled = on || info.enabled && !off;
        if !clear {
            (rules.allow, rules.deny) = (info.allow, info.deny);
        }
        remove.iter().try_for_each(|entry| take_out(&mut rules, entry))?;
        if !allow.is_empty() {
            add(rules.allow.get_or_insert_default(), allow);
        }
        add(&mut rules.deny, deny);
        info = sandbox.set_network(&rules, &control)?;
    }
    if json { print_json(&info) } else { show(&info) }.map(|()| 0)
}

fn add(list: &mut Vec<String>, entries: Vec<String>) {
    for entry in entries {
        if !list.contains(&entry) {
            list.push(entry);
        }
    }
}

fn take_out(rules: &mut NetworkRules, entry: &str) -> Result<()> {
    let lists = rules.allow.iter_mut().chain([&mut rules.deny]);
    let is_it = |listed: &mut String| listed.eq_ignore_ascii_case(entry);
    match lists.map(|list| list.extract_if(.., is_it).count()).sum::<usize>() {
        0 => Err(Error::invalid(format!("--remove {entry}: it is in neither list"))),
        _ => Ok(()),
    }
}

fn show(info: &NetworkInfo) -> Result<()> {
    let listed = |entries: &[String]| match entries {
        [] => "(nothing)".into(),
        _ => printable(&entries.join(" ")),
    };
    print_table(&[
        ["network".into(), if info.enabled { "on" } else { "off" }.into()],
        [
            "allow".into(),
            info.allow.as_deref().map_or("(all that the server allows)".into(), listed),
        ],
        ["deny".into(), listed(&info.deny)],
        ["contacted".into(), listed(&info.contacted)],
    ])?;
    if info.refusals.is_empty() {
        return Ok(());
    }
    let heading = ["REFUSED", "TIMES", "LAST", "REASON"].map(String::from);
    let row = |refusal: &Refusal| {
        let (count, last) = (refusal.count.to_string(), timestamp(refusal.at_ms as i64));
        [printable(&refusal.target), count, last, printable(&refusal.reason)]
    };
    print_line("")?;
    print_table(&[heading].into_iter().chain(info.refusals.iter().map(row)).collect::<Vec<_>>())
}

/// Says what was refused, which a command's own errors seldom make plain.
pub fn tell_refusals(sandbox: &Sandbox) {
    const MOST: usize = 5;
    // The command's outcome matters more than this hint.
    let Ok(NetworkInfo { refusals, .. }) = sandbox.network(&signals::control()) else { return };
    for Refusal { target, reason, .. } in refusals.iter().take(MOST) {
        note(format_args!("the network refused {}: {}", printable(target), printable(reason)));
    }
    if refusals.len() > MOST {
        note(format_args!("the network refused {} more", refusals.len() - MOST));
    }
}
