/**
 * A command's output. A broken connection is mended from the offset, so no byte comes twice, and
 * any that are lost are counted.
 */

import type { Bytes } from "../files/content.js";
import { type Call, broken } from "../http/call.js";
import type { Client } from "../http/client.js";
import { type Reply, parseJson, refusal } from "../http/reply.js";
import { get } from "../http/request.js";
import { Retry } from "../http/retry.js";
import type { Wire } from "../wire.js";

export type OutputKind = "stdout" | "stderr";
export type Piece =
  { kind: OutputKind; data: Bytes } | { dropped: number } | { exit: Wire["Exit"] };

type Kind = Wire["CommandFrame"]["kind"];

const HEADER_BYTES = 5;
const KINDS: Record<Kind, OutputKind | "event"> = { 1: "stdout", 2: "stderr", 3: "event" };

/** Gives nothing for a keep-alive, and for what a newer server has added. */
async function readFrame(
  reply: Reply,
): Promise<Piece | { started: Wire["CommandInfo"] } | undefined> {
  const header = await reply.exactly(HEADER_BYTES);
  const kind = KINDS[header.readUInt8() as Kind];
  const data = await reply.exactly(header.readUInt32BE(1));
  if (kind !== "event") return kind && { kind, data };
  const event = parseJson<Wire["CommandEvent"]>(data.toString());
  if ("error" in event) throw refusal(event.error);
  if ("dropped" in event) return { dropped: event.dropped.bytes };
  if ("exited" in event) return { exit: event.exited };
  return "started" in event ? event : undefined;
}

/** @internal */
export async function readStart(reply: Reply): Promise<Wire["CommandInfo"]> {
  const first = await readFrame(reply);
  if (first && "started" in first) return first.started;
  throw broken("the output did not begin with the command's start");
}

/** @internal The output from `offset` on, with the exit last. It takes over `reply`, if one is open. */
export async function* follow(
  client: Client,
  call: Call,
  route: string,
  offset: number,
  reply?: Reply,
): AsyncGenerator<Piece, void> {
  try {
    for (const retry = Retry.lasting(call); ;) {
      let piece;
      try {
        call.check();
        reply ??= await client.once(call, get(`${route}/output?offset=${offset}`), (open) => open);
        piece = await readFrame(reply);
        retry.renew();
      } catch (fault) {
        reply?.close();
        reply = undefined;
        await retry.afterListening(fault);
      }
      if (!piece || "started" in piece) continue;
      if ("exit" in piece) {
        await reply?.finish();
        yield piece;
        return;
      }
      offset += "data" in piece ? piece.data.length : piece.dropped;
      yield piece;
    }
  } finally {
    reply?.close();
  }
}
