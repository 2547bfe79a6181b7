// The list of sandboxes, and what can be done to one.

import { get, post, request, route } from "./api.js";
import { dialog } from "./dialog.js";
import { button, empty, field, fill, h, hint, reconcile } from "./dom.js";
import { fork } from "./fork.js";
import { age, counted, nameOf, shown, size } from "./format.js";
import { follow } from "./loading.js";

const PAGE = 50;

export const badge = (state) => h(`span.badge.${state}`, state);

export function actions(sandbox, changed, deleted = changed) {
  const path = route("sandboxes", sandbox.id);
  const [label, call] = sandbox.state === "running" ? ["Pause", "pause"] : ["Resume", "resume"];
  const warning = h("p", "Its processes end and its files are removed. Its snapshots stay.");
  const remove = () => request("DELETE", path).then(deleted);
  const confirm = () => dialog(`Delete ${nameOf(sandbox)}?`, warning, "Delete", remove, ".danger");
  return h(
    ".actions",
    button(label, () => post(`${path}/${call}`).then(changed)),
    button("Fork", () => fork(sandbox.id)),
    button("Delete", confirm, ".quiet.bad"),
  );
}

/** The latest sample, or nothing: a sandbox may go at any moment. */
export async function usage(sandbox, signal) {
  const isStopped = sandbox.state === "stopped";
  // Measuring a disk of its own would mount it.
  if (isStopped && sandbox.limits.disk) return undefined;
  const samples = await get(route("sandboxes", sandbox.id, "metrics"), { signal }).catch(() => []);
  const last = samples.at(-1);
  if (!last) return undefined;
  const { cpus_used, cpus_total, memory_used, memory_total, disk_used, disk_total } = last;
  const reading = (text, used, total) => ({ text, share: (used / total).toFixed(2) });
  return [
    !isStopped && reading(`${cpus_used.toFixed(2)} cores`, cpus_used, cpus_total),
    !isStopped && reading(`${size(memory_used)} memory`, memory_used, memory_total),
    reading(`${size(disk_used)} on disk`, disk_used, disk_total),
  ];
}

function gauge(label, reading) {
  if (!reading) return h("span.hint", "–");
  return h(
    ".gauge",
    h("span", reading.text),
    h("meter", { value: reading.share, ariaLabel: label }),
  );
}

function create() {
  const fields = [
    field("Name", { name: "name", placeholder: "optional" }),
    field("Image or snapshot", { name: "image", placeholder: "host" }),
    field("Memory, in MiB", { name: "memory", type: "number", min: 8, placeholder: "the default" }),
  ];
  return dialog("New sandbox", fields, "Create", async ({ name, image, memory }) => {
    const limits = { memory: memory ? memory * 2 ** 20 : null };
    const made = await post("sandboxes", {
      name: name.trim() || null,
      image: image.trim() || null,
      limits,
      track: true,
    });
    location.hash = `#/${made.id}`;
  });
}

export function sandboxesPage(signal) {
  let most = PAGE;
  const [body, rest, total] = [h("tbody"), h(""), h("span.hint")];
  const headings = ["Sandbox", "State", "Created", "Processor", "Memory", "Disk", ""];
  const table = h(
    "table.sandboxes",
    h(
      "thead",
      h(
        "tr",
        headings.map((text) => h("th", text)),
      ),
    ),
    body,
  );
  const filter = h("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter" });

  async function load() {
    const all = (await get("sandboxes", { signal })).reverse();
    const words = ({ id, name, image, state, metadata }) =>
      [id, name, image, state, ...Object.entries(metadata).flat()].join(" ").toLowerCase();
    const found = all.filter((one) => words(one).includes(filter.value.trim().toLowerCase()));
    const measured = async (one) => ({
      one,
      used: await usage(one, signal),
      age: age(one.created_at_ms),
    });
    return {
      rows: await Promise.all(found.slice(0, most).map(measured)),
      found: found.length,
      all: all.length,
    };
  }

  function row({ one }) {
    const notes = Object.entries(one.metadata).map((pair) => pair.join("="));
    const detail = shown([one.name && one.id, one.image, ...notes].filter(Boolean).join(" · "));
    const title = h("td", h("a", { href: `#/${one.id}` }, nameOf(one)), h("small", detail));
    return h(
      "tr",
      title,
      h("td", badge(one.state)),
      h("td"),
      h("td"),
      h("td"),
      h("td"),
      h("td", actions(one, refresh)),
    );
  }

  function show({ rows, found, all }) {
    // Readings change all the time, and must not take a button from under the pointer.
    reconcile(body, rows, ({ one }) => JSON.stringify(one), row);
    rows.forEach(({ used, age }, index) => {
      const cells = body.rows[index].cells;
      fill(cells[2], age);
      fill(cells[3], gauge("Processor", used?.[0]));
      fill(cells[4], gauge("Memory", used?.[1]));
      fill(cells[5], gauge("Disk", used?.[2]));
    });
    table.hidden = !found;
    fill(total, all > 0 && all.toLocaleString());
    const more = () => refresh((most += PAGE));
    if (!all)
      fill(
        rest,
        empty(
          "No sandboxes yet",
          hint(["Make one here, or run ", h("code", "sandbank create"), "."]),
        ),
      );
    else if (!found) fill(rest, empty("Nothing matches the filter"));
    else
      fill(
        rest,
        found > most &&
          h(
            ".more",
            hint(`${counted(found - most, "more sandbox", "more sandboxes")}`),
            button("Show more", more),
          ),
      );
  }

  const { banner, refresh } = follow(signal, load, show);
  filter.oninput = refresh;
  table.hidden = true;
  const disk = h("a.aside", { href: "#/?disk" }, "Disk use");
  const bar = h(
    ".bar",
    h("h1", "Sandboxes ", total),
    h(".actions", disk, filter, button("New sandbox", create, ".primary")),
  );
  return [bar, banner, h(".card", table, rest)];
}
