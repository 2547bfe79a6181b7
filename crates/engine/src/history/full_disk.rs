//! What a restore says and keeps when the disk has no room for all of the snapshot before it.

use sandbank_api::RawPath;

/// The exclusions of that snapshot. Restoring it would remove the files that it lacks, so those
/// that this restore does not touch are excluded.
pub fn exclusions(
    left_out: &[RawPath],
    paths: Option<&[RawPath]>,
    of_wanted: &[String],
) -> Vec<String> {
    if left_out.is_empty() {
        return Vec::new();
    }
    let is_untouched =
        |file: &&RawPath| paths.is_some_and(|paths| !paths.iter().any(|path| file.is_within(path)));
    of_wanted.iter().cloned().chain(left_out.iter().filter(is_untouched).map(rule_for)).collect()
}

/// In the syntax of `.gitignore`. What a rule cannot spell, it matches by a wildcard.
pub fn rule_for(file: &RawPath) -> String {
    let mut rule = String::new();
    for character in String::from_utf8_lossy(file.as_bytes()).chars() {
        match character {
            '\\' | '*' | '?' | '[' | ']' | '{' | '}' => rule.extend(['\\', character]),
            _ if character.is_control() || character.is_whitespace() || character == '\u{fffd}' => {
                rule += if rule.ends_with("?*") { "" } else { "?*" };
            }
            _ => rule.push(character),
        }
    }
    rule
}

pub fn warning(before: &str, left_out: &[RawPath]) -> Option<String> {
    let (first, count) = (left_out.first()?, left_out.len());
    Some(format!(
        "the disk was too full for a restore to keep all that it replaced: {before} lacks {count} \
         of the files, such as {first}"
    ))
}
