/** The caller's text, bytes and streams. */

import { isUtf8 } from "node:buffer";
import { type Writable, finished } from "node:stream";
import { isAnyArrayBuffer } from "node:util/types";

import { Corrupt, InvalidArgument } from "../errors.js";
import type { Call } from "../http/call.js";
import type { Body } from "../http/request.js";
import { LONE_SURROGATE, asBuffer, bytesOf, textOf } from "../paths.js";

/** `Uint8Array<ArrayBuffer>`, which the web's types ask for, spelt so that TypeScript 5.2 reads it. */
export type Bytes = ReturnType<Uint8Array["slice"]>;

export type Data = string | ArrayBufferView | ArrayBuffer;

/** Text, bytes, a Blob, a web or Node stream, or any iterable of pieces. */
export type Content = Data | Blob | ReadableStream | Iterable<Data> | AsyncIterable<Data>;

/** A web stream or a Node stream. */
export type Destination =
  WritableStream<Uint8Array> | { write(data: Uint8Array): boolean; end(): unknown };

export interface TextOptions {
  /** The default is UTF-8. */
  encoding?: "utf-8" | "utf8" | "utf-16le" | "utf16le" | "latin1" | "latin-1";
  /** What becomes of bytes or characters that the encoding lacks. The default is to throw. */
  errors?: "strict" | "replace" | "surrogateescape";
}

export const TEXT = ["encoding", "errors"] as const;

function codec({ encoding, errors = "strict" }: TextOptions) {
  const name = (encoding ?? "utf-8").toLowerCase().replace("-", "");
  if (name !== "utf8" && name !== "utf16le" && name !== "latin1") {
    throw new InvalidArgument(`encoding must be utf-8, utf-16le or latin1, not ${encoding}`);
  }
  if (!["strict", "replace", name === "utf8" && "surrogateescape"].includes(errors)) {
    throw new InvalidArgument(`errors must be strict, replace or, for UTF-8, surrogateescape`);
  }
  return { name, errors } as const;
}

export function encode(data: Data, options: TextOptions = {}): Uint8Array {
  if (ArrayBuffer.isView(data)) return asBuffer(data);
  if (isAnyArrayBuffer(data)) return new Uint8Array(data);
  if (typeof data !== "string") throw new TypeError(`expected text or bytes, not ${typeof data}`);
  const { name, errors } = codec(options);
  if (errors === "surrogateescape") return bytesOf(data);
  const lacking = name === "latin1" ? /[^\0-\xff]/u : LONE_SURROGATE;
  if (lacking.test(data)) {
    if (errors === "strict") {
      const message = `${name} cannot hold the character at ${data.search(lacking)}`;
      throw new InvalidArgument(`${message}; pass errors: "replace" to write a ? for it`);
    }
    data = data.replace(new RegExp(lacking, "gu"), "?");
  }
  return Buffer.from(data, name);
}

/** Takes pieces in turn. A character that is split between two comes with the second. */
export type Decoder = (data: Uint8Array, isLast: boolean) => string;

export function decoder(options: TextOptions): Decoder {
  const { name, errors } = codec(options);
  if (name === "latin1") return (data) => asBuffer(data).toString("latin1");
  if (errors === "surrogateescape") {
    let held = "";
    return (data, isLast) => {
      const text = textOf(held ? Buffer.concat([bytesOf(held), data]) : data);
      held = isLast ? "" : /[\udc80-\udcff]{0,3}$/u.exec(text)![0];
      return text.slice(0, text.length - held.length);
    };
  }
  let streaming: InstanceType<typeof TextDecoder> | undefined;
  return (data, isLast) => {
    if (isLast && !streaming && name === "utf8" && isUtf8(data)) return asBuffer(data).toString();
    const label = name === "utf8" ? "utf-8" : "utf-16le";
    streaming ??= new TextDecoder(label, { fatal: errors === "strict", ignoreBOM: true });
    try {
      return streaming.decode(data, { stream: !isLast });
    } catch (cause) {
      const remedy = 'read it with encoding: null for bytes, or with errors: "replace"';
      throw new Corrupt(`the file is not ${label} text; ${remedy}`, { cause });
    }
  };
}

