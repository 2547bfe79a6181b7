// The actions of tests/support/scenarios.py. Each line of input starts or cancels one, and each line
// of output says how one ended.

import { createReadStream, createWriteStream } from "node:fs";
import { readFile, rename, writeFile } from "node:fs/promises";
import { createInterface } from "node:readline";
import { Writable } from "node:stream";

import { Sandbox, SandbankError } from "sandbank";

async function play({ action, id, url, apiKey, folder, options }, signal) {
  const box = await Sandbox.connect(id, { url, apiKey });
  const { files } = box;
  const [copy, data] = [`${folder}/copy`, await readFile(`${folder}/data`)];
  options = { ...options, signal };
  const actions = {
    upload: () => files.upload(`${folder}/data`, "f", options),
    download: () => files.download("f", copy, options),
    write: () => files.write("f", data, options),
    sleep: () => box.run("sleep 1000", options),
    stream: () => files.write("f", new Blob([data]).stream()),
    read: async () => writeFile(copy, await files.read("f", { encoding: null })),
    open: async () => (await files.open("f", "rb")).pipeTo(Writable.toWeb(createWriteStream(copy))),
    append: () => files.write("f", data, { ...options, append: true }),
    batch: () => files.batch({ f: data }, { append: true }),
    import: () => files.importTar(".", createReadStream(`${folder}/tar`)),
    run: () => box.run(`printf ${data} >> f`),
    start: async () => (await box.start(`printf ${data} >> f`)).wait(),
    cat: async () => writeFile(copy, (await box.run("cat f")).stdoutBytes),
    async shuffle() {
      await files.write("log", ["once"], { append: true });
      await files.rename("log", "f");
      await files.makeDir("gone");
      await files.remove("gone");
      await (await Sandbox.create({ url, apiKey, metadata: { "twin of": id } })).delete();
    },
    async watch() {
      await files.makeDir("/tmp/d");
      const [watch, names] = [await files.watch("/tmp/d"), []];
      await box.run("cd /tmp/d && mkdir {0..29}");
      for await (const { path } of watch) if (names.push(path.split("/").at(-1)) === 30) break;
      await writeFile(copy, names.join(" "));
    },
    async folders() {
      await files.upload(folder, "/tmp/d");
      await files.download("/tmp/d", `${folder}/back`);
      await rename(`${folder}/back/data`, copy);
    },
  };
  await actions[action]();
  return null;
}

let stopper;
for await (const line of createInterface({ input: process.stdin })) {
  const message = JSON.parse(line);
  if (message.cancel) {
    stopper.abort("cancelled");
    continue;
  }
  stopper = new AbortController();
  play(message, stopper.signal)
    .catch((error) => (error instanceof SandbankError ? error.name : (error.stack ?? error)))
    .then((outcome) => console.log(JSON.stringify(outcome)));
}
