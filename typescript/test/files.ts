import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { PassThrough, Readable, Writable } from "node:stream";

import { errors } from "sandbank";

import { all, withBox } from "./support.js";

withBox("every kind of content is written, and read back", async ({ files }) => {
  const bytes = Buffer.from("\uFEFFgrüß\r\n");
  const kinds = [
    bytes.toString(),
    bytes,
    new Uint8Array(bytes).buffer,
    new Blob([bytes]),
    new Blob([bytes]).stream(),
    Readable.from([bytes]),
    [bytes.subarray(0, 6), "", bytes.subarray(6)],
  ];
  for (const content of kinds) {
    assert.equal((await files.write("a/b", content)).size, bytes.length);
    assert.equal(await files.read("a/b"), bytes.toString());
  }
  assert.deepEqual(
    await files.read("a/b", { encoding: null, offset: 3, length: 2 }),
    Buffer.from("gr"),
  );
  assert.equal(await files.read("a/b", { offset: 99 }), "");
  assert.equal((await files.write("empty", "")).size, 0);
  assert.match(await files.read("/proc/version"), /^Linux/);
});

withBox("text is never changed in silence", async ({ files }) => {
  await files.write("f", "é", { encoding: "latin1" });
  await assert.rejects(files.read("f"), /encoding: null/);
  assert.equal(await files.read("f", { errors: "replace" }), "\uFFFD");
  assert.equal(await files.read("f", { encoding: "latin1" }), "é");
  await assert.rejects(files.write("f", "€", { encoding: "latin1" }), errors.InvalidArgument);
  await assert.rejects(files.write("f", "\ud83d"), errors.InvalidArgument);
  for (let seed = 0; seed < 30; seed++) {
    const bytes = Buffer.concat([
      createHash("sha512").update(`${seed}`).digest(),
      Buffer.from("𐂀é"),
    ]);
    await files.write("f", bytes);
    const text = await files.read("f", { errors: "surrogateescape" });
    const pieces = await all(await files.open("f", { errors: "surrogateescape", chunkSize: 3 }));
    assert.equal(pieces.join(""), text);
    await files.write("g", text, { errors: "surrogateescape" });
    assert.deepEqual(await files.read("g", { encoding: null }), bytes);
  }
});

withBox("names of any bytes round-trip", async ({ files }) => {
  const names = ["a b+c&d=%41#?", "line\nbreak", "stray\udcff", "𐂀"];
  await files.batch(names.map((name) => [name, "x"] as const));
  assert.deepEqual(
    (await files.list()).map((info) => info.name),
    names,
  );
  for (const name of names) assert.equal(await files.read(name), "x");
  assert.ok(await files.exists(Buffer.from("stray\xff", "latin1")));
  await assert.rejects(files.stat("a\0ff"), errors.InvalidPath);
});

withBox("the small calls", async ({ files }) => {
  assert.equal((await files.makeDir("d/e", { mode: 0o700 })).mode, 0o700);
  const written = await files.write("d/f", "x", { mode: 0o600 });
  assert.equal(JSON.parse(JSON.stringify(written)).path, "/workspace/d/f");
  assert.equal(Number(written.modifiedNs / 1_000_000n), written.modified.getTime());
  const fingerprint = await files.fingerprint("d");
  assert.equal((await files.symlink("link", "d/f")).symlinkTarget, "d/f");
  assert.equal(await files.realPath("link"), "/workspace/d/f");
  assert.equal((await files.stat("link", { followSymlinks: true })).kind, "file");
  assert.equal((await files.chmod("link", 0o644)).mode, 0o644);
  assert.notEqual(await files.fingerprint("d"), fingerprint);
  assert.equal((await files.chown("d/f", { owner: "root", user: "root" })).uid, 0);
  assert.equal((await files.rename("d/f", "d/g")).name, "g");
  assert.equal((await files.list({ depth: 2 })).length, 4);
  await files.remove("d", { recursive: true });
  await files.remove("d", { missingOk: true });
  assert.equal(await files.exists("d"), false);
});

