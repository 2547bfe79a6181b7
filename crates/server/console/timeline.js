// What was done in a sandbox, newest first.

import { get, head, post, route } from "./api.js";
import { changes } from "./changes.js";
import {
  button,
  dialog,
  empty,
  field,
  fill,
  follow,
  h,
  hint,
  later,
  reconcile,
  toast,
} from "./dom.js";
import { counted, shown, size, when } from "./format.js";
import { fork } from "./sandboxes.js";

const PAGE = 50;
const OPEN_AT_FIRST = 3;
const OUTPUT_BYTES = 256 * 1024;

/** `before` and `after` are the snapshots on either side of an entry, where it has them. */
function describe(entry) {
  if (entry.kind === "snapshot") {
    const { id, name, parent, stored_bytes } = entry.snapshot;
    const title = h("span", "Snapshot ", h("strong", shown(name ?? id)));
    return {
      id,
      title,
      status: h("span.badge", `+${size(stored_bytes)}`),
      before: parent,
      after: id,
    };
  }
  const { id, kind, before, after } = entry;
  if (kind !== "command") {
    const what = entry.paths?.slice(0, 5).map(shown).join(", ") ?? "everything";
    const words = {
      restore: [`Restored ${what} from `, h("code", entry.snapshot)],
      undo: [`Undid ${what} of `, h("code", entry.step)],
      merge: [`Merged ${what} from `, h("code", entry.sandbox ?? entry.snapshot)],
      file: [h("code", entry.call), ` ${what}`],
    };
    const title = h("span", words[kind] ?? "Changes that no other step explains");
    return { id, title, before, after };
  }
  const { argv, script, exit } = entry.command;
  const text = exit?.timed_out
    ? "timed out"
    : exit?.out_of_memory
      ? "out of memory"
      : `exit ${exit?.code}`;
  const status = exit
    ? h(exit.code ? "span.badge.failed" : "span.badge", text)
    : h(entry.running ? "span.badge.running" : "span.badge", entry.running ? "running" : "ended");
  const title = h("code", shown((script ?? argv.join(" ")).slice(0, 2000).replaceAll("\n", " ⏎ ")));
  return { id, title, status, before, after };
}

/** Both outputs of a command that has ended, out of their frames. */
async function output(sandbox, command) {
  const { blob, more } = await head(
    route("sandboxes", sandbox, "commands", command, "output"),
    OUTPUT_BYTES,
  );
  const [bytes, pieces] = [new DataView(await blob.arrayBuffer()), []];
  for (let at = 0; at + 5 <= bytes.byteLength;) {
    const end = at + 5 + bytes.getUint32(at + 1);
    if (bytes.getUint8(at) !== 3) pieces.push(blob.slice(at + 5, end));
    at = end;
  }
  const text = (await new Blob(pieces).text()).replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");
  return [
    text ? h("pre.text", text) : hint("It printed nothing."),
    more && hint("The rest is cut."),
  ];
}

export function timelineTab(id, signal) {
  const path = route("sandboxes", id);
  const [list, rest, opened] = [h("ol.timeline"), h(""), new Map()];
  let most = PAGE;

  async function putBack(call, request) {
    const report = await post(`${path}/${call}`, request);
    const action = button("Redo", () => undo(report.step));
    const mounts = report.uncovered.map(shown).join(", ");
    const told = `put ${counted(report.changed, "path")} back`;
    toast(mounts ? `${told}; mounts not covered: ${mounts}` : told, { action });
    await refresh();
  }

  const restore = (snapshot, paths) => putBack("restore", { snapshot, paths });
  const undo = (step, paths) => putBack("undo", { step, paths });

  function body(entry, { before, after }) {
    const { command, kind } = entry;
    const go = (label, snapshot, paths) => {
      const warning = h(
        "p",
        "Later changes are taken back too. The files as they are now stay in the timeline.",
      );
      return button(label, () =>
        dialog(`${label}?`, warning, "Restore", () => restore(snapshot, paths)),
      );
    };
    const printed = h("");
    const showOutput = () =>
      fill(
        printed,
        later(() => output(id, command.id)),
      );
    const buttons = h(
      ".actions",
      entry.change_count > 0 && after && button("Undo this step", () => undo(entry.id)),
      before && kind !== "snapshot" && go("Restore to before", before, entry.paths),
      after && [go("Restore to here", after), button("Fork from here", () => fork(id, after))],
      command?.exit && button("Output", showOutput, ".quiet"),
    );
    const mounts = entry.uncovered.map(shown).join(", ");
    const rest = [mounts && hint(`Mounts not covered: ${mounts}`), buttons, printed];
    const undoFile = (file) =>
      kind === "snapshot" ? restore(before, [file]) : undo(entry.id, [file]);
    if (after) return [changes(before, after, undoFile), rest];
    const untracked = "It ran without track, so its changes show in the next snapshot.";
    const why = entry.gap?.message ?? (before ? entry.running && "It is still running." : untracked);
    return [why && hint(why), rest];
  }

  function item({ entry, index }) {
    const facts = describe(entry);
    const time = h("time", { title: new Date(entry.at_ms).toLocaleString() }, when(entry.at_ms));
    const details = h("details", h("summary", facts.title, facts.status, time));
    details.ontoggle = () => {
      opened.set(facts.id, details.open);
      if (details.open && details.children.length === 1)
        details.append(h(".entry", body(entry, facts)));
    };
    details.open = opened.get(facts.id) ?? (index < OPEN_AT_FIRST && Boolean(facts.before));
    return h(`li.${entry.kind}`, details);
  }

  function show({ entries, total }) {
    reconcile(
      list,
      entries.map((entry, index) => ({ entry, index })),
      ({ entry }) => JSON.stringify(entry),
      item,
    );
    const none = empty(
      "Nothing has happened yet",
      hint("Run a command, and what it changes shows here."),
    );
    fill(
      rest,
      total
        ? total > most &&
            h(
              ".more",
              button("Show older", () => refresh((most += PAGE))),
            )
        : none,
    );
  }

  async function load() {
    const log = await get(`${path}/log`, { signal, query: { limit: most + 1, max_changes: 0 } });
    return { entries: log.slice(-most).reverse(), total: log.length };
  }

  const { banner, refresh } = follow(signal, load, show);
  const script = h("input.code", {
    placeholder: "Run a command, and see what it changes",
    ariaLabel: "Command",
    spellcheck: false,
  });
  const run = button(
    "Run",
    async () => {
      if (!script.value.trim()) return;
      const command = await post(`${path}/commands`, { script: script.value, track: true });
      script.value = "";
      // Only briefly, since a browser has few connections to one server.
      const brief = { query: { wait: true }, signal: AbortSignal.timeout(2000) };
      get(`${path}/commands/${command.id}`, brief).then(refresh, () => {});
      await refresh();
    },
    ".primary",
  );
  run.type = "submit";
  const take = ({ name }) => post(`${path}/snapshots`, { name: name.trim() || null }).then(refresh);
  const ask = () =>
    dialog(
      "Take a snapshot",
      field("Name", { name: "name", placeholder: "optional" }),
      "Take",
      take,
    );
  return [h("form.toolbar", script, run, button("Snapshot", ask)), banner, list, rest];
}
