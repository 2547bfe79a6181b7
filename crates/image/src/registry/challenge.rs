//! The `WWW-Authenticate` header, by which a registry says how to sign in.

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    pub fn parse(header: &str) -> Option<Self> {
        let (scheme, rest) = header.trim().split_once(' ').unwrap_or((header, ""));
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
}
