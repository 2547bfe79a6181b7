import assert from "node:assert/strict";
import * as fs from "node:fs";
import { dirname } from "node:path";

import { Images, Sandbox, errors } from "sandbank";

import { withBox } from "./support.js";

function fill(folder: string, files: Record<string, string | Buffer>) {
  for (const [path, content] of Object.entries(files)) {
    fs.mkdirSync(dirname(`${folder}/${path}`), { recursive: true });
    fs.writeFileSync(`${folder}/${path}`, content);
  }
}

withBox("a folder is built into a template, less what is ignored", async ({ store }, folder) => {
  const dockerfile =
    "FROM host\r\nARG WHO\r\nCOPY . /app\r\nRUN echo hello $WHO | tee /said\r\nUSER user\r\n";
  const rules = [
    "# a comment",
    "/.*",
    "Dockerfile",
    "**/*.log",
    "docs/",
    "!docs/keep.?d",
    "[a-c]1",
    "x+y",
  ];
  const sent = ["d1", "docs/keep.md", "src/.env", "src/docs/a", "xxy"];
  const ignored = [".env", "a.log", "src/b.log", "docs/a", "b1", "x+y"];
  fill(folder, {
    ...Object.fromEntries([...sent, ...ignored].map((path) => [path, path])),
    Dockerfile: Buffer.from(`\uFEFF${dockerfile}`, "utf16le"),
    ".dockerignore": `\uFEFF${rules.join("\r\n")}`,
  });
  const [images, log] = [new Images(), [] as string[]];
  const options = { args: { WHO: "you" }, onOutput: (text: string) => log.push(text) };
  const image = await images.build(folder, "built", options);
  assert.match(log.splice(0).join(""), /\] RUN echo .*\nhello you\n/);
  await images.build(folder, "built", "Dockerfile", options);
  assert.match(log.join(""), /tee \/said\ncached\n/);
  assert.deepEqual(image.names, ["built"]);

  await using box = await Sandbox.create("built");
  assert.equal(await box.files.read("/said"), "hello you\n");
  assert.equal(
    (await box.run("find * -type f | LC_ALL=C sort | xargs", { cwd: "/app" })).stdout,
    `${sent.join(" ")}\n`,
  );
  const stored = [];
  for (const snapshot of await store.list({ all: true })) {
    stored.push(...(await store.files(snapshot).list("/workspace")).map(({ name }) => name));
  }
  assert.ok(stored.includes("d1") && !stored.includes(".env"));
});

withBox("a failed build names its cause, and leaves its files to look at", async (_, folder) => {
  const images = new Images();
  await assert.rejects(images.build(folder, "bad"), /has no Dockerfile/);
  await assert.rejects(images.build(`${folder}/none`, "bad"), errors.NotFound);
  const dockerfile = "FROM host\nRUN touch /left && false";
  const error = await images.build(folder, "bad", { dockerfile }).catch((error: unknown) => error);
  assert.ok(error instanceof errors.BuildFailed);
  await using box = await Sandbox.create({ snapshot: error.snapshot! });
  assert.ok(await box.files.exists("/left"));

  const stopper = new AbortController();
  const onOutput = (text: string) => text === "begun\n" && stopper.abort();
  const slow = {
    dockerfile: "FROM host\nRUN echo begun; sleep 1000",
    onOutput,
    signal: stopper.signal,
  };
  await assert.rejects(images.build(folder, "bad", slow), { name: "AbortError" });
});
