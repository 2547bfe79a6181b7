//! A command's recent output and, if it has a transcript, its first.
//!
//! Bytes that an attached reader has not seen are never dropped: the command waits instead. With
//! no reader it never waits, and the oldest bytes go. A transcript takes all bytes until it is
//! full, and those rules hold for the rest.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use sandbank_api::limits::OUTPUT_REPLAY_BYTES;
use sandbank_api::{Error, Exit, Result};
use tokio::sync::watch;

use super::transcript::{Replay, Transcript};

/// Bounds the bookkeeping for a command that switches outputs with every byte.
const MAX_RUNS: usize = 65_536;
const MAX_ITEM_BYTES: u64 = 256 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq, Eq)]
pub enum OutputItem {
    Bytes(Output, Vec<u8>),
    /// This many bytes are no longer kept.
    Dropped(u64),
    /// Always last.
    Ended(Result<Exit>),
}

pub struct OutputLog {
    buffer: watch::Sender<Buffer>,
    /// The transcript, while it takes more. Held for a whole append.
    filling: tokio::sync::Mutex<Option<Arc<Transcript>>>,
    pub keeps_output: bool,
}

/// Offsets count the bytes of both outputs together, from the command's start.
#[derive(Default)]
struct Buffer {
    /// It holds output from before `start`.
    transcript: Option<Arc<Transcript>>,
    start: u64,
    bytes: VecDeque<u8>,
    /// For each stretch of one output, the offset at which it ends.
    runs: VecDeque<(u64, Output)>,
    readers: HashMap<u64, u64>,
    last_reader: u64,
    ended: Option<Result<Exit>>,
}

pub struct OutputReader {
    id: u64,
    log: watch::Sender<Buffer>,
    changes: watch::Receiver<Buffer>,
    replay: Option<Replay>,
}

impl Buffer {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Where the kept bytes would have to start for `more` to fit.
    fn start_to_fit(&self, more: usize) -> u64 {
        let for_bytes = (self.end() + more as u64).saturating_sub(OUTPUT_REPLAY_BYTES as u64);
        let for_runs =
            self.runs.front().filter(|_| self.runs.len() >= MAX_RUNS).map_or(0, |run| run.0);
        self.start.max(for_bytes).max(for_runs)
    }

    /// The first byte that some reader still needs.
    fn needed_from(&self) -> u64 {
        self.readers
            .values()
            .min()
            .map_or(self.end(), |slowest| *slowest)
            .clamp(self.start, self.end())
    }

    fn drop_until(&mut self, start: u64) {
        self.bytes.drain(..(start - self.start) as usize);
        self.runs.drain(..self.runs.partition_point(|(end, _)| *end <= start));
        self.start = start;
    }

    fn try_push(&mut self, output: Output, bytes: &[u8]) -> bool {
        let start = self.start_to_fit(bytes.len());
        if start > self.needed_from() {
            return false;
        }
        self.drop_until(start);
        self.bytes.extend(bytes);
        let end = self.end();
        match self.runs.back_mut() {
            Some(last) if last.1 == output => last.0 = end,
            _ => self.runs.push_back((end, output)),
        }
        true
    }

    fn take(&mut self, reader: u64) -> Option<OutputItem> {
        let position = self.readers.get_mut(&reader)?;
        if *position < self.start {
            return Some(OutputItem::Dropped(self.start - std::mem::replace(position, self.start)));
        }
        let run = self.runs.partition_point(|(end, _)| end <= position);
        let Some(&(end, output)) = self.runs.get(run) else {
            return self.ended.clone().map(OutputItem::Ended);
        };
        let end = end.min(*position + MAX_ITEM_BYTES);
        let (from, to) = ((*position - self.start) as usize, (end - self.start) as usize);
        *position = end;
        let (front, back) = self.bytes.as_slices();
        let split = front.len();
        let halves = [
            &front[from.min(split)..to.min(split)],
            &back[from.max(split) - split..to.max(split) - split],
        ];
        Some(OutputItem::Bytes(output, halves.concat()))
    }
}

impl OutputLog {
    pub fn new(transcript: Option<Arc<Transcript>>) -> Self {
        Self {
            keeps_output: transcript.is_some(),
            filling: transcript.clone().into(),
            buffer: watch::Sender::new(Buffer { transcript, ..Buffer::default() }),
        }
    }

    /// Waits until every attached reader has left room.
    pub async fn push(&self, output: Output, bytes: &[u8]) {
        let mut filling = self.filling.lock().await;
        if let Some(transcript) = &*filling
            && transcript.append(output, bytes).await
        {
            return self.buffer.send_modify(|buffer| buffer.start += bytes.len() as u64);
        }
        *filling = None;
        drop(filling);
        let mut changes = self.buffer.subscribe();
        while !self.buffer.send_if_modified(|buffer| buffer.try_push(output, bytes)) {
            // This cannot fail while `self` holds the sender.
            let _ = changes.changed().await;
        }
    }

