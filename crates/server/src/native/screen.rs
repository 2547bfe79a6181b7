//! A command's output, as the screens of a terminal.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use futures_util::stream::unfold;
use sandbank_api::limits::KEEPALIVE_INTERVAL;
use sandbank_api::{ScreenLine, TerminalSize};
use sandbank_engine::{Command, OutputItem, OutputReader};
use serde::Deserialize;
use tokio::time::{Instant, sleep_until};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::emulator::Emulator;
use super::extract::{OnCommand, Query};
use super::reply::{Failure, LINES, json_lines, streamed};
use crate::routes::{Node, Routes};

/// Output that comes within this time makes one screen.
const FRAME: Duration = Duration::from_millis(15);
/// In one screen.
const MAX_ANSWERS: usize = 256;

pub fn routes() -> Routes {
    Routes::new().routes(Node::OfSandbox, routes!(read_screen))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct View {
    /// From 1 to 1,000, as is `rows`. The defaults are 80 and 24.
    columns: Option<usize>,
    rows: Option<usize>,
    /// Be the command's own terminal: take each of its sizes in turn, and answer its queries.
    attach: bool,
}

/// Replays a command's output on a terminal, and streams what that shows as lines of JSON.
#[utoipa::path(get, path = "/commands/{command}/screen", params(View), responses((status = OK, body = ScreenLine, content_type = LINES)))]
async fn read_screen(
    OnCommand(command): OnCommand,
    Query(view): Query<View>,
) -> Result<Response, Failure> {
    let replay = Replay {
        emulator: Emulator::new(view.columns.unwrap_or(80), view.rows.unwrap_or(24))?,
        reader: command.output(0)?,
        attached_at: view.attach.then(|| command.output_bytes()),
        command,
        offset: 0,
        size: None,
        answers: Vec::new(),
    };
    let lines = unfold(Some(replay), async |replay| {
        let mut replay = replay?;
        let (lines, goes_on) = replay.next().await;
        Some((json_lines(lines), goes_on.then_some(replay)))
    });
    Ok(streamed(LINES, lines))
}

struct Replay {
    command: Arc<Command>,
    reader: OutputReader,
    emulator: Emulator,
    offset: u64,
    /// How much output there was already.
    attached_at: Option<u64>,
    size: Option<TerminalSize>,
    /// Each with the offset at which its query ends.
    answers: Vec<(u64, String)>,
}

impl Replay {
    /// The next lines, and whether more will follow.
    async fn next(&mut self) -> (Vec<ScreenLine>, bool) {
        let (mut deadline, mut has_changed) = (Instant::now() + KEEPALIVE_INTERVAL, false);
        // Old output is not shown on its way by.
        while Instant::now() < deadline || self.is_catching_up() {
            let is_live = !self.is_catching_up();
            let resized = self.command.terminal.resized(self.offset, self.size);
            let item = tokio::select! {
                biased;
                () = resized, if self.attached_at.is_some() => None,
                item = self.reader.next() => Some(item),
                () = sleep_until(deadline), if is_live => break,
            };
            match item {
                None => _ = self.follow_size(),
                Some(OutputItem::Bytes(_, bytes)) => self.feed(&bytes).await,
                Some(OutputItem::Dropped(count)) => self.offset += count,
                Some(OutputItem::Ended(ended)) => {
                    let last = ended.map_or_else(ScreenLine::Error, ScreenLine::Exited);
                    return (vec![self.screen(), last], false);
                }
            }
            (deadline, has_changed) = (deadline.min(Instant::now() + FRAME), true);
        }
        (vec![if has_changed { self.screen() } else { ScreenLine::Keepalive {} }], true)
    }

    fn is_catching_up(&self) -> bool {
        self.attached_at.is_some_and(|start| self.offset < start)
    }

    /// Takes the size that the terminal had here, and says for how many bytes that held.
    fn follow_size(&mut self) -> usize {
        let found = self.attached_at.and_then(|_| self.command.terminal.size_at(self.offset));
        let Some((size, until)) = found else { return usize::MAX };
        if self.size.replace(size) != Some(size) {
            self.emulator.resize(size);
        }
        (until - self.offset).try_into().unwrap_or(usize::MAX)
    }

    async fn feed(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let length = self.follow_size().min(bytes.len());
            let fed = self.emulator.feed(&bytes[..length]);
            // A program that has printed since its query is no longer waiting for the answer.
            if fed.has_printed && self.is_catching_up() {
                self.answers.clear();
            }
            (bytes, self.offset) = (&bytes[fed.length..], self.offset + fed.length as u64);
            if self.attached_at.is_some() && self.answers.len() < MAX_ANSWERS {
                self.answers.extend(fed.answer.map(|answer| (self.offset, answer)));
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn screen(&mut self) -> ScreenLine {
        let mut screen = self.emulator.screen();
        let due = self.answers.drain(..).filter(|(end, _)| self.command.terminal.claim_query(*end));
        screen.answers = due.map(|(_, answer)| answer).collect();
        ScreenLine::Screen(screen)
    }
}
