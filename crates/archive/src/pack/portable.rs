//! Links that work wherever the folder is unpacked.

use sandbank_api::RawPath;

/// The `target` of the link at `path`, made relative if it starts with one of the folder's own
/// paths. Only real folders lie above a packed link, so climbing them reaches the top exactly.
pub fn relative_target(path: &[u8], target: Vec<u8>, own_paths: &[RawPath]) -> Vec<u8> {
    let below = |own: &RawPath| match target.strip_prefix(own.as_bytes())? {
        rest @ ([] | [b'/', ..]) => Some(&rest[rest.iter().take_while(|b| **b == b'/').count()..]),
        _ => None,
    };
    let Some(rest) = own_paths.iter().find_map(below) else { return target };
    let climb = b"../".repeat(path.iter().filter(|byte| **byte == b'/').count());
    [&climb[..], if rest.is_empty() { b"." } else { rest }].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_target_in_the_folder_becomes_relative() {
        for (path, target, expected) in [
            ("l", "/top/a/b", "a/b"),
            ("a/b/l", "/top//c", "../../c"),
            ("l", "/top", "."),
            ("a/l", "/top/", "../."),
            ("l", "/top2/a", "/top2/a"),
            ("l", "top/a", "top/a"),
        ] {
            let made = relative_target(path.as_bytes(), target.into(), &["/top".into()]);
            assert_eq!(made, expected.as_bytes());
        }
    }
}
