// Uploads, from a drop or a picker. They go on, and are shown, on every page of the console.

import { failure, key, post, url } from "./api.js";
import { dialog } from "./dialog.js";
import { button, dismiss, fill, h, toast } from "./dom.js";
import { counted, join, shown, size } from "./format.js";

/** Yields each file and folder below a dropped entry. A folder has no `file`. */
async function* walk(entry) {
  const path = entry.fullPath.slice(1);
  if (entry.isFile)
    return yield { path, file: await new Promise((...ends) => entry.file(...ends)) };
  yield { path };
  const reader = entry.createReader();
  for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
    for (const child of batch) yield* walk(child);
  }
}

/** Not `fetch`, which cannot tell its progress. */
function put(owner, query, file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", url(`${owner}/files/content`, query));
    request.setRequestHeader("Authorization", `Bearer ${key.get()}`);
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onloadend = () =>
      request.status === 200 ? resolve() : reject(failure(request.status, request.responseText));
    signal.onabort = () => request.abort();
    request.send(file);
  });
}

/** Resolves to whether to replace the file, and whether that holds for the rest. */
function ask(path) {
  const box = h("input", { type: "checkbox", name: "all", checked: true });
  const content = [
    h("p", `${shown(path)} is already there.`),
    h("label.choice", box, "Do the same with the rest"),
  ];
  const answer = ({ all }, verb) => ({ replaces: verb === "Replace", all });
  return dialog("Replace files?", content, ["Skip", "Replace"], answer);
}

/** One upload at a time, since each holds one of the browser's few connections. */
let queue = Promise.resolve();

addEventListener("beforeunload", (event) => {
  if (document.querySelector(".upload")) event.preventDefault();
});

function upload(owner, folder, items) {
  const total = items.reduce((sum, { file }) => sum + (file?.size ?? 0), 0);
  const [bar, label] = [h("progress", { max: total || 1, value: 0 }), h("span", "Waiting…")];
  const [stop, topic] = [new AbortController(), `upload ${owner}${folder}`];
  const cancel = button("Cancel", () => stop.abort(), ".quiet");
  const row = h(".toast.upload", label, bar, cancel);
  let [sent, arrived, skipped, choice] = [0, 0, 0, undefined];

  async function send(path, file) {
    const tell = (loaded) => {
      bar.value = sent + loaded;
      fill(label, `${shown(path)} · ${size(sent + loaded)} of ${size(total)}`);
    };
    const query = { path: join(folder, path), size: file.size };
    const write = (overwrite) => put(owner, { ...query, overwrite }, file, tell, stop.signal);
    tell(0);
    try {
      await write(choice?.all && choice.replaces ? "in_place" : "never");
    } catch (error) {
      if (error.code !== "already_exists") throw error;
      if (!choice?.all) choice = await ask(path);
      if (!choice) stop.abort();
      stop.signal.throwIfAborted();
      if (!choice.replaces) return skipped++;
      await write("in_place");
    }
    arrived++;
  }

  async function run() {
    const tally = () => `${counted(arrived, "file")}${skipped ? `, skipped ${skipped}` : ""}`;
    for (const { path, file } of items) {
      try {
        stop.signal.throwIfAborted();
        if (file) await send(path, file);
        else await post(`${owner}/files/make-dir`, { path: join(folder, path) });
        sent += file?.size ?? 0;
      } catch (error) {
        if (stop.signal.aborted) return toast(`cancelled. Uploaded ${tally()}`);
        const reason = shown(`the upload of ${path} failed: ${error.message}`);
        return toast(`${reason}. Uploaded ${tally()}`, { isError: true, topic });
      }
    }
    toast(`uploaded ${tally()}`);
  }

  dismiss(topic);
  document.querySelector("#toasts").append(row);
  queue = queue.then(run).finally(() => row.remove());
}

export function uploader(owner, folder, zone) {
  const start = (items) =>
    items.length ? upload(owner, folder, items) : toast("nothing to upload");
  const plain = (file) => ({ path: file.webkitRelativePath || file.name, file });
  // A browser's picker takes either files or a folder.
  function picker(label, kind) {
    const input = h("input", { type: "file", hidden: true, [kind]: true });
    input.onchange = () => {
      start([...input.files].map(plain));
      input.value = "";
    };
    return [input, button(label, () => input.click())];
  }
  zone.ondragover = () => zone.classList.add("over");
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = async ({ dataTransfer }) => {
    zone.classList.remove("over");
    // They can be taken only before the first await.
    const dropped = [...dataTransfer.items]
      .filter(({ kind }) => kind === "file")
      .map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
    const items = [];
    try {
      for (const one of dropped) {
        if (one instanceof File) items.push(plain(one));
        else for await (const item of walk(one)) items.push(item);
      }
      start(items);
    } catch (error) {
      toast(error.message, { isError: true, topic: `upload ${owner}${folder}` });
    }
  };
  return [picker("Upload", "multiple"), picker("Upload folder", "webkitdirectory")];
}
