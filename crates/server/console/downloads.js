// Downloads. The browser streams them to disk, and tells the page nothing of how they went.

import { get, head, pause, post, route, url } from "./api.js";
import { button, dismiss, toast } from "./dom.js";
import { baseName, counted, shown } from "./format.js";

/** A link lasts for a minute. */
const START_MS = 70_000;
const NAMED = 5;

async function save(path, query, name, operation) {
  const link = await post("links", { route: `/${url(path, query)}`, operation });
  Object.assign(document.createElement("a"), { href: link.route.slice(1), download: name }).click();
}

export async function downloadFile(owner, path) {
  await head(`${owner}/files/content`, 1, { query: { path, length: 1 } });
  await save(`${owner}/files/content`, { path }, shown(baseName(path)));
}

async function outcome(operation) {
  for (const deadline = Date.now() + START_MS; ; await pause(500)) {
    const { state, result, error } = await get(route("operations", operation));
    if (state === "succeeded") return result;
    if (state === "failed") throw error;
    if (state === "not_seen" && Date.now() > deadline) throw new Error("it never began");
  }
}

/** Resolves once the download has been asked for. What becomes of it is told on any page. */
export async function downloadFolder(owner, path, privileged) {
  const [name, topic] = [`${shown(baseName(path) || "root")}.tar.gz`, `download ${owner}${path}`];
  const operation = crypto.getRandomValues(new Uint32Array(4)).join("-");
  dismiss(topic);
  await save(`${owner}/files/tar`, { path, compression: "gzip", privileged }, name, operation);

  function tellSkipped({ skipped, skipped_count }) {
    if (!skipped_count) return;
    const named = skipped.slice(0, NAMED).map((one) => shown(`${one.path} (${one.reason})`));
    const count = counted(skipped_count, "entry", "entries");
    toast(`the archive ${name} lacks ${count}: ${named.join(", ")}`, { isError: true, topic });
  }

  function tellError({ code, message }) {
    if (code === "cancelled") return;
    const again = () => downloadFolder(owner, path, true);
    const action = code === "permission_denied" && !privileged && button("Download as root", again);
    toast(`the download of ${name} failed: ${shown(message)}`, { isError: true, topic, action });
  }

  outcome(operation).then(tellSkipped, tellError);
}
