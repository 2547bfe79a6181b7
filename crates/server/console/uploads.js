// Uploads, from a drop or a picker. They go on when the user leaves the folder.

import { failure, key, post, url } from "./api.js";
import { button, dialog, fill, h, problem, toast } from "./dom.js";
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

const progress = h(".uploads");

async function upload(owner, folder, items) {
  const total = items.reduce((sum, { file }) => sum + (file?.size ?? 0), 0);
  const [bar, label, stop] = [
    h("progress", { max: total || 1, value: 0 }),
    h("span"),
    new AbortController(),
  ];
  const row = h(
    ".upload",
    label,
    bar,
    button("Cancel", () => stop.abort(), ".quiet"),
  );
  progress.append(row);
  let [sent, count, overwrite] = [0, 0, "never"];

  async function send(path, file) {
    const tell = (loaded) => {
      bar.value = sent + loaded;
      fill(label, `${shown(path)} · ${size(sent + loaded)} of ${size(total)}`);
    };
    tell(0);
    try {
      await put(
        owner,
        { path: join(folder, path), size: file.size, overwrite },
        file,
        tell,
        stop.signal,
      );
    } catch (error) {
      if (error.code !== "already_exists" || overwrite !== "never") throw error;
      const question = h(
        "p",
        `${shown(path)} is already there. Replace it, and any others that are?`,
      );
      overwrite = await dialog("Replace files?", question, "Replace", () => "in_place");
      if (!overwrite) stop.abort();
      stop.signal.throwIfAborted();
      return send(path, file);
    }
    [sent, count] = [sent + file.size, count + 1];
  }

  try {
    for (const { path, file } of items) {
      stop.signal.throwIfAborted();
      await (file
        ? send(path, file)
        : post(`${owner}/files/make-dir`, { path: join(folder, path) }));
    }
    toast(`uploaded ${counted(count, "file")}`);
  } catch (error) {
    const message = `${stop.signal.aborted ? "cancelled" : error.message}; ${counted(count, "file")} arrived`;
    return fill(
      row,
      problem({ message }),
      button("Dismiss", () => row.remove(), ".quiet"),
    );
  }
  row.remove();
}

export function uploader(owner, folder, zone) {
  const start = (items) => items.length && upload(owner, folder, items);
  const plain = (file) => ({ path: file.name, file });
  const input = h("input", { type: "file", multiple: true, hidden: true });
  input.onchange = () => {
    start([...input.files].map(plain));
    input.value = "";
  };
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
      toast(error.message, { isError: true });
    }
  };
  return { pick: [input, button("Upload", () => input.click())], progress };
}