    pub fn close(&self, ended: Result<Exit>) {
        // Nothing pushes any more, so the lock is free.
        drop(self.filling.try_lock().map(|mut filling| filling.take()));
        self.buffer.send_modify(|buffer| buffer.ended = Some(ended));
    }

    pub fn attach(&self, offset: u64) -> Result<OutputReader> {
        let end = self.buffer.borrow().end();
        if offset > end {
            return Err(Error::invalid(format!(
                "the offset {offset} is past the output's end, {end}"
            )));
        }
        let mut id = 0;
        self.buffer.send_modify(|buffer| {
            buffer.last_reader += 1;
            id = buffer.last_reader;
            buffer.readers.insert(id, offset);
        });
        let replay = self.buffer.borrow().transcript.clone().map(Replay::new);
        Ok(OutputReader { id, log: self.buffer.clone(), changes: self.buffer.subscribe(), replay })
    }

    /// How many bytes there have been in all.
    pub fn length(&self) -> u64 {
        self.buffer.borrow().end()
    }

    /// In memory, and on disk.
    pub fn kept_bytes(&self) -> (usize, u64) {
        let buffer = self.buffer.borrow();
        let transcript = buffer.transcript.as_deref();
        let in_memory = buffer.bytes.len() + transcript.map_or(0, Transcript::memory_bytes);
        (in_memory, transcript.map_or(0, Transcript::disk_bytes))
    }

    pub fn forget_what_was_read(&self) {
        self.buffer.send_modify(|buffer| {
            buffer.drop_until(buffer.needed_from());
            buffer.transcript = None;
            buffer.bytes.shrink_to_fit();
            buffer.runs.shrink_to_fit();
        });
    }
}

impl OutputReader {
    /// Safe to drop midway.
    pub async fn next(&mut self) -> OutputItem {
        loop {
            self.changes.mark_unchanged();
            let (mut item, mut behind) = (None, None);
            self.log.send_if_modified(|buffer| {
                let replayable = self.replay.as_ref().map_or(0, Replay::end).min(buffer.start);
                behind = buffer.readers.get(&self.id).copied().filter(|at| *at < replayable);
                item = behind.map_or_else(|| buffer.take(self.id), |_| None);
                item.is_some()
            });
            match (item, behind.zip(self.replay.as_mut())) {
                (Some(item), _) => return item,
                (None, Some((position, replay))) => {
                    let (output, bytes) = match replay.next(position).await {
                        Ok(stretch) => stretch,
                        Err(error) => return OutputItem::Ended(Err(error)),
                    };
                    self.log.send_modify(|buffer| {
                        buffer.readers.insert(self.id, position + bytes.len() as u64);
                    });
                    return OutputItem::Bytes(output, bytes);
                }
                // This cannot fail while `self` holds a sender.
                (None, None) => drop(self.changes.changed().await),
            }
        }
    }
}

impl Drop for OutputReader {
    fn drop(&mut self) {
        self.log.send_modify(|buffer| {
            buffer.readers.remove(&self.id);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn pushed(log: &OutputLog, output: Output, bytes: &[u8]) -> bool {
        log.push(output, bytes).now_or_never().is_some()
    }

    #[test]
    fn a_full_buffer_waits_for_its_reader_and_not_for_none() {
        let log = OutputLog::new(None);
        let mut reader = log.attach(0).unwrap();
        assert!(pushed(&log, Output::Stdout, &vec![1; OUTPUT_REPLAY_BYTES]));
        assert!(!pushed(&log, Output::Stdout, b"more"));
        reader.next().now_or_never().unwrap();
        assert!(pushed(&log, Output::Stdout, b"more"));
        drop(reader);
        assert!(pushed(&log, Output::Stdout, &vec![2; OUTPUT_REPLAY_BYTES]));
        let first = log.attach(0).unwrap().next().now_or_never();
        assert_eq!(first, Some(OutputItem::Dropped(OUTPUT_REPLAY_BYTES as u64 + 4)));
    }

    #[test]
    fn a_replay_starts_at_any_offset_and_keeps_the_outputs_apart() {
        let log = OutputLog::new(None);
        assert!(pushed(&log, Output::Stdout, b"one") && pushed(&log, Output::Stderr, b"two"));
        let mut reader = log.attach(1).unwrap();
        assert_eq!(
            reader.next().now_or_never(),
            Some(OutputItem::Bytes(Output::Stdout, b"ne".into()))
        );
        assert_eq!(
            reader.next().now_or_never(),
            Some(OutputItem::Bytes(Output::Stderr, b"two".into()))
        );
        assert_eq!(reader.next().now_or_never(), None);
    }
}
