// These tests run from tests/typescript, against the installed tarball and a server of their own.

import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { test } from "node:test";

import { Sandbox } from "sandbank";

/** A test with a sandbox and a local folder. */
export function withBox(name: string, body: (box: Sandbox, folder: string) => Promise<void>) {
  void test(name, async (context) => {
    const folder = await mkdtemp(`${tmpdir()}/sandbank-`);
    context.after(() => rm(folder, { recursive: true }));
    await using box = await Sandbox.create();
    await body(box, folder);
  });
}

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const found = [];
  for await (const item of items) found.push(item);
  return found;
}
