// The public API. The key goes in a header and never in a cookie, so no other page can use it.

import { fetchLive } from "./socket.js";

const KEY = "sandbank-key";

export class ApiError extends Error {
  constructor({ code, message, paths }) {
    super(message);
    this.code = code;
    this.paths = paths;
  }
}

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  clear() {
    sessionStorage.removeItem(KEY);
    dispatchEvent(new Event("signedout"));
  },
};

/** A path below `/api/v1`, with each part escaped. */
export const route = (...parts) => parts.map(encodeURIComponent).join("/");

export function url(path, query = {}) {
  const fields = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return `api/v1/${path}${fields.size ? `?${fields}` : ""}`;
}

export function failure(status, text, live) {
  try {
    const reply = JSON.parse(text);
    if (reply.message) return new ApiError(reply);
  } catch {
    // A proxy's page, or no reply at all.
  }
  const silence = `the server cannot be reached${live ? " by WebSocket" : ""}`;
  const message = status ? `the server answered with ${status}` : silence;
  return new ApiError({ code: "unavailable", message });
}

/** A GET whose reply stays open must be `live`, or a few tabs would take all connections. */
export async function request(method, path, { query, json, body, signal, token, live } = {}) {
  const [address, bearer] = [url(path, query), token ?? key.get()];
  const headers = { Authorization: `Bearer ${bearer}` };
  if (json) body = JSON.stringify(json);
  const sent = live
    ? fetchLive(address, bearer, signal)
    : fetch(address, { method, headers, body, signal, cache: "no-store" });
  const reply = await sent.catch((error) => {
    throw signal?.aborted ? error : failure(0, "", live);
  });
  if (reply.ok) return reply;
  if (reply.status === 401 && !token) key.clear();
  throw failure(reply.status, await reply.text());
}

export const get = async (path, options) => (await request("GET", path, options)).json();
export const post = async (path, json = {}) => (await request("POST", path, { json })).json();

/** Yields a stream's lines of JSON in batches. An `error` line, or a stream cut short, throws. */
export async function* lines(path, options) {
  const reply = await request("GET", path, options);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      options?.signal?.throwIfAborted();
      if (done) throw new ApiError({ code: "unavailable", message: "the connection broke" });
      const texts = (rest + value).split("\n");
      rest = texts.pop();
      const batch = texts.map((text) => JSON.parse(text));
      const last = batch.at(-1);
      yield batch;
      if (last?.error) throw new ApiError(last.error);
      if (last?.end || last?.exited) return;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Up to `most` values of `field` in a stream of lines, and whether there were more. */
export async function collect(path, field, most, options) {
  const items = [];
  for await (const batch of lines(path, options)) {
    for (const line of batch) if (line[field]) items.push(line[field]);
    if (items.length > most) return { items: items.slice(0, most), more: true };
  }
  return { items, more: false };
}

/** Up to `most` bytes of a reply, and whether there were more. */
export async function head(path, most, options) {
  const reader = (await request("GET", path, options)).body.getReader();
  const pieces = [];
  for (let size = 0; size <= most;) {
    const { value, done } = await reader.read();
    if (done) return { blob: new Blob(pieces), more: false };
    pieces.push(value);
    size += value.length;
  }
  await reader.cancel();
  return { blob: new Blob(pieces).slice(0, most), more: true };
}

/** Resolves after `ms`, or at once when `signal` aborts. */
export function pause(ms, signal) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, signal?.aborted ? 0 : ms);
    signal?.addEventListener("abort", end);
  });
}
