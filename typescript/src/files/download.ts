/**
 * Reading a file. Every request after the first is pinned to the version that was opened, so the
 * bytes before and after a seek or a broken connection belong to the same file.
 */

import { constants } from "node:buffer";

import { LimitExceeded, VersionConflict } from "../errors.js";
import { type Call, broken, errorOf } from "../http/call.js";
import type { Client } from "../http/client.js";
import { type Reply, foreign } from "../http/reply.js";
import { get, query } from "../http/request.js";
import { Retry } from "../http/retry.js";
import type { Wire } from "../wire.js";

type ReadFile = Wire["read_query"];

/** How often a whole read starts over because the file changed. */
const RESTARTS = 3;
/** What is asked for after a seek. It grows while the reading stays sequential. */
const FIRST_WINDOW_BYTES = 128 << 10;

export class Download {
  readonly version: string;
  /** Of the whole file. Null for a generated one (`/proc`). */
  readonly size: number | null;
  readonly mode: number;
  readonly modifiedNs: bigint;
  position: number;
  readonly #end: number;
  #reply: Reply | undefined;
  #replyEnd: number;
  #window = Infinity;

  private constructor(
    private readonly client: Client,
    readonly call: Call,
    private readonly route: string,
    private readonly request: ReadFile,
    reply: Reply,
  ) {
    const header = (name: string) => reply.headers.get(`sandbank-file-${name}`);
    const [version, size] = [header("version"), header("size")];
    if (version === undefined) throw foreign("it names no version");
    this.version = version;
    this.size = size === undefined ? null : Number(size);
    this.mode = Number(header("mode") ?? 0o644);
    this.modifiedNs = BigInt(header("modified") ?? 0);
    this.position = request.offset ?? 0;
    this.#end = Math.min(this.position + (request.length ?? Infinity), this.size ?? Infinity);
    [this.#reply, this.#replyEnd] = [reply, this.#end];
  }

  static open(client: Client, call: Call, root: string, request: ReadFile): Promise<Download> {
    const route = `${root}/files/content`;
    const begin = (reply: Reply) => new Download(client, call, route, request, reply);
    return client.fetch(call, query(route, request), begin);
  }

  /** Gives `use` the open file. Starts over if that changed, unless the caller named a version. */
  static async whole<T>(
    ...[client, call, root, request, use]: [
      ...Parameters<typeof Download.open>,
      (download: Download) => Promise<T>,
    ]
  ): Promise<T> {
    for (let restarts = request.if_version == null ? RESTARTS : 0; ; restarts--) {
      let download;
      try {
        return await use((download = await Download.open(client, call, root, request)));
      } catch (error) {
        if (!(error instanceof VersionConflict && restarts > 0)) throw error;
      } finally {
        download?.close();
      }
    }
  }

  get left(): number | null {
    return this.size === null ? null : Math.max(this.#end - this.position, 0);
  }

  seek(position: number): void {
    if (position === this.position) return;
    this.close();
    [this.position, this.#window] = [position, FIRST_WINDOW_BYTES];
  }

  /** At most `most` bytes, which are good only until the next read. Null at the end. */
  async read(most = this.call.pieceBytes): Promise<Buffer | null> {
    for (let retry: Retry | undefined; ;) {
      try {
        return await this.#tryRead(most);
      } catch (fault) {
        this.close();
        // A generated file is made anew for each request, so its halves would not match.
        if (this.size === null) throw errorOf(fault);
        await (retry ??= Retry.lasting(this.call)).after(fault);
      }
    }
  }

  async #tryRead(most: number): Promise<Buffer | null> {
    this.call.check();
    if (this.#reply && this.position >= this.#replyEnd) {
      await this.#reply.read();
      this.close();
    }
    if (this.position >= this.#end) return null;
    const data = await (this.#reply ??= await this.#requestMore()).read(most);
    if (!data && this.size !== null) throw broken("the file's content ended early");
    this.position += data?.length ?? 0;
    return data;
  }

  #requestMore(): Promise<Reply> {
    const request = { ...this.request, offset: this.position };
    if (this.size !== null) {
      this.#replyEnd = Math.min(this.#end, this.position + this.#window);
      this.#window *= 4;
      request.if_version = this.version;
    }
    if (this.#replyEnd < Infinity) request.length = this.#replyEnd - this.position;
    return this.client.once(this.call, get(query(this.route, request)), (reply) => reply);
  }

  /** Hands `write` all that is left, and says how many bytes that was. */
  async copy(write: (data: Buffer, offset: number) => unknown): Promise<number> {
    const total = this.left;
    let done = 0;
    for (let data; (data = await this.read());) {
      await write(data, done);
      await this.call.report((done += data.length), total);
    }
    if (done === 0) await this.call.report(0, total);
    return done;
  }

  async all(): Promise<Buffer> {
    const total = this.left;
    if (total === null) {
      const pieces: Buffer[] = [];
      await this.copy((data) => pieces.push(Buffer.from(data)));
      return Buffer.concat(pieces);
    }
    if (total > constants.MAX_LENGTH) {
      throw new LimitExceeded(`${total} bytes do not fit in memory; download or open the file`);
    }
    // Not from Node's shared pool, so that `.buffer` is the file and nothing else.
    const whole = Buffer.allocUnsafeSlow(total);
    await this.copy((data, offset) => data.copy(whole, offset));
    return whole;
  }

  close(): void {
    this.#reply?.close();
    this.#reply = undefined;
  }
}
