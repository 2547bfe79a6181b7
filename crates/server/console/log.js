// A sandbox's log as a timeline lists it: a page at a time, with what lies between its steps.

import { get, route } from "./api.js";
import { IMAGE, compared, present } from "./compared.js";

const PAGE = 50;
const [FIRST_WAIT_MS, LONGEST_WAIT_MS] = [500, 300_000];

/** The snapshots on either side of an entry, where it has them. */
export const sidesOf = ({ kind, id, before, after }) =>
  kind === "snapshot" ? { before: id, after: id } : { before, after };

/** With `path`, only the steps that changed it. */
export function openLog(id, path, signal) {
  const log = route("sandboxes", id, "log");
  const [known, differing] = [new Map(), new Map()];
  let hasOlder = false;
  let lastSeen, start;
  let [lookedAt, inARow] = [0, 0];

  const read = (query) =>
    get(log, { signal, query: { limit: PAGE + 1, max_changes: 0, ...query } });
  const learn = (found) => found.forEach((step) => known.set(step.id, step));
  const steps = () => [...known.values()].sort((one, other) => one.at_ms - other.at_ms);

  /** While a process writes on its own, each look at the files adds a step. So looks grow rarer. */
  function isTimeToLook() {
    const wait = inARow && Math.min(FIRST_WAIT_MS * 2 ** inARow, LONGEST_WAIT_MS);
    if (Date.now() - lookedAt < wait) return false;
    lookedAt = Date.now();
    return true;
  }

  async function readNewest() {
    let found = await read({ as_recorded: !isTimeToLook() });
    inARow = found.length - 1 - found.findLastIndex((step) => step.kind !== "unexplained");
    // To search by path costs far more than a page does.
    const seen = JSON.stringify(found);
    if (path) found = seen === lastSeen ? null : await read({ path, as_recorded: true });
    lastSeen = seen;
    if (!found) return;
    const page = found.slice(-PAGE);
    if (found.length <= PAGE || !known.has(page[0].id)) {
      known.clear();
      hasOlder = found.length > PAGE;
    }
    const stale = steps().filter((step) => step.running && step.at_ms < page[0].at_ms);
    const again = (step) => get(`${log}/${step.id}`, { signal, query: { max_changes: 0 } });
    learn(page);
    learn(await Promise.all(stale.map(again)));
  }

  async function readOlder() {
    const found = await read({ path, older_than: steps()[0].id });
    learn(found.slice(-PAGE));
    hasOlder = found.length > PAGE;
  }

  /** A snapshot that has expired leaves nothing to show. */
  async function differ(before, after) {
    const key = `${before} ${after}`;
    if (!differing.has(key)) {
      const found = await compared(
        before,
        after,
      )(0).catch((error) => (error.code === "not_found" ? { more: false } : Promise.reject(error)));
      differing.set(key, found.more);
    }
    return differing.get(key);
  }

  /** Adds where the sandbox began, and an entry for each stretch of changes that no step has. */
  async function completed(sandbox) {
    const { created_at_ms: at_ms, snapshot, forked_from, track } = sandbox;
    const all = steps();
    if (!hasOlder || all[0].at_ms < at_ms) {
      const origin = { id, kind: "origin", at_ms, before: snapshot, after: snapshot, forked_from };
      all.splice(all.filter((step) => step.at_ms < at_ms).length, 0, origin);
    }
    const entries = [];
    let [last, isLoose] = [undefined, true];
    const stretch = (after, at_ms) => {
      return { id: `${last}..${after ?? ""}`, kind: "untracked", at_ms, before: last, after };
    };
    for (const entry of all) {
      const { before, after } = sidesOf(entry);
      const mayDiffer = last && before && last !== before && (isLoose || !track);
      if (mayDiffer && (await differ(last, before))) entries.push(stretch(before, entry.at_ms));
      entries.push(entry);
      if (entry.kind === "origin") [last, isLoose] = [after ?? IMAGE, true];
      else [last, isLoose] = before ? [after, false] : [last, true];
    }
    if (last && !track) entries.push(stretch());
    // A tracked sandbox's log reaches the present only once it has a recorded step.
    else if (last && !steps().some((step) => step.before)) {
      start ??= await present(id);
      if (await differ(last, start.id)) entries.push(stretch(start.id, start.created_at_ms));
    }
    return entries;
  }

  /** Newest first. */
  async function load() {
    const [sandbox] = await Promise.all([get(route("sandboxes", id), { signal }), readNewest()]);
    const entries = path ? steps() : await completed(sandbox);
    return { entries: entries.reverse(), hasOlder, isTracked: sandbox.track };
  }

  return { load, readOlder };
}
