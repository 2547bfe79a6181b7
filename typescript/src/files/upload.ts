/**
 * Writing a file. Nothing shows in the sandbox before the commit, and any failure aborts.
 *
 * Bytes are kept, or can be read again, until the server confirms them. So a broken connection
 * costs at most the chunk that was under way.
 */

import { Corrupt, OutcomeUnknown, SizeMismatch, Unavailable, VersionConflict } from "../errors.js";
import { type Call, errorOf } from "../http/call.js";
import type { Client } from "../http/client.js";
import { type Pieces, bodyOf, get, post, query, segment, slices } from "../http/request.js";
import { Retry } from "../http/retry.js";
import { fileRequest } from "../options.js";
import type { Path } from "../paths.js";
import type { Wire } from "../wire.js";
import type { CommitOptions } from "./types.js";

export const RESUMABLE_ABOVE_BYTES = 5_000_000;
/** The default chunk of bytes that need no buffer. */
const DIRECT_CHUNK_BYTES = 64 << 20;
/** A slow writer sends its buffer this often, so that its upload does not look abandoned. */
const SEND_INTERVAL_MS = 5000;

export type WriteFile = Omit<Wire["WriteFile"], "modified_ns"> & { modified_ns?: bigint };

/** Bytes that can be sent again. */
export interface Span {
  length: number;
  part(start: number, length: number): Pieces;
}

export function writeRequest(path: Path, options: CommitOptions & { size?: number }) {
  const { mode, overwrite, append, ifVersion, size, checksum, sync } = options;
  const fields = { mode, overwrite, append, if_version: ifVersion, size, checksum, sync };
  return { ...fileRequest(path, options), ...fields } satisfies Wire["WriteFile"];
}

function sizeMismatch(size: number, given: number): SizeMismatch {
  return new SizeMismatch(`the size was given as ${size} bytes, but ${given} came`);
}

export async function writeBytes(
  client: Client,
  call: Call,
  root: string,
  request: WriteFile,
  data: Uint8Array,
): Promise<Wire["FileInfo"]> {
  if (request.size != null && request.size !== data.length) {
    throw sizeMismatch(request.size, data.length);
  }
  if (data.length > RESUMABLE_ABOVE_BYTES) {
    const upload = await Upload.begin(client, call, root, { ...request, size: data.length });
    return upload.commitAfter(() => upload.write(data));
  }
  const route = query(`${root}/files/content`, request);
  return client.operate(call, { method: "PUT", route, body: bodyOf(call, data) });
}

export class Upload {
  #confirmed = 0;
  #buffer: Buffer | undefined;
  #buffered = 0;
  #lastSent = performance.now();

  private constructor(
    private readonly client: Client,
    private readonly call: Call,
    private readonly route: string,
    private readonly size: number | null,
  ) {}

  static async begin(client: Client, call: Call, root: string, request: WriteFile) {
    try {
      const { id } = await client.operate<Wire["UploadInfo"]>(
        call,
        post(`${root}/uploads`, request),
      );
      return new Upload(client, call, `${root}/uploads/${segment(id)}`, request.size ?? null);
    } catch (cause) {
      // An upload that nobody can commit changes nothing, whether it exists or not.
      if (!(cause instanceof OutcomeUnknown)) throw cause;
      throw new Unavailable("the server was lost before the write began", { cause });
    }
  }

  get position(): number {
    return this.#confirmed + this.#buffered;
  }

  async write(data: Uint8Array): Promise<void> {
    this.call.check();
    if (this.position + data.length > (this.size ?? Infinity)) {
      throw sizeMismatch(this.size!, this.position + data.length);
    }
    const chunk = Math.min(this.call.chunkSize ?? RESUMABLE_ABOVE_BYTES, DIRECT_CHUNK_BYTES);
    while (data.length > 0) {
      if (this.#buffered === 0 && data.length >= chunk) return this.#sendBytes(data);
      const now = data.subarray(0, chunk - this.#buffered);
      (this.#buffer ??= Buffer.allocUnsafeSlow(chunk)).set(now, this.#buffered);
      this.#buffered += now.length;
      data = data.subarray(now.length);
      const isDue = performance.now() - this.#lastSent > SEND_INTERVAL_MS;
      if (this.#buffered === chunk || isDue) await this.flush();
    }
  }

  async flush(): Promise<void> {
    const data = this.#buffer?.subarray(0, this.#buffered);
    this.#buffered = 0;
    if (data) await this.#sendBytes(data);
  }

  #sendBytes(data: Uint8Array): Promise<void> {
    const part = (start: number, length: number) =>
      slices(data.subarray(start, start + length), this.call.pieceBytes);
    return this.send({ length: data.length, part });
  }

  /** Sends `span` in chunks, resuming from the server's offset after each break. */
  async send(span: Span): Promise<void> {
    const [start, end] = [this.#confirmed, this.#confirmed + span.length];
    const retry = Retry.lasting(this.call);
    for (let isInStep = true; this.#confirmed < end;) {
      const done = this.#confirmed;
      const length = Math.min(end - done, this.call.chunkSize ?? DIRECT_CHUNK_BYTES);
      const pieces = () => span.part(done - start, length);
      const body = { pieces, repeatable: true, length, done, total: this.size };
      const patch = { method: "PATCH", route: `${this.route}?offset=${done}`, body } as const;
      let offset;
      try {
        const request = isInStep ? patch : get(this.route);
        ({ offset } = await this.client.once<Wire["UploadInfo"]>(this.call, request));
        isInStep = true;
      } catch (fault) {
        // The server's conflict means that a chunk that was held up has arrived after all.
        const isBehind = errorOf(fault) !== fault && errorOf(fault) instanceof VersionConflict;
        await retry.after(fault, isBehind ? "broken" : undefined);
        isInStep = false;
        continue;
      }
      if (!(offset >= done && offset <= end)) {
        throw new Corrupt(`the server holds ${offset} bytes, not ${done}`);
      }
      if (offset > done) retry.renew();
      [this.#confirmed, this.#lastSent] = [offset, performance.now()];
    }
  }

  /** Makes what `fill` writes the file's content, or aborts. */
  commitAfter(fill: () => unknown): Promise<Wire["FileInfo"]> {
    return this.orAbort(async () => {
      await fill();
      if (this.size !== null && this.size !== this.position) {
        throw sizeMismatch(this.size, this.position);
      }
      await this.flush();
      return this.client.operate(this.call, post(`${this.route}/commit?size=${this.#confirmed}`));
    });
  }

  async orAbort<T>(step: () => Promise<T>): Promise<T> {
    try {
      return await step();
    } catch (error) {
      await this.abort();
      throw error;
    }
  }

  /** Discards the bytes, and returns when the server has. If it cannot be told, they expire. */
  async abort(): Promise<void> {
    const request = { method: "DELETE", route: this.route } as const;
    await this.client.fetch(this.call.forCleanup(), request).catch(() => {});
  }
}
