//! The `WWW-Authenticate` header, by which a registry says how to sign in.

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// The first that is understood. One header can list several.
    pub fn parse(header: &str) -> Option<Self> {
        split_challenges(header).into_iter().find_map(Self::parse_one)
    }

    fn parse_one(text: &str) -> Option<Self> {
        let text = text.trim();
        let (scheme, rest) = text.split_once(' ').unwrap_or((text, ""));
        let parameters = parameters(rest);
        let find = |wanted: &str| {
            let found = parameters.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.clone())
        };
        match &*scheme.to_ascii_lowercase() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer { realm: find("realm")?, service: find("service") }),
            _ => None,
        }
    }
}

/// Commas part both challenges and their parameters. Only a parameter has `=` after its first word.
fn split_challenges(header: &str) -> Vec<&str> {
    let starts_challenge = |text: &str| {
        let text = text.trim_start();
        let (word, rest) = text.split_at(text.find([' ', ',', '=']).unwrap_or(text.len()));
        !word.is_empty() && !rest.trim_start().starts_with('=')
    };
    let (mut found, mut start, mut is_quoted) = (Vec::new(), 0, false);
    let mut letters = header.char_indices();
    while let Some((at, letter)) = letters.next() {
        match letter {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => _ = letters.next(),
            ',' if !is_quoted && starts_challenge(&header[at + 1..]) => {
                found.push(&header[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    found.push(&header[start..]);
    found
}

fn parameters(mut text: &str) -> Vec<(&str, String)> {
    let mut found = Vec::new();
    while let Some((name, rest)) = text.split_once('=') {
        let (mut value, mut is_quoted, mut letters) = (String::new(), false, rest.trim().chars());
        while let Some(letter) = letters.next() {
            match letter {
                '"' => is_quoted = !is_quoted,
                '\\' if is_quoted => value.extend(letters.next()),
                ',' if !is_quoted => break,
                ' ' if !is_quoted => {}
                _ => value.push(letter),
            }
        }
        found.push((name.trim(), value));
        text = letters.as_str();
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_commas_and_quotes() {
        let header = r#"bearer scope="a:b:pull,push", Realm="https://t.example/?a=\"" ,service=s"#;
        let (realm, service) = ("https://t.example/?a=\"".into(), Some("s".into()));
        assert_eq!(Challenge::parse(header), Some(Challenge::Bearer { realm, service }));
        assert_eq!(Challenge::parse("Basic"), Some(Challenge::Basic));
        assert_eq!(Challenge::parse("Negotiate abc=="), None);
    }

    #[test]
    fn a_header_may_list_several_challenges() {
        let header = r#"Negotiate, Other a="b, Basic c", Bearer realm="r", service = s, Basic"#;
        let (realm, service) = ("r".into(), Some("s".into()));
        assert_eq!(Challenge::parse(header), Some(Challenge::Bearer { realm, service }));
        assert_eq!(Challenge::parse(r#"NTLM abc==, Basic realm="r""#), Some(Challenge::Basic));
    }
}
