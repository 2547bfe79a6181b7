// Undo, restore and merge: what they ask first, what can stop them, and what they report.

import { post, route } from "./api.js";
import { changes } from "./changes.js";
import { compared, mergeBase, mountsOf, present } from "./compared.js";
import { choose, dialog } from "./dialog.js";
import { button, h, hint, sentence, toast } from "./dom.js";
import { counted, nameOf, shown } from "./format.js";
import { later } from "./loading.js";
import { short, some, uncovered } from "./words.js";

const MOST_CONFLICTS = 100;

async function settleConflict({ paths }, isUndo) {
  const cause = isUndo ? "Later work changed the same things" : "Both changed the same things";
  const rest = paths.length - MOST_CONFLICTS;
  const names = paths.slice(0, MOST_CONFLICTS).map((path) => h("li", h("code", short(path))));
  const content = [
    h(
      "p",
      `${cause}, so nothing was done. Whichever you choose, the rest is ${isUndo ? "undone" : "merged"}.`,
    ),
    h("ul.named", names, rest > 0 && h("li", `and ${rest.toLocaleString()} more`)),
  ];
  const on_conflict = await choose(`Conflict in ${counted(paths.length, "path")}`, content, [
    ["ours", "Keep ours", "Where they conflict, this sandbox stays as it is now."],
    [
      "theirs",
      "Take theirs",
      isUndo
        ? "Go back to before the step, and lose the later work there."
        : "The other side wins there.",
    ],
    ["markers", "Keep both, with markers", "Text gets both versions, between <<<<<<< and >>>>>>>."],
  ]);
  return on_conflict && { on_conflict };
}

async function settleBusy({ message }) {
  const holders = message.replace(/; nothing was changed;.*/, "").split(/; (?=process \d)/);
  const content = [
    h("p", "A process is using files that would be replaced, so nothing was done."),
    h(
      "ul.named",
      holders.map((text) => h("li", sentence(shown(text)))),
    ),
  ];
  const choice = await choose("Files are busy", content, [
    ["again", "Try again", "End the processes yourself first, so that they can save their work."],
    ["stop", "Stop the processes", "They are killed at once. All others run on."],
  ]);
  return choice && { stop_processes: choice === "stop" };
}

function tell(id, done, report) {
  const named = (label, names) => names?.length > 0 && `${label}: ${some(names)}.`;
  const parts = [
    report.changed
      ? `${done}: ${counted(report.changed, "path")} changed.`
      : "No file needed to change.",
    named("Conflicts settled", report.conflicts),
    named("Kept as they were", report.kept),
    named("In use, and left alone", report.in_use),
    named(
      "Stopped",
      report.stopped.map(({ command }) => command),
    ),
    named("Their commits are under", report.refs),
    named("Mounts not covered", report.uncovered),
  ];
  const action = report.changed > 0 ? button("Take back", () => undo(id, report.step)) : undefined;
  toast(parts.filter(Boolean).join(" "), { action });
}

/** Makes the call, and makes it again with each choice that a conflict or a busy file asks for. */
async function attempt(id, call, request, done) {
  try {
    tell(id, done, await post(route("sandboxes", id, call), request));
  } catch (error) {
    const settle = { conflict: settleConflict, busy: settleBusy }[error.code];
    if (!settle) throw error;
    const choice = await settle(error, call === "undo");
    if (choice) await attempt(id, call, { ...request, ...choice }, done);
  }
}

/** What `id` has changed, in all or in `path`, since the snapshot that `since` gives for its present. */
const preview = (id, since, path) =>
  later(async () => {
    const now = await present(id);
    const from = await since(now);
    const load = compared(from, now.id, path);
    return [changes({ from, to: now.id, load, none: "There are none." }), uncovered(mountsOf(now))];
  });

export const undo = (id, step, path) =>
  attempt(id, "undo", { step, paths: path && [path] }, "Undone");

export async function restore(id, snapshot, path) {
  const content = [
    h("p", "These changes since then will be discarded:"),
    preview(id, () => snapshot, path),
    hint("The restore becomes a step of the timeline, which you can undo."),
  ];
  if (
    await dialog(`Restore ${path ? short(path) : "everything"}?`, content, "Restore", () => true)
  ) {
    await attempt(id, "restore", { snapshot, paths: path && [path] }, "Restored");
  }
}

/** Both are sandboxes, as the API describes them. */
export async function merge(into, other) {
  const [ours, theirs] = [into, other].map(nameOf);
  const content = [
    h("p", `What ${theirs} has changed comes into ${ours}, which keeps its own work.`),
    hint(`The changes of ${theirs} since the two parted, or were last merged:`),
    preview(other.id, async (now) => mergeBase(await present(into.id), now)),
  ];
  if (await dialog(`Merge ${theirs} into ${ours}?`, content, "Merge", () => true)) {
    await attempt(into.id, "merge", { other: other.id }, "Merged");
  }
}
