// One entry of a timeline: a line that says what it was, and below it all that it did.

import { get, route } from "./api.js";
import { changes } from "./changes.js";
import { IMAGE, compared, mountsOf, present } from "./compared.js";
import { button, fill, h, hint } from "./dom.js";
import { fork, sandboxLink } from "./fork.js";
import { counted, shown, when } from "./format.js";
import { later } from "./loading.js";
import { sidesOf } from "./log.js";
import { output } from "./output.js";
import { stop } from "./stop.js";
import { restore, undo } from "./undo.js";
import { some, title, uncovered } from "./words.js";

function outcome({ command, running }) {
  if (running) return h("span.badge.running", "running");
  if (!command) return null;
  const { exit } = command;
  if (!exit) return h("span.badge", "its end was not seen");
  const causes = [
    exit.timed_out && "timed out",
    exit.out_of_memory && "out of memory",
    exit.interrupted && "interrupted",
    exit.signal === 9 && "killed",
  ];
  const text = causes.find(Boolean) ?? `exit ${exit.code}`;
  return h(exit.code ? "span.badge.failed" : "span.badge", text);
}

function badges(entry, isUndone) {
  const { change_count, contacted, refused, gap } = entry;
  return [
    isUndone && h("span.badge.paused", "undone"),
    gap && h("span.badge.failed", "not recorded"),
    contacted?.length > 0 && h("span.badge", counted(contacted.length, "host")),
    refused?.length > 0 && h("span.badge.failed", `${refused.length} refused`),
    change_count > 0 && h("span.badge.changed", counted(change_count, "change")),
    outcome(entry),
  ];
}

/** `again` lists them anew. */
function files(entry, { id, path, refresh, isTracked }, again) {
  const { kind, before, gap, change_count } = entry;
  if (kind === "snapshot" || kind === "origin") return null;
  if (gap) return h("p.warning", `Its changes were not recorded: ${shown(gap.message)}`);
  if (!before) return hint("It was not tracked, so its changes count among the untracked ones.");
  // Only a tracked sandbox counts a step's changes before its end.
  const isCounted = entry.after || isTracked;
  if (change_count === 0 && isCounted)
    return hint(entry.running ? "No file changed so far." : "No file changed.");

  // Others may have changed files between its two snapshots, so its own list counts.
  async function own(most) {
    const step = await get(route("sandboxes", id, "log", entry.id), {
      query: { max_changes: most },
    });
    return { items: step.changes, more: step.change_count > step.changes.length };
  }

  /** The list of a step that goes on is ahead of any snapshot, which would lack its newest files. */
  const ownUpTo = (to) => async (most) => {
    const [mine, all] = await Promise.all([own(most), compared(before, to)(most)]);
    const paths = new Set(mine.items.map((one) => one.path));
    return { items: all.items.filter((one) => paths.has(one.path)), more: all.more };
  };

  return later(async () => {
    const now = entry.after ? null : await present(id);
    const [from, to, isStep] = [before, now?.id ?? entry.after, kind !== "untracked"];
    const actions = isStep
      ? !entry.running && { Undo: (file) => undo(id, entry.id, file).then(refresh) }
      : from !== IMAGE && { Restore: (file) => restore(id, from, file).then(refresh) };
    const load = !isStep || !isCounted || path ? compared(from, to, path) : now ? ownUpTo(to) : own;
    return [
      changes({ id, from, to, load, actions }),
      !isStep && now && uncovered(mountsOf(now)),
      isStep &&
        now &&
        !entry.running &&
        hint("Its end was not recorded, so its diffs go up to now."),
      now && h(".actions", hint(`As of ${when(Date.now())}`), button("Refresh", again, ".quiet")),
    ];
  });
}

function remarks({ contacted, refused, overlaps, uncovered: mounts, change_count, kind }) {
  const hosts = (label, names, style) =>
    names?.length > 0 && h(`p.hosts${style}`, `${label}: `, h("code", some(names, Infinity)));
  return [
    hosts("Contacted", contacted, ""),
    hosts("Refused", refused, ".bad"),
    uncovered(mounts),
    kind === "command" &&
      change_count > 0 &&
      overlaps.length > 0 &&
      hint(
        `It ran beside ${counted(overlaps.length, "other step")}, whose changes may show here too.`,
      ),
  ];
}

function buttons(entry, isUndone, { id, path, refresh }) {
  const { before, after } = sidesOf(entry);
  const act = (label, action, style = ".quiet") =>
    button(label, () => action().then(refresh), style);
  const back = (side, snapshot) =>
    act(`Restore ${path ? "it " : ""}to ${side}`, () => restore(id, snapshot, path));
  const canUndo = entry.change_count > 0 && !entry.running && !entry.gap && !isUndone && !path;
  return h(
    ".actions",
    canUndo && act("Undo this step", () => undo(id, entry.id), ""),
    before && before !== after && before !== IMAGE && back("before", before),
    after && [back("here", after), button("Fork from here", () => fork(id, after), ".quiet")],
    after && h("a", { href: `#/${id}/changes?from=${after}` }, "Changes since"),
  );
}

/**
 * `page` is what the entries of one timeline share. A running entry changes all the time, so the
 * item's `update` takes in its latest state, and leaves alone what is being read or pressed.
 */
export function entryItem(entry, isUndone, page) {
  const { at_ms, command, running } = entry;
  const time = h("time", at_ms && when(at_ms));
  if (at_ms) time.title = new Date(at_ms).toLocaleString();
  const name = h("span.title", title(entry, page.entries, sandboxLink));
  const [marks, changed, notes] = [h("span.badges", badges(entry, isUndone)), h(""), h(".remarks")];
  const details = h("details", h("summary", name, marks, time));
  let listed;

  function list() {
    listed = entry.change_count;
    fill(changed, files(entry, page, list));
  }

  function update(latest) {
    entry = latest;
    fill(marks, badges(entry, isUndone));
    fill(notes, remarks(entry));
    const isRead = changed.querySelector(".review:is(:hover, :focus-within)");
    if (changed.isConnected && listed !== entry.change_count && !isRead) list();
  }

  details.ontoggle = () => {
    page.opened.set(entry.id, details.open);
    details.querySelector(".entry")?.remove();
    if (!details.open) return;
    const end = () => stop(page.id, entry).then(page.refresh);
    // It comes first, or growing output would push it from under the pointer.
    const stopper = running && command && h(".actions", button("Stop", end, ".bad"));
    // A run of code is logged as a command, but its output is not kept.
    const printed =
      command && !command.language && !page.path && output(page.id, entry, page.signal);
    list();
    fill(notes, remarks(entry));
    details.append(h(".entry", stopper, printed, changed, notes, buttons(entry, isUndone, page)));
  };
  details.open = page.opened.get(entry.id) ?? false;
  return h(`li.${entry.kind}${isUndone ? ".undone" : ""}`, { update }, details);
}
