//! Merges three versions of a text by line, as `git merge-file` does.
//!
//! `gix_imara_diff` finds each side's edits. Where lines repeat, an edit can be placed in several
//! ways, and the choice decides what conflicts. That library makes git's choices.

use std::ops::Range;

use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput};
use sandbank_api::OnConflict;

/// Git looks this far for a NUL.
const PROBED_BYTES: usize = 8000;
/// Conflicts with no more lines than this between them are shown as one.
const SMALL_GAP_LINES: usize = 3;

type Lines<'a> = Vec<&'a [u8]>;

enum Piece<'a> {
    /// Both sides have these.
    Shared(Lines<'a>),
    /// One side's edit.
    Edit(Lines<'a>),
    Conflict([Lines<'a>; 2]),
}

pub fn is_text(bytes: &[u8]) -> bool {
    !bytes[..bytes.len().min(PROBED_BYTES)].contains(&0)
}

/// Gives the merged text, and whether it had a conflict.
pub fn merge(texts: [&[u8]; 3], on_conflict: OnConflict) -> (Vec<u8>, bool) {
    let [base, ours, theirs] =
        texts.map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Lines>());
    let has_crlf = |lines: &&Lines| lines.first().is_some_and(|line| line.ends_with(b"\r\n"));
    let newline: &[u8] = if [&ours, &theirs].iter().all(has_crlf) { b"\r\n" } else { b"\n" };
    let (mut text, mut has_conflict) = (Vec::new(), false);
    for piece in pieces(&base, [&ours, &theirs]) {
        has_conflict |= matches!(piece, Piece::Conflict(_));
        match (piece, on_conflict) {
            (Piece::Conflict([ours, theirs]), OnConflict::Markers) => {
                for (marker, lines) in
                    [("<<<<<<< ours", ours), ("=======", theirs), (">>>>>>> theirs", Vec::new())]
                {
                    text.extend([marker.as_bytes(), newline, &lines.concat()].concat());
                    if !text.ends_with(b"\n") {
                        text.extend(newline);
                    }
                }
            }
            (Piece::Conflict([_, lines]), OnConflict::Theirs)
            | (Piece::Conflict([lines, _]) | Piece::Shared(lines) | Piece::Edit(lines), _) => {
                text.extend(lines.concat());
            }
        }
    }
    (text, has_conflict)
}

/// Each edit, as the lines that it replaces and those that it puts.
fn edits(old: &[&[u8]], new: &[&[u8]]) -> Vec<[Range<usize>; 2]> {
    let mut input = InternedInput::default();
    input.update_before(old.iter().copied());
    input.update_after(new.iter().copied());
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_no_heuristic(&input);
    let ranges = |Hunk { before, after }| [before, after].map(|it| it.start as _..it.end as _);
    diff.hunks().map(ranges).collect()
}

fn pieces<'a>(base: &Lines<'a>, sides: [&Lines<'a>; 2]) -> Vec<Piece<'a>> {
    let mut ahead = sides.map(|side| edits(base, side).into_iter().peekable());
    // Where the last edit of each side ended, in the base and in that side.
    let mut ends = [(0, 0); 2];
    let (mut pieces, mut end) = (Vec::new(), 0);
    while let Some(start) = ahead.iter_mut().filter_map(|it| Some(it.peek()?[0].start)).min() {
        share(&mut pieces, &base[end..start]);
        let starts = ends.map(|(in_base, in_side)| in_side + (start - in_base));
        let mut has_edited = [false; 2];
        end = start;
        // Edits that overlap or touch belong together.
        while let Some((side, [old, new])) =
            (0..2).find_map(|side| Some((side, ahead[side].next_if(|[old, _]| old.start <= end)?)))
        {
            (has_edited[side], ends[side], end) = (true, (old.end, new.end), end.max(old.end));
        }
        let [ours, theirs] =
            [0, 1].map(|side| &sides[side][starts[side]..ends[side].1 + (end - ends[side].0)]);
        match has_edited {
            [true, true] => narrow(&mut pieces, ours, theirs),
            [true, false] => pieces.push(Piece::Edit(ours.to_vec())),
            [false, _] => pieces.push(Piece::Edit(theirs.to_vec())),
        }
    }
    share(&mut pieces, &base[end..]);
    pieces
}

fn share<'a>(pieces: &mut Vec<Piece<'a>>, lines: &[&'a [u8]]) {
    match pieces.last_mut() {
        Some(Piece::Shared(last)) => last.extend(lines),
        _ => pieces.push(Piece::Shared(lines.to_vec())),
    }
}

/// Where both sides edited, only the lines in which they differ conflict.
fn narrow<'a>(pieces: &mut Vec<Piece<'a>>, ours: &[&'a [u8]], theirs: &[&'a [u8]]) {
    let is_slight = |gap: &Lines| {
        gap.len() <= SMALL_GAP_LINES
            || !gap.iter().copied().flatten().any(u8::is_ascii_alphanumeric)
    };
    let mut end = 0;
    for [in_ours, in_theirs] in edits(ours, theirs) {
        share(pieces, &ours[end..in_ours.start]);
        end = in_ours.end;
        let sides = [&ours[in_ours], &theirs[in_theirs]];
        match &mut pieces[..] {
            [.., Piece::Conflict(last), Piece::Shared(gap)] if is_slight(gap) => {
                for (last, side) in last.iter_mut().zip(sides) {
                    last.extend(gap.iter().chain(side));
                }
                pieces.pop();
            }
            _ => pieces.push(Piece::Conflict(sides.map(<[_]>::to_vec))),
        }
    }
    share(pieces, &ours[end..]);
}
