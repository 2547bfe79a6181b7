// Does the work that each line of input names, and answers with its time and its growth in memory.

import { readFileSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";

import { Sandbox } from "sandbank";

const [id, source, copy] = process.argv.slice(2);
const { files } = await Sandbox.connect(id);
const SMALL = "x".repeat(1024);
await files.write("/tmp/small", SMALL);

let e2b;
const works = {
  upload: () => files.upload(source, "large"),
  download: () => files.download("large", copy),
  "connect e2b": async () => (e2b = await (await import("e2b")).Sandbox.connect(id)),
  read: () => files.read("/tmp/small"),
  "read e2b": () => e2b.files.read("/tmp/small"),
};

const peakMib = () => /VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] / 1024;

for await (const name of createInterface({ input: process.stdin })) {
  writeFileSync("/proc/self/clear_refs", "5");
  const [before, start] = [peakMib(), performance.now()];
  const result = await works[name]();
  const milliseconds = performance.now() - start;
  if (name.startsWith("read") && result !== SMALL) throw new Error(`${name} gave another file`);
  console.log(`${milliseconds} ${peakMib() - before}`);
}
