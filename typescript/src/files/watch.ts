/** Watching files. A broken connection is mended from the cursor, so no event is lost in silence. */

import { Call, broken, checkSeconds } from "../http/call.js";
import type { Client } from "../http/client.js";
import { type Reply, refusal } from "../http/reply.js";
import { get, query } from "../http/request.js";
import { Retry } from "../http/retry.js";
import { type CallOptions, known } from "../options.js";
import { fromWire, optionalFromWire } from "../paths.js";
import type { Wire } from "../wire.js";

export type EventKind = Wire["EventKind"];

export interface FileEvent {
  kind: EventKind;
  path: string;
  /** Where a renamed file came from. */
  oldPath: string | null;
  isDirectory: boolean;
  /** Pass this to a new watch to receive what came after this event. */
  cursor: string;
}

interface Stream {
  reply: Reply;
  lines: AsyncGenerator<Wire["WatchLine"], never>;
  cursor: string;
}

async function arm(reply: Reply): Promise<Stream> {
  const lines = reply.lines<Wire["WatchLine"]>();
  const { value: first } = await lines.next();
  if ("error" in first) throw refusal(first.error);
  if (!("armed" in first)) throw broken("the watch was not armed");
  return { reply, lines, cursor: first.armed.cursor };
}

/** An async iterator of events. It ends when it is closed, or when the watched folder is gone. */
export class Watch implements AsyncIterable<FileEvent> {
  /** Pass this to a new watch to receive all that this one has not yet given. */
  cursor = "";
  readonly #closer = new AbortController();
  readonly #call: Call;
  readonly #client: Client;
  readonly #route: (cursor: string | null | undefined) => string;
  #stream: Stream | undefined;
  /** Outlives a `next` that gave up, so that its event is kept. */
  #coming: Promise<FileEvent> | undefined;

  private constructor(
    client: Client,
    route: (cursor?: string | null) => string,
    options: CallOptions,
  ) {
    [this.#client, this.#route] = [client, route];
    this.#call = Call.of(options, this.#closer.signal);
  }

  /** @internal */
  static async start(
    client: Client,
    root: string,
    request: Wire["watch_query"],
    options: CallOptions,
  ) {
    const route = (cursor?: string | null) => query(`${root}/files/watch`, { ...request, cursor });
    const watch = new Watch(client, route, options);
    watch.#stream = await client.fetch(watch.#call, route(request.cursor), arm);
    // A cursor that was given stays until its replay has been handed out.
    watch.cursor = request.cursor ?? watch.#stream.cursor;
    void watch.#call.until(() => {}, null).catch(() => watch.#hangUp());
    return watch;
  }

  #hangUp(): void {
    this.#stream?.reply.close();
    this.#stream = undefined;
  }

  async #receive(): Promise<FileEvent> {
    for (const retry = Retry.lasting(this.#call); ;) {
      try {
        this.#call.check();
        this.#stream ??= await this.#client.once(this.#call, get(this.#route(this.cursor)), arm);
        retry.renew();
        const { value: line } = await this.#stream.lines.next();
        if ("error" in line) throw refusal(line.error);
        if ("end" in line) this.close();
        if (!("event" in line)) continue;
        const { kind, path, old_path, is_directory: isDirectory, cursor } = line.event;
        return {
          kind,
          path: fromWire(path),
          oldPath: optionalFromWire(old_path),
          isDirectory,
          cursor,
        };
      } catch (fault) {
        this.#hangUp();
        await retry.afterListening(fault);
      }
    }
  }

  /** The next event, or null once the watch has ended. `Timeout` and `signal` leave it usable. */
  async next(options: CallOptions & { timeout?: number | null } = {}): Promise<FileEvent | null> {
    const { timeout = null } = known(options, "timeout");
    checkSeconds(timeout);
    for (;;) {
      const coming = (this.#coming ??= this.#receive());
      const outcome = coming.then(
        (event) => ({ event }),
        (error: unknown) => ({ error }),
      );
      const came = await Call.of(options).race(outcome, timeout);
      if (this.#closer.signal.aborted) return null;
      // Another caller has taken that one.
      if (coming !== this.#coming) continue;
      this.#coming = undefined;
      if ("error" in came) throw came.error;
      this.cursor = came.event.cursor;
      return came.event;
    }
  }

  /** Ends the watch, even while something is waiting on it. */
  close(): void {
    this.#closer.abort();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<FileEvent, void> {
    try {
      for (let event; (event = await this.next());) yield event;
    } finally {
      this.close();
    }
  }

  [Symbol.dispose](): void {
    this.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return Promise.resolve(this.close());
  }
}
