/** Archives as one stream, in either direction. */

import { type Call, broken, errorOf, kindOf } from "../http/call.js";
import type { Client } from "../http/client.js";
import { type Operation, wasCutShort } from "../http/operation.js";
import { type Reply, refusal } from "../http/reply.js";
import { AFTER_A_LARGE_BODY, type Body, type Request, bodyOf, get } from "../http/request.js";
import { Retry } from "../http/retry.js";
import type { PaceOptions } from "../options.js";
import type { Wire } from "../wire.js";
import {
  type Content,
  type Destination,
  Source,
  streamed,
  withContent,
  writingTo,
} from "./content.js";
import { type TransferReport, transferReport } from "./types.js";

export interface ArchiveOptions extends PaceOptions {
  compression?: "gzip" | "zstd";
  /** Leave the stream open at the end. */
  preventClose?: boolean;
}

/** @internal */
export function sendArchive<T>(
  client: Client,
  call: Call,
  request: Request,
  body: Body,
): Promise<T> {
  return client.operate(call, { ...request, body, patience: AFTER_A_LARGE_BODY });
}

/** @internal */
export function sendContent<T>(client: Client, call: Call, request: Request, archive: Content) {
  if (typeof archive === "string")
    throw new TypeError("expected an archive's bytes or stream, not text");
  return withContent(archive, {}, (content) => {
    const body = content instanceof Source ? streamed(call, content) : bodyOf(call, content);
    return sendArchive<T>(client, call, request, body);
  });
}

/** @internal */
export class Export {
  received = 0;

  constructor(
    private readonly call: Call,
    private readonly operation: Operation,
    private readonly reply: Reply,
  ) {}

  /** At most `most` bytes, which are good only until the next read. Null at the end. */
  async read(most = Infinity): Promise<Buffer | null> {
    const data = await this.reply.read(Math.min(most, this.call.pieceBytes));
    if (data) await this.call.report((this.received += data.length), null);
    return data;
  }

  /** Returns only if the server vouches for all that it sent. */
  async report(): Promise<TransferReport> {
    while (await this.read());
    for (const retry = Retry.brief(this.call); ;) {
      const status = await this.operation.ended().catch((fault: unknown) => retry.after(fault));
      if (status?.state === "succeeded")
        return transferReport(status.result as Wire["TransferReport"]);
      if (status) throw status.state === "failed" ? refusal(status.error) : broken("it restarted");
    }
  }
}

/** @internal If `repeatable`, `consume` is called again after a broken connection. */
export async function receiveArchive<T>(
  client: Client,
  call: Call,
  route: string,
  repeatable: boolean,
  consume: (tar: Export) => Promise<T>,
): Promise<T> {
  for (const retry = Retry.brief(call); ;) {
    const operation = client.operation(call);
    let tar: Export | undefined;
    try {
      const read = (reply: Reply) => consume((tar = new Export(call, operation, reply)));
      return await client.once(call, get(route), read, operation);
    } catch (fault) {
      const kind = kindOf(fault);
      if (kind !== "final" && kind !== "unreachable") {
        const status = await operation.cancel().catch(() => undefined);
        // The server breaks the connection to say that it failed midway.
        if (kind === "broken" && status?.state === "failed" && !wasCutShort(status.error)) {
          throw refusal(status.error).error;
        }
      }
      if (tar?.received && !repeatable) throw errorOf(fault);
      await retry.after(fault);
    }
  }
}

/** @internal */
export function exportInto(
  client: Client,
  call: Call,
  route: string,
  into: Destination,
  options: ArchiveOptions,
): Promise<TransferReport> {
  return writingTo(call, into, options.preventClose, (write) =>
    receiveArchive(client, call, route, false, async (tar) => {
      for (let data; (data = await tar.read());) await write(data);
      return tar.report();
    }),
  );
}
