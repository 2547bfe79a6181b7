// How one path differs between two snapshots: in words, and by its lines or its pictures.

import { get, head, route } from "./api.js";
import { IMAGE, sides } from "./compared.js";
import { button, fill, h, hint } from "./dom.js";
import { counted, shown, size } from "./format.js";
import { lineEnds, parse, table } from "./lines.js";
import { later } from "./loading.js";
import { isPicture, picture, preview } from "./preview.js";

const PATCH_BYTES = 2 ** 20;
const [UNASKED_BYTES, UNASKED_LINES] = [2 ** 20, 400];
const KINDS = { file: "a file", directory: "a folder", fifo: "a named pipe" };

const octal = (mode) => mode.toString(8).padStart(3, "0");
const what = ({ kind, symlink_target }) =>
  kind === "symlink" ? `a symlink to ${shown(symlink_target)}` : (KINDS[kind] ?? `a ${kind}`);

/** All that differs but a file's content. A side is null where there is nothing. */
function facts(old, now) {
  if (!old || !now) {
    const { kind, mode } = old ?? now;
    if (kind !== "file") return [`It ${now ? "is" : "was"} ${what(old ?? now)}.`];
    return mode & 0o111 ? [`It ${now ? "is" : "was"} executable (mode ${octal(mode)}).`] : [];
  }
  if (what(old) !== what(now)) return [`It was ${what(old)}, and is now ${what(now)}.`];
  const owner = (side) => `${shown(side.owner)}:${shown(side.group)}`;
  return [
    old.mode !== now.mode && `Its mode changed from ${octal(old.mode)} to ${octal(now.mode)}.`,
    (old.uid !== now.uid || old.gid !== now.gid) &&
      `Its owner changed from ${owner(old)} to ${owner(now)}.`,
  ].filter(Boolean);
}

/** What the routes for a snapshot's files call the old side. */
const older = (from, to) => (from === IMAGE ? `${to}^image` : from);

function onRequest(reason, label, load) {
  const element = h("");
  const ask = button(label, () =>
    fill(
      element,
      later(async () => load()),
    ),
  );
  return fill(element, h(".more", hint(reason), ask));
}

/** The patch of one path. Bytes that are not UTF-8 are read as Latin-1, so that they stay apart. */
async function patchOf(from, to, path) {
  const query = { ...sides(from, to), root: "/", paths: path, brief: true };
  const { blob, more } = await head("patch", PATCH_BYTES, { query });
  const bytes = await blob.arrayBuffer();
  try {
    return {
      text: new TextDecoder("utf-8", { fatal: true }).decode(bytes, { stream: true }),
      more,
    };
  } catch {
    return { text: new TextDecoder("latin1").decode(bytes), more };
  }
}

function lines(rows, more, isAsked) {
  const ends = lineEnds(rows);
  const all = () => [
    table(rows),
    more && hint(`Only the first ${size(PATCH_BYTES)} of the diff are shown.`),
  ];
  if (ends && !more)
    return onRequest(`Only its line ends changed, ${ends}.`, "Show the lines", all);
  if (isAsked || (!more && rows.length <= UNASKED_LINES)) return all();
  const count = `${more ? "over " : ""}${counted(rows.length, "line")}`;
  return onRequest(`This diff is large: ${count}.`, "Show the diff", all);
}

/** Null if there is nothing to say. */
async function content(from, to, path, [old, now], isAsked) {
  const { text, more } = await patchOf(from, to, path);
  const rows = parse(text);
  const has = (reason) => new RegExp(`^# not in this patch: .* \\(${reason}\\)$`, "m").exec(text);
  const sizes = [old, now]
    .filter(Boolean)
    .map((side) => size(side.size))
    .join(" before, and ");
  const tooLarge = has("(a file (?:of )?over .*)");
  const notes = [
    has("its new extended attributes") && "Its extended attributes changed.",
    has("a binary file") && `A binary file of ${sizes}${old && now ? " after" : ""}.`,
    tooLarge && `It is ${tooLarge[1]}, which is too large to compare.`,
  ];
  const whole = () => preview(route("snapshots", now ? to : older(from, to)), path);
  const parts = [
    ...notes.filter(Boolean).map(hint),
    has("it is git's own") &&
      onRequest("Git's own files are not compared.", "Show the file", whole),
    rows.length > 0 && lines(rows, more, isAsked),
  ];
  return parts.some(Boolean) ? parts : null;
}

async function pictures(path, labelled) {
  const figure = async ([label, snapshot]) =>
    h("figure", await picture(route("snapshots", snapshot), path), h("figcaption", label));
  return h(".sides", await Promise.all(labelled.filter(Boolean).map(figure)));
}

export async function difference(from, to, { path, kind, file_kind }) {
  const stat = (snapshot) =>
    get(route("snapshots", snapshot, "files", "stat"), { query: { path } });
  const before = older(from, to);
  const both = await Promise.all([
    kind !== "added" ? stat(before) : null,
    kind !== "removed" ? stat(to) : null,
  ]);
  const [old, now] = both;
  const notes = facts(old, now).map(hint);
  const [wasFile, isFile] = both.map((side) => side?.kind === "file");
  if (old && now && wasFile !== isFile) {
    const held = () => preview(route("snapshots", wasFile ? before : to), path);
    const reason = `The file ${wasFile ? "had" : "has"} ${size((wasFile ? old : now).size)}.`;
    return [notes, onRequest(reason, "Show the file", held)];
  }
  if (file_kind !== "file") {
    return notes.length ? notes : hint("Only its time or attributes changed.");
  }
  const same = kind === "modified" ? "Only its time changed." : "The file is empty.";
  const load = async (isAsked) =>
    (await content(from, to, path, both, isAsked)) ?? (!notes.length && hint(same));
  if (isPicture(path)) {
    const shownSides = await pictures(path, [old && ["Before", before], now && ["After", to]]);
    // What an SVG says can matter as much as how it looks.
    return [
      notes,
      shownSides,
      /\.svg$/i.test(path) && onRequest("", "Show the lines", () => load(true)),
    ];
  }
  const largest = Math.max(old?.size ?? 0, now?.size ?? 0);
  if (largest <= UNASKED_BYTES) return [notes, await load(false)];
  return [
    notes,
    onRequest(`This file is large: ${size(largest)}.`, "Show the diff", () => load(true)),
  ];
}
