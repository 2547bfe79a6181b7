// A sandbox's buckets, with what each has still to upload, and its volumes and grants.

import { get, post, route } from "./api.js";
import { button, empty, fill, h, hint } from "./dom.js";
import { counted, shown, size } from "./format.js";
import { follow } from "./loading.js";

export function mountsTab(id, signal) {
  const [owner, list] = [route("sandboxes", id), h("")];

  function card(path, source, readOnly, status, ...rest) {
    const title = h(
      "h2",
      h("a", { href: `#/${id}/files?${new URLSearchParams({ path })}` }, shown(path)),
    );
    const facts = hint(`${shown(source)} · ${readOnly ? "read-only" : "writable"}`);
    return h(".card.section", h(".bar", h("", title, facts), h(".actions", status)), rest);
  }

  function bucket({ path, url, read_only, pending, pending_count, pending_bytes, conflicts }) {
    const flush = () => post(`${owner}/mounts/flush`, { path }).finally(refresh);
    const style = pending.some(({ error }) => error) ? "failed" : "paused";
    const waiting = h(
      `span.badge.${style}`,
      `${counted(pending_count, "upload")} pending, ${size(pending_bytes)}`,
    );
    const status = pending_count
      ? [waiting, button("Flush", flush)]
      : h("span.badge.running", "up to date");
    const line = (file, text) =>
      h("li", h("code", shown(file)), text && h("span.bad", shown(text)));
    const lost = ({ path, kept_as }) =>
      line(path, `another writer came first${kept_as ? `; ours is ${kept_as}` : ""}`);
    const lines = [...conflicts.map(lost), ...pending.map((one) => line(one.path, one.error))];
    return card(path, url, read_only, status, lines.length > 0 && h("ul.lines", lines));
  }

  function show([buckets, { volumes, grants }]) {
    const cards = [
      ...buckets.map(bucket),
      ...volumes.map((one) => card(one.path, `volume ${one.volume}`, one.read_only)),
      ...grants.map((one) => card(one.path, `host folder ${one.host_path}`, one.read_only)),
    ];
    const advice = hint([
      "Add a bucket with ",
      h("code", `sandbank mount ${id} s3://BUCKET:/mnt/data`),
      ".",
    ]);
    fill(list, cards.length ? cards : h(".card", empty("Nothing is mounted", advice)));
  }

  const load = () => Promise.all([get(`${owner}/mounts`, { signal }), get(owner, { signal })]);
  const { banner, refresh } = follow(signal, load, show);
  return [banner, list];
}
