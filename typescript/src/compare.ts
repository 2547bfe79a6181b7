/** What differs between two states. */

import { SandboxGone } from "./errors.js";
import { type Call, kindOf } from "./http/call.js";
import type { Client } from "./http/client.js";
import { type Reply, refusal } from "./http/reply.js";
import { get, post, query } from "./http/request.js";
import { Retry } from "./http/retry.js";
import { textOf } from "./paths.js";
import { type Change, change } from "./results.js";
import type { Wire } from "./wire.js";

type Compare = Wire["diff_query"];
type Read<T> = (reply: Reply) => Promise<T>;

/** It changes nothing, yet is an operation: that tells a long capture from a dead server. */
async function onOneNode<T>(client: Client, call: Call, route: string, read: Read<T>): Promise<T> {
  for (const retry = Retry.brief(call); ;) {
    const operation = client.operation(call);
    try {
      return await client.once(call, get(route), read, operation);
    } catch (fault) {
      // Only to end the capture; no outcome matters.
      if (!["final", "unreachable"].includes(kindOf(fault)))
        await operation.cancel().catch(() => {});
      await retry.after(fault);
    }
  }
}

async function compare<T>(
  client: Client,
  call: Call,
  route: string,
  request: Compare,
  read: Read<T>,
) {
  try {
    return await onOneNode(client, call, query(route, request), read);
  } catch (error) {
    // In a cluster, the older side may be on another node than the newer.
    if (!(error instanceof SandboxGone && /^sb[0-9a-f]{16}$/.test(request.from ?? ""))) throw error;
    const take = post<Wire["TakeSnapshot"]>(`/sandboxes/${request.from}/snapshots`, {
      automatic: true,
    });
    const { id } = await client.operate<Wire["SnapshotInfo"]>(call, take);
    return onOneNode(client, call, query(route, { ...request, from: id }), read);
  }
}

export function diff(client: Client, call: Call, request: Compare): Promise<Change[]> {
  return compare(client, call, "/diff", request, async (reply) => {
    const changes = [];
    for await (const line of reply.lines<Wire["ChangeLine"]>()) {
      if ("error" in line) throw refusal(line.error);
      if ("end" in line) break;
      changes.push(change(line.change));
    }
    await reply.finish();
    return changes;
  });
}

export function patch(client: Client, call: Call, request: Compare): Promise<string> {
  return compare(client, call, "/patch", request, async (reply) => textOf(await reply.all()));
}
