//! What a command's terminal shows, for clients that have no emulator.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Characters of one style, side by side.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Span {
    pub text: String,
    /// How many columns it takes.
    pub width: usize,
    /// The number of one of the 256 standard colours, or `#RRGGBB`. Absent for the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub foreground: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub background: Option<String>,
    /// Any of `bold`, `faint`, `italic`, `underline`, `strikethrough` and `inverse`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub styles: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Screen {
    /// The last rows that have left the top since the screen before, oldest first.
    pub scrolled: Vec<Vec<Span>>,
    /// `scrolled` takes the place of all that came before, as it does after a resize.
    pub replaces_scrolled: bool,
    pub rows: Vec<Vec<Span>>,
    /// The rows whose line goes on in the next, counted from 0 through `scrolled` and then `rows`.
    pub wrapped: Vec<usize>,
    /// Its column and its row, counted from 0. Absent while it is hidden.
    pub cursor: Option<[usize; 2]>,
    /// The arrow keys are to send `ESC O`, not `ESC [`.
    pub application_keys: bool,
    /// Pasted text is to be bracketed.
    pub bracketed_paste: bool,
    /// With `attach`: the answers to the command's queries, to be sent to its input. Each is given
    /// to one client, once.
    pub answers: String,
}

/// One line of a streamed screen. A stream that ends without `exited` or `error` was cut.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScreenLine {
    Screen(Screen),
    Keepalive {},
    Exited(crate::Exit),
    Error(crate::Error),
}
