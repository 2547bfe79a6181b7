//! Which variables look like credentials. `docs/guides/images.md` lists the signs.

/// A word of the name ends in one of these, as in `API_KEY` and `PGPASSWORD`.
const ENDINGS: [&str; 9] = [
    "KEY",
    "KEYS",
    "TOKEN",
    "SECRET",
    "SECRETS",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "CREDENTIALS",
];
const WORDS: [&str; 8] =
    ["PASS", "PWD", "PAT", "AUTH", "AUTHORIZATION", "COOKIE", "CREDENTIAL", "DSN"];
const VALUE_STARTS: [&str; 12] = [
    "sk-",
    "sk_live_",
    "ghp_",
    "gho_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "hf_",
    "AKIA",
    "eyJ",
    "Bearer ",
];

pub fn looks_like_credential(name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let is_telling =
        |word: &str| WORDS.contains(&word) || ENDINGS.iter().any(|ending| word.ends_with(ending));
    let has_login = |rest: &str| rest.split(['/', ' ']).next().is_some_and(|it| it.contains('@'));
    !value.is_empty()
        && (name.split(|letter: char| !letter.is_ascii_alphabetic()).any(is_telling)
            || VALUE_STARTS.iter().any(|start| value.starts_with(start))
            || value.contains("PRIVATE KEY-----")
            || value.to_ascii_lowercase().contains("password=")
            || value.split("://").skip(1).any(has_login))
}

/// A secret's placeholder means nothing in a sandbox that lacks the secret.
pub fn holds_placeholder(value: &str) -> bool {
    value.contains("sandbank-secret-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_by_name_or_by_value() {
        for (name, value, expected) in [
            ("OPENAI_API_KEY", "x", true),
            ("PGPASSWORD", "x", true),
            ("npm_config__authToken", "x", true),
            ("DATABASE_URL", "postgres://app:x@db/app", true),
            ("MODEL", "sk-abc", true),
            ("DATABASE_URL", "postgres://db/a@b", false),
            ("MAX_TOKENS", "9", false),
            ("TOKENIZERS_PARALLELISM", "false", false),
            ("GIT_AUTHOR_NAME", "x", false),
            ("PYTHONPATH", "/app", false),
        ] {
            assert_eq!(looks_like_credential(name, value), expected, "{name}={value}");
        }
    }
}
