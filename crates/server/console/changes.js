// The files that differ between two snapshots, and how.

import { collect, head, route } from "./api.js";
import { button, h, hint, later } from "./dom.js";
import { shown } from "./format.js";
import { isPicture, picture, preview } from "./preview.js";

const MOST_PATHS = 500;
const OPEN_UP_TO = 4;
const PATCH_BYTES = 512 * 1024;

/** A patch's hunks, with the numbers of their lines on both sides. */
function hunks(patch) {
  const rows = [];
  let numbers;
  for (const line of patch.split("\n").slice(0, -1)) {
    const start = /^@@ -(\d+)\S* \+(\d+)/.exec(line);
    if (start) {
      if (numbers) rows.push(h("tr.gap", h("td", { colSpan: 3 }, "⋯")));
      numbers = [Number(start[1]), Number(start[2])];
    } else if (numbers && /^[-+ ]/.test(line)) {
      const style = { "+": ".plus", "-": ".minus", " ": "" }[line[0]];
      const [old, now] = [line[0] !== "+" && numbers[0]++, line[0] !== "-" && numbers[1]++];
      rows.push(h(`tr${style}`, h("th", old), h("th", now), h("td", line)));
    }
  }
  return rows;
}

async function difference(from, to, { path, kind }) {
  if (!from) return preview(route("snapshots", to), path);
  if (isPicture(path)) {
    const side = async (label, snapshot) =>
      h("figure", await picture(route("snapshots", snapshot), path), h("figcaption", label));
    const sides = [
      kind !== "added" && side("Before", from),
      kind !== "removed" && side("After", to),
    ];
    return h(".sides", await Promise.all(sides));
  }
  const { blob, more } = await head("patch", PATCH_BYTES, {
    query: { from, to, root: "/", paths: path, brief: true },
  });
  const patch = await blob.text();
  const rows = hunks(patch);
  if (rows.length)
    return [h(".scroll", h("table.diff", h("tbody", rows))), more && hint("The rest is cut.")];
  if (patch.includes("(a binary file)")) return hint("It is not text.");
  return hint(shown(patch.match(/^(#|old mode|new mode).*/gm)?.join("; ") ?? "No line differs."));
}

async function paths(from, to) {
  if (from) return collect("diff", "change", MOST_PATHS, { query: { from, to, brief: true } });
  const query = { path: "/workspace", depth: 100 };
  const { items, more } = await collect(
    route("snapshots", to, "files", "list"),
    "entry",
    MOST_PATHS,
    { query },
  );
  return { items: items.map(({ path, kind }) => ({ path, kind: "added", file_kind: kind })), more };
}

/** With no `from`, all of the workspace counts as new. `undo` takes a path. */
export function changes(from, to, undo) {
  return later(async () => {
    const { items, more } = await paths(from, to);
    const rows = items.map((change) => {
      const isFolder = change.file_kind === "directory";
      const name = h("code", shown(change.path.replace(/^\/workspace\//, "")), isFolder && "/");
      const parts = [
        h(`span.kind.${change.kind}`, change.kind),
        name,
        from && button("Undo", () => undo(change.path), ".quiet"),
      ];
      if (isFolder) return h(".change", h(".line", parts));
      const details = h("details.change", h("summary.line", parts));
      details.ontoggle = () => {
        if (details.children.length === 1)
          details.append(later(() => difference(from, to, change)));
      };
      details.open = Boolean(from) && items.length <= OPEN_UP_TO && change.kind !== "removed";
      return details;
    });
    if (!rows.length) return hint("No file changed.");
    return [h(".changes", rows), more && hint(`Only the first ${MOST_PATHS} paths are shown.`)];
  });
}
