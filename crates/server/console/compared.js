// Asks the server what differs between two states of the files.

import { collect, post, route } from "./api.js";

/** Stands for the bare image where a snapshot's id would. */
export const IMAGE = "image";

export const sides = (from, to) => (from === IMAGE ? { from_image: true, to } : { from, to });

/** A snapshot of a sandbox's files as they are now. */
export const present = (id) => post(route("sandboxes", id, "snapshots"), { automatic: true });

/** Gives a function from a number to that many changes, source first, and whether there are more. */
export const compared = (from, to, path) => (most) =>
  collect("diff", "change", most, { query: { ...sides(from, to), paths: path, brief: true } });

/** The last snapshot that both descend from: where a merge of the two starts. */
export function mergeBase(one, other) {
  const ancestry = ({ id, sandbox, created_at_ms, lineage }) => [
    ...(lineage?.ancestors ?? []).filter((ancestor) => !ancestor.paths),
    { line: lineage?.line ?? sandbox ?? id, at_ms: lineage?.at_ms ?? created_at_ms, snapshot: id },
  ];
  const within = (some, all) =>
    some.filter((it) => all.some(({ line, at_ms }) => line === it.line && at_ms >= it.at_ms));
  const [ours, theirs] = [one, other].map(ancestry);
  const shared = [...within(ours, theirs), ...within(theirs, ours)];
  return shared.sort((a, b) => a.at_ms - b.at_ms).at(-1)?.snapshot ?? IMAGE;
}

/** The mounts that a snapshot holds nothing of. */
export const mountsOf = (snapshot) =>
  snapshot.skipped.filter(({ reason }) => reason === "a mount").map(({ path }) => path);
