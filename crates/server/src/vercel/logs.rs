//! A command's output, as lines of JSON.

use futures_util::Stream;
use futures_util::stream::unfold;
use sandbank_api::limits::KEEPALIVE_INTERVAL;
use sandbank_api::{Error, ErrorCode, Result};
use sandbank_engine::{Output, OutputItem, OutputReader};
use serde_json::{Value, json};

use super::failure::Failure;
use crate::native::json_lines;

/// Gives the same text however the bytes are split, since the SDK resumes by counting characters.
#[derive(Default)]
struct Decoder {
    unfinished: Vec<u8>,
}

impl Decoder {
    fn push(&mut self, bytes: &[u8]) -> String {
        let mut bytes = [&self.unfinished, bytes].concat();
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held = if may_go_on { tail.len() } else { 0 };
        self.unfinished = bytes.split_off(bytes.len() - held);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn finish(self) -> String {
        String::from_utf8_lossy(&self.unfinished).into_owned()
    }
}

fn text_record(output: Output, text: String) -> Option<Value> {
    let stream = if output == Output::Stdout { "stdout" } else { "stderr" };
    (!text.is_empty()).then(|| json!({ "stream": stream, "data": text }))
}

fn error_record(failure: Failure) -> Value {
    json!({ "stream": "error", "data": failure.shape() })
}

pub fn lines(reader: OutputReader) -> impl Stream<Item = Result<Vec<u8>>> {
    unfold(Some((reader, Decoder::default(), Decoder::default())), async |state| {
        let (mut reader, mut stdout, mut stderr) = state?;
        let lines = match tokio::time::timeout(KEEPALIVE_INTERVAL, reader.next()).await {
            // The SDK passes over an empty line.
            Err(_) => Ok(b"\n".to_vec()),
            Ok(OutputItem::Bytes(output, bytes)) => {
                let decoder = if output == Output::Stdout { &mut stdout } else { &mut stderr };
                json_lines(text_record(output, decoder.push(&bytes)))
            }
            Ok(OutputItem::Dropped(count)) => {
                let message = format!(
                    "{count} bytes of the command's output are past what the server keeps; have \
                     the command write to a file"
                );
                let error = Error::new(ErrorCode::LimitExceeded, message);
                let failure = Failure::new(413, "output_dropped", error);
                return Some((json_lines([error_record(failure)]), None));
            }
            Ok(OutputItem::Ended(ended)) => {
                let last = [
                    text_record(Output::Stdout, stdout.finish()),
                    text_record(Output::Stderr, stderr.finish()),
                    ended.err().map(|error| error_record(error.into())),
                ];
                return Some((json_lines(last.into_iter().flatten()), None));
            }
        };
        Some((lines, Some((reader, stdout, stderr))))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_does_not_depend_on_how_the_bytes_are_split() {
        let alphabet = ["a\0é€😀".as_bytes(), b"\xff\xed\xa0\xc0"].concat();
        let mut random = blake3::Hasher::new().finalize_xof();
        for size in (1..=6).cycle().take(3000) {
            let mut draws = [0; 8];
            random.fill(&mut draws);
            let piece = |draw: &u8| {
                alphabet.iter().skip(usize::from(draw % 15)).take(usize::from(draw / 52))
            };
            let bytes: Vec<_> = draws.iter().flat_map(piece).copied().collect();
            let mut decoder = Decoder::default();
            let text: String = bytes.chunks(size).map(|chunk| decoder.push(chunk)).collect();
            assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&bytes), "{bytes:?}");
        }
    }
}
