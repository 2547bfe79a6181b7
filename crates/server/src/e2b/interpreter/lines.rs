//! A run's events, as E2B spells them.

use std::fmt::Write;

use sandbank_api::{CodeEvent, CodeException, CodeResult, KERNEL_DIED, Result, now_ms};
use serde::Serialize;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    Stdout { text: String, timestamp: u64 },
    Stderr { text: String, timestamp: u64 },
    Result(Box<CodeResult>),
    Error(CodeException),
    NumberOfExecutions { execution_count: u64 },
    Keepalive,
    EndOfExecution,
}

/// A failure breaks the connection, which is how the SDKs learn that a sandbox has gone.
pub fn of(event: CodeEvent) -> Result<String> {
    let timestamp = now_ms() * 1_000_000;
    let lines = match event {
        CodeEvent::Started(_) | CodeEvent::Keepalive {} => vec![Line::Keepalive],
        CodeEvent::Stdout(text) => vec![Line::Stdout { text, timestamp }],
        CodeEvent::Stderr(text) => vec![Line::Stderr { text, timestamp }],
        CodeEvent::Result(mut result) => {
            result.text = result.text.take().map(unquoted);
            vec![Line::Result(result)]
        }
        CodeEvent::Exception(exception) if exception.name == KERNEL_DIED => {
            vec![Line::Error(CodeException { name: "ContextRestarting".into(), ..exception })]
        }
        CodeEvent::Exception(exception) => vec![Line::Error(exception)],
        CodeEvent::Finished(outcome) => {
            let count =
                outcome.count.map(|count| Line::NumberOfExecutions { execution_count: count });
            count.into_iter().chain([Line::EndOfExecution]).collect()
        }
        CodeEvent::Error(error) => return Err(error),
    };
    let mut text = String::new();
    for line in lines {
        push_ascii(&serde_json::to_string(&line).map_err(std::io::Error::from)?, &mut text);
        text.push('\n');
    }
    Ok(text)
}

/// E2B gives a string's value without its quotes.
fn unquoted(text: String) -> String {
    let inside =
        ['\'', '"'].iter().find_map(|quote| text.strip_prefix(*quote)?.strip_suffix(*quote));
    inside.map(str::to_owned).unwrap_or(text)
}

/// Python's SDK also ends a line at U+2028, and JavaScript's decodes each chunk by itself.
fn push_ascii(json: &str, text: &mut String) {
    if json.is_ascii() {
        return text.push_str(json);
    }
    for unit in json.encode_utf16() {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(byte) => text.push(byte.into()),
            None => _ = write!(text, "\\u{unit:04x}"),
        }
    }
}