type Item = { done?: boolean; value?: unknown };

/** The caller's stream. Close it in any case, as `pipeTo` would. */
export class Source {
  readonly #next: () => Item | Promise<Item>;
  readonly #stop: () => unknown;

  constructor(
    content: Exclude<Content, Data>,
    private readonly text: TextOptions,
  ) {
    if (content instanceof Blob) content = content.stream();
    if (![Symbol.asyncIterator, Symbol.iterator].some((way) => way in Object(content))) {
      throw new TypeError(`expected text, bytes, a stream or an iterable, not ${typeof content}`);
    }
    if ("getReader" in content) {
      const reader = content.getReader();
      [this.#next, this.#stop] = [() => reader.read(), () => reader.cancel()];
      return;
    }
    const node = content as { on?(event: string, on: () => void): void; destroy?(): void };
    // An error before the first read would end the process. That read throws it.
    node.on?.("error", () => {});
    const iterator =
      Symbol.asyncIterator in content
        ? content[Symbol.asyncIterator]()
        : content[Symbol.iterator]();
    this.#next = () => iterator.next();
    this.#stop = () => (node.destroy?.(), iterator.return?.());
  }

  /** @internal */
  async *pieces(call: Call): AsyncGenerator<Uint8Array> {
    for (let item; !(item = await call.race(this.#next())).done;) {
      const piece = encode(item.value as Data, this.text);
      if (piece.length > 0) yield piece;
    }
  }

  /** Does not wait, since a generator ends only once its present step has. */
  close(): void {
    Promise.resolve()
      .then(this.#stop)
      .catch(() => {});
  }
}

/** Gives `use` the bytes of `content` or, if they are not all at hand, its stream. */
export async function withContent<T>(
  content: Content,
  text: TextOptions,
  use: (content: Uint8Array | Source) => Promise<T>,
): Promise<T> {
  if (typeof content === "string" || ArrayBuffer.isView(content) || isAnyArrayBuffer(content)) {
    return use(encode(content, text));
  }
  const source = new Source(content, text);
  return use(source).finally(() => source.close());
}

/** @internal */
export function streamed(call: Call, source: Source): Body {
  return { pieces: () => source.pieces(call), repeatable: false };
}

type Writer = Pick<
  WritableStreamDefaultWriter<Uint8Array>,
  "write" | "close" | "abort" | "releaseLock"
>;

/**
 * Not `Writable.toWeb`, which drops what is written to a stream that is full, hides the stream's
 * error, and ends a duplex only once its other side has been read.
 */
function writerOf(stream: Writable): Writer {
  if (typeof stream?.write !== "function") {
    throw new TypeError(`expected a web or Node stream, not ${typeof stream}`);
  }
  let failure: Error | undefined;
  let settle: (error?: Error | null) => void = () => {};
  const unlisten = finished(stream, { readable: false }, (error) => {
    failure = error ?? new InvalidArgument("the stream has ended");
    settle(error);
  });
  const step = (begin: () => void) =>
    new Promise<void>((resolve, reject) => {
      settle = (error) => (error ? reject(stream.errored ?? error) : resolve());
      if (failure) reject(failure);
      else begin();
    });
  let isAborted = false;
  return {
    write: (data) => step(() => stream.write(data, settle)),
    close: () => step(() => stream.end()),
    abort: (error) => ((isAborted = true), stream.destroy(error as Error), Promise.resolve()),
    // The listener stays for the error that an abort is about to emit.
    releaseLock: () => isAborted || unlisten(),
  };
}

/** @internal Lets `produce` write to the caller's stream. Then closes that, or aborts it. */
export async function writingTo<T>(
  call: Call,
  into: Destination,
  preventClose: boolean | undefined,
  produce: (write: (data: Uint8Array) => Promise<void>) => Promise<T>,
): Promise<T> {
  const writer = into instanceof WritableStream ? into.getWriter() : writerOf(into as Writable);
  try {
    const result = await produce((data) => call.race(writer.write(Buffer.from(data))));
    if (!preventClose) await call.race(writer.close());
    return result;
  } catch (error) {
    writer.abort(error).catch(() => {});
    throw error;
  } finally {
    writer.releaseLock();
  }
}
