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

/** The mounts that a snapshot holds nothing of. */
export const mountsOf = (snapshot) =>
  snapshot.skipped.filter(({ reason }) => reason === "a mount").map(({ path }) => path);
