// A folder's entries, kept up to date.

import { get, lines, pause } from "./api.js";
import { baseName } from "./format.js";

/** Browsers cannot scroll much further. */
export const MOST_ENTRIES = 500_000;
/** For more changes than this at once, listing again is quicker than asking about each. */
const FEW = 20;

/** Keeps `entries` equal to the folder, and calls `changed` with any error. */
export async function mirror(owner, path, entries, changed, signal) {
  async function list() {
    const found = new Map();
    for await (const batch of lines(`${owner}/files/list`, { query: { path }, signal })) {
      for (const { entry } of batch) if (entry) found.set(entry.name, entry);
      if (found.size >= MOST_ENTRIES) break;
    }
    entries.clear();
    found.forEach((entry, name) => entries.set(name, entry));
  }

  async function look(file) {
    try {
      entries.set(
        baseName(file),
        await get(`${owner}/files/stat`, { query: { path: file }, signal }),
      );
    } catch (error) {
      if (error.code !== "not_found") throw error;
      entries.delete(baseName(file));
    }
  }

  async function watch() {
    const options = { query: { path, recursive: false }, live: true, signal };
    for await (const batch of lines(`${owner}/files/watch`, options)) {
      const events = batch.flatMap((line) => line.event ?? []);
      const files = new Set(events.flatMap((event) => [event.path, event.old_path ?? []].flat()));
      // An overflow names the folder itself.
      if (batch.some((line) => line.armed) || files.has(path) || files.size > FEW) await list();
      else if (files.size) await Promise.all([...files].map(look));
      else continue;
      changed();
      await pause(100 + entries.size / 100, signal);
    }
  }

  function fail(error) {
    if (error.code !== "unavailable") entries.clear();
    if (!signal.aborted) changed(error);
  }

  for (; !signal.aborted; await pause(2000, signal)) {
    // Where a folder cannot be watched, it is listed again and again.
    await watch().catch(() => {});
    await list().then(() => changed(), fail);
  }
}
