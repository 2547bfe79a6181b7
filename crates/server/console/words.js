// Steps and paths, in words.

import { h, hint } from "./dom.js";
import { legible, shown } from "./format.js";

const MOST_NAMES = 5;
const SCRIPT_LENGTH = 20_000;
const CALLS = {
  write: "Wrote",
  import: "Copied files into",
  remove: "Removed",
  make_dir: "Made the folder",
  rename: "Moved",
  chmod: "Set the mode of",
  chown: "Set the owner of",
  symlink: "Made the link",
  add_user: "Added a user",
  add_group: "Added a group",
};

export const short = (path) => shown(path.replace(/^\/workspace\/(?=.)/, ""));

export function some(names, most = MOST_NAMES) {
  const rest = names.length - most;
  const first = names.slice(0, most).map(short).join(", ");
  return rest > 0 ? `${first} and ${rest.toLocaleString()} more` : first;
}

export const uncovered = (mounts) =>
  mounts?.length > 0 &&
  hint(`Mounts not covered: ${mounts.map(shown).join(", ")}. Changes there are not recorded.`);

/** As a shell would need it. */
function quoted(word) {
  if (/^[\p{L}\p{N}_@%+=:,./-]+$/u.test(word)) return word;
  const suitsDouble = word.includes("'") && !/["$`\\!]/.test(word);
  return suitsDouble ? `"${word}"` : `'${word.replaceAll("'", "'\\''")}'`;
}

function commandTitle({ argv, script, pty, language }) {
  const text = (script ?? argv.map(quoted).join(" ")).trim();
  const cut = text.length > SCRIPT_LENGTH && "…";
  const lines = legible(text.slice(0, SCRIPT_LENGTH)).split("\n");
  const code = h(
    "code",
    lines.map((line, index) => [index > 0 && h("span.break", "\n"), line]),
    cut,
  );
  if (language) return [h("span.badge", shown(language)), " ", code];
  // How a login shell is found is of no interest.
  return pty ? ["Terminal ", !/\bexec (ba)?sh -l\b/.test(text) && code] : code;
}

/** Names a snapshot by the step beside it. */
function point(snapshot, entries) {
  const named = entries.find((entry) => entry.snapshot?.id === snapshot);
  if (named) return ["the snapshot ", h("strong", shown(named.snapshot.name ?? snapshot))];
  const steps = entries.filter(({ kind }) => kind === "command" || kind === "file");
  const after = steps.findLast((step) => step.after === snapshot);
  const step = after ?? steps.find((step) => step.before === snapshot);
  return step ? [after ? "after " : "before ", h("q", title(step))] : h("code", snapshot);
}

/** `entries` are those that it may refer to, newest first. `link` shows a sandbox's id. */
export function title(entry, entries = [], link = (id) => h("code", id)) {
  const only = entry.paths && h("code", some(entry.paths));
  switch (entry.kind) {
    case "command":
      return commandTitle(entry.command);
    case "file":
      if (entry.call !== "rename") return [`${CALLS[entry.call] ?? entry.call} `, only];
      return ["Moved ", h("code", short(entry.paths[0])), " to ", h("code", short(entry.paths[1]))];
    case "snapshot":
      return ["Snapshot ", h("strong", shown(entry.snapshot.name ?? entry.id))];
    case "restore":
      return ["Restored ", only ?? "everything", " to ", point(entry.snapshot, entries)];
    case "undo": {
      const step = entries.find(({ id }) => id === entry.step);
      const what = step ? h("q", title(step, [], link)) : "an earlier step";
      return ["Undid ", only && [only, " of "], what];
    }
    case "merge": {
      const other = entry.sandbox ? link(entry.sandbox) : point(entry.snapshot, entries);
      return ["Merged ", only && [only, " from "], other];
    }
    case "origin":
      if (entry.forked_from) return ["Forked from ", link(entry.forked_from)];
      return entry.after ? ["Created from ", h("code", entry.after)] : "Created";
    case "untracked":
      return entry.after ? "Changes that were not tracked" : "Untracked changes up to now";
    default:
      return "Changes that no other step explains";
  }
}