withBox("errors are typed, and unknown options are refused by name", async ({ files }) => {
  const { version } = await files.write("f", "one");
  await assert.rejects(files.read("none"), { name: "NotFound", code: "not_found" });
  await assert.rejects(files.read("/etc/passwd", { roots: ["/workspace"] }), errors.OutsideRoots);
  await assert.rejects(files.write("/etc/f", randomBytes(4e6)), errors.PermissionDenied);
  await assert.rejects(files.write("f", "", { ifVersion: "old" }), { currentVersion: version });
  await assert.rejects(files.write("f", ["ab"], { size: 3 }), errors.SizeMismatch);
  await assert.rejects(
    files.write("f", "", { checksum: `sha256:${"0".repeat(64)}` }),
    errors.Corrupt,
  );
  await assert.rejects(files.batch({ g: "", "f/h": "" }), { completed: 1 });
  await assert.rejects(files.write("f", fs.createReadStream("/none")), { code: "ENOENT" });
  // @ts-expect-error Python's spelling.
  await assert.rejects(files.write("f", "", { if_version: "old" }), /if_version/);
  await assert.rejects(files.read("f", { roots: "/workspace" }), /takes a list/);
  assert.equal(await files.read("f"), "one");
});

withBox("a failing or stalled source writes nothing", async ({ files }) => {
  const [failure, stopper] = [new Error("mine"), new AbortController()];
  async function* failing() {
    yield randomBytes(6e6);
    throw failure;
  }
  await assert.rejects(files.write("f", failing()), failure);
  let isCancelled = false;
  const source = { pull: () => stopper.abort(), cancel: () => void (isCancelled = true) };
  const stalled = new ReadableStream(source, { highWaterMark: 0 });
  await assert.rejects(files.write("f", stalled, { signal: stopper.signal }), {
    name: "AbortError",
  });
  await assert.rejects(files.write("f", "x", { signal: stopper.signal }), { name: "AbortError" });
  await assert.rejects(files.write("f", "x", { progress: () => Promise.reject(failure) }), failure);
  assert.deepEqual([await files.list(), isCancelled], [[], true]);
});

withBox("open files are web streams, and commit only at a close", async ({ files }) => {
  const data = randomBytes(6e6);
  await new Blob([data]).stream().pipeTo(await files.open("f", "wb"));
  await (await files.open("f", "rb")).pipeTo(await files.open("g", "xb"));
  await using reader = await files.open("g", "rb");
  assert.ok(data.subarray(0, 9).equals(await reader.read(9)));
  await reader.seek(-5e6, 2);
  assert.ok(data.subarray(1e6).equals(await reader.read()));
  await files.write("g", "changed");
  await reader.seek(0);
  await assert.rejects(reader.read(1), errors.VersionConflict);

  const writer = await files.open("g", "a");
  await Promise.all([writer.write(" and"), writer.write(" more"), writer.flush()]);
  assert.equal(await files.read("g"), "changed");
  await writer.close();
  assert.equal(writer.info?.size, 16);
  {
    await using unfinished = await files.open("g", "w");
    await unfinished.write("half");
  }
  assert.equal(await (await files.open("g")).read(), "changed and more");
});

