// What takes room on the server's disk, as far as this key may see it.

import { get } from "./api.js";
import { fill, h, hint, section } from "./dom.js";
import { nameOf, shown, size } from "./format.js";
import { follow } from "./loading.js";

const MOST = 100;
const TOTALS = {
  store: "Snapshots",
  store_cache: "Cache of snapshots",
  layers: "Layers",
  images: "Images",
  free: "Free",
};

const line = (label, bytes) => [label, h("span.figure", size(bytes))];

/** The largest come first. */
function items(title, all, label = (one) => h("span", shown(nameOf(one)))) {
  const lines = all.slice(0, MOST).map((one) => line(label(one), one.bytes));
  const rest = all.slice(MOST).reduce((sum, { bytes }) => sum + bytes, 0);
  if (all.length > MOST) lines.push(line(hint(`${all.length - MOST} more`), rest));
  return all.length > 0 && section(title, lines);
}

export function diskPage(signal) {
  const cards = h("", hint("Measuring…"));
  function show(usage) {
    const known = Object.entries(TOTALS).filter(([field]) => usage[field] != null);
    const totals = known.map(([field, label]) => line(h("span", label), usage[field]));
    fill(
      cards,
      section(usage.node ? `The node ${usage.node}` : "The server", totals),
      items("Sandboxes", usage.sandboxes, (one) => h("a", { href: `#/${one.id}` }, nameOf(one))),
      items("Volumes", usage.volumes),
      items("Tenants", usage.tenants),
    );
  }
  // Measuring walks the disk, so it is done seldom.
  const { banner } = follow(signal, () => get("df", { signal }), show, 30_000);
  const back = h("a.back", { href: "#/" }, "← Sandboxes");
  return [back, h(".bar", h("h1", "Disk use")), banner, cards];
}