withBox("a local file keeps its mode and time, and reports progress", async ({ files }, folder) => {
  for (const size of [0, 1000, 6e6]) {
    const [data, steps] = [randomBytes(size), [] as unknown[]];
    const progress = (...step: unknown[]) => steps.push(step);
    fs.writeFileSync(`${folder}/f`, data, { mode: 0o751 });
    execSync("touch -d @1700000000.123456789 f", { cwd: folder });
    await files.upload(`${folder}/f`, `${size}`, { progress });
    assert.deepEqual(steps.splice(0).at(-1), [size, size]);
    assert.equal((await files.stat(`${size}`)).modifiedNs, 1700000000123456789n);
    const report = await files.download(`${size}`, `${folder}/new/g`, { progress });
    const { mode, mtimeNs } = fs.statSync(`${folder}/new/g`, { bigint: true });
    assert.deepEqual([report.bytes, steps.at(-1)], [size, [size, size]]);
    assert.deepEqual([mode, mtimeNs / 1000n], [0o100751n, 1700000000123456n]);
    assert.ok(data.equals(fs.readFileSync(`${folder}/new/g`)));
  }
  await assert.rejects(files.upload(`${folder}/none`, "f"), errors.NotFound);
  await assert.rejects(files.download("0", folder), errors.IsADirectory);
  const progress = () => fs.appendFileSync(`${folder}/f`, "x");
  await assert.rejects(files.upload(`${folder}/f`, "f", { progress }), errors.VersionConflict);
});

const TREE = `mkdir -p t/empty t/locked t/$(printf 'n%.0s' {1..200}) && cd t
  echo a > a && ln a hard && ln -s /nowhere/$(printf 'l%.0s' {1..200}) link && echo b > $'stray\\xff'
  echo c > "$(echo nn*)/deep" && echo d > locked/d && chmod 555 locked && chmod 751 a && echo x > x.log
  truncate -s 3M sparse && echo e >> sparse && truncate -s 9M sparse && head -c 3M /dev/urandom > large`;
const DESCRIBE = `find . -mindepth 1 -printf '%p %y %m %n %Ts %l\\n' | sed '/ d /s/ [0-9]* \\([0-9]*\\) $/ \\1/' | sort
  find . -type f -exec md5sum {} + | sort`;
const bash = (script: string, cwd: string) => execSync(script, { cwd, shell: "bash" }).toString();

withBox("a folder goes up and comes back the same", async (box, folder) => {
  bash(TREE, folder);
  const up = await box.files.upload(`${folder}/t`, "t", { exclude: ["\uFEFF*.log\r\n"] });
  assert.deepEqual(up.skipped, [{ path: "x.log", reason: "excluded" }]);
  fs.rmSync(`${folder}/t/x.log`);
  await box.run("fallocate --dig-holes t/sparse && touch -r t/large t/sparse");
  bash("touch -r t/large t/sparse", folder);
  const wanted = bash(DESCRIBE, `${folder}/t`);
  // The second merges into the first.
  for (const files of [box.files, box.store.files(await box.snapshot())]) {
    const down = await files.download("t", `${folder}/new/back`);
    assert.deepEqual([down.entries, down.bytes], [up.entries, up.bytes]);
    assert.equal(bash(DESCRIBE, `${folder}/new/back`), wanted);
  }
  assert.ok(fs.statSync(`${folder}/new/back/sparse`).blocks < 1000);
  await assert.rejects(box.files.upload(folder, "t", { append: true }), /append/);
});

withBox("a folder that cannot be merged changes nothing", async (box, folder) => {
  await box.run("mkdir -p d/z && echo new | tee d/a d/b d/z/f");
  bash("mkdir outside local && echo old > local/a && ln -s ../outside local/z", folder);
  const contents = () => bash("find . | sort; cat local/a", folder);
  const before = contents();
  await assert.rejects(box.files.download("d", `${folder}/local`), errors.UnsafeArchive);
  await assert.rejects(box.files.download("d", `${folder}/local/a`), errors.NotADirectory);
  assert.equal(contents(), before);
  const files = box.store.files(await box.snapshot());
  const report = await files.download("d", `${folder}/local`, { exclude: ["z/"] });
  assert.deepEqual([report.entries, report.skipped], [2, [{ path: "z", reason: "excluded" }]]);
});

withBox("archives stream out and in", async ({ files }, folder) => {
  await files.batch({ "d/a": "a", "d/b.log": "b" });
  const { readable, writable } = new TransformStream<Uint8Array>();
  const options = { exclude: ["*.log"], compression: "gzip" } as const;
  await Promise.all([files.exportTar("d", writable, options), files.importTar("e", readable)]);
  assert.deepEqual(
    (await files.list("e")).map((info) => info.name),
    ["a"],
  );
  await files.exportTar("d", fs.createWriteStream(`${folder}/tar`));
  assert.equal((await files.importTar("f", fs.readFileSync(`${folder}/tar`))).entries, 2);
  await assert.rejects(files.importTar("g", randomBytes(2000)), errors.Corrupt);
});

withBox("an export is whole in any Node stream, or has that stream's error", async ({ files }) => {
  await files.write("d/a", "a");
  const unread = new PassThrough({ highWaterMark: 1 << 20 });
  await files.exportTar("d", unread);
  const tar = unread.read() as Buffer;

  // It is full from the start, and gets room only when the export writes.
  const full = new PassThrough({ highWaterMark: 1 });
  full.write("x");
  let reading: Promise<Buffer[]> | undefined;
  const progress = () => void setImmediate(() => (reading ??= all(full)));
  await files.exportTar("d", full, { progress, preventClose: true });
  await files.exportTar("d", full);
  assert.deepEqual(Buffer.concat(await reading!), Buffer.concat([Buffer.from("x"), tar, tar]));

  await assert.rejects(files.exportTar("d", fs.createWriteStream("/no/ne")), { code: "ENOENT" });
  await assert.rejects(files.exportTar("d", unread), /has ended/);
  const closing: Writable = new Writable({ write: () => void closing.destroy() });
  await assert.rejects(files.exportTar("d", closing), { code: "ERR_STREAM_PREMATURE_CLOSE" });
  const unused = new PassThrough();
  await assert.rejects(files.exportTar("none", unused), errors.NotFound);
  assert.ok(unused.destroyed);
});

withBox("a folder downloads through the link that names its target", async ({ files }, folder) => {
  await files.write("d/a", "a");
  bash("mkdir real && ln -s real link", folder);
  await files.download("d", `${folder}/link/`);
  assert.deepEqual(fs.readdirSync(`${folder}/real`), ["a"]);
});

withBox("as if on Windows, a download makes no link or device", async ({ files }, folder) => {
  await files.batch({ "d/console.log": "a" });
  await files.symlink("d/link", "/tmp");
  Object.defineProperty(process, "platform", { value: "win32" });
  try {
    const { skipped } = await files.download("d", folder);
    assert.deepEqual(skipped, [{ path: "link", reason: "a symlink" }]);
    for (const [at, name] of ["..\\up", "a:b", "NUL", "com1.txt", ".. ", "a."].entries()) {
      await files.write(`${at}/${name}`, "");
      await assert.rejects(files.download(`${at}`, folder), /on Windows/);
    }
  } finally {
    Object.defineProperty(process, "platform", { value: "linux" });
  }
  assert.deepEqual(fs.readdirSync(folder), ["console.log"]);
});

withBox("a watch loses no event to a timeout, and ends when it is closed", async ({ files }) => {
  await using watch = await files.watch();
  await assert.rejects(watch.next({ timeout: 0.01 }), errors.Timeout);
  await files.makeDir("one");
  await files.makeDir("two");
  assert.equal((await watch.next())?.path, "/workspace/one");
  using later = await files.watch({ cursor: watch.cursor });
  assert.deepEqual(await later.next(), await watch.next());
  const rest = all(watch);
  watch.close();
  assert.deepEqual(await rest, []);
});

withBox("what cannot be carried is named", async (box, folder) => {
  fs.writeFileSync(`${folder}/tool`, "");
  fs.chmodSync(`${folder}/tool`, 0o4755);
  const { skipped } = await box.files.upload(folder, "up");
  assert.deepEqual(skipped, [{ path: "tool", reason: "its setuid and setgid bits" }]);
  await box.run("truncate -s 513M huge");
  await assert.rejects(box.files.read("huge"), errors.LimitExceeded);
});
