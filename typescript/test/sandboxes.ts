import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { inspect } from "node:util";

import {
  AzureBlobMount,
  BoxMount,
  GCSMount,
  Images,
  Network,
  R2Mount,
  S3Mount,
  Sandbox,
  Secret,
  Service,
  Store,
  Volume,
  VolumeMount,
  errors,
} from "sandbank";

import { all, withBox } from "./support.js";

void test("a sandbox has its settings, and goes with its block", async () => {
  {
    await using box = await Sandbox.create("host", {
      name: "mine",
      memory: "1 GiB",
      onTimeout: "stop",
    });
    assert.equal((await Sandbox.connect("mine")).id, box.id);
    const info = await box.update({ autoResume: true, env: { A: "b" }, metadata: { c: "d" } });
    assert.deepEqual([info.memory, info.onTimeout, info.autoResume], [2 ** 30, "stop", true]);
    assert.deepEqual(
      (await Sandbox.list()).find(({ id }) => id === box.id),
      info,
    );
    assert.ok((await box.setTimeout(100)).expires! > new Date());
    assert.equal((await box.setTimeout(null)).expires, null);
    const states = [await box.pause(), await box.stop(), await box.resume()];
    assert.deepEqual(
      states.map(({ state }) => state),
      ["paused", "stopped", "running"],
    );
    assert.equal((await box.metrics()).at(-1)?.memoryTotal, 2 ** 30);
    const ids = [await box.addGroup("team"), await box.addUser("ann", { groups: ["team"] })];
    assert.equal((await box.run("echo $A $(id -u)", { user: "ann" })).stdout, `b ${ids[1]}\n`);
  }
  await assert.rejects(Sandbox.connect("mine"), errors.SandboxGone);
  await assert.rejects(Sandbox.create({ memory: "lots" }), /not a size/);
  await assert.rejects(Sandbox.create({ manifest: "a.toml" } as object), errors.Unsupported);
  await assert.rejects(Sandbox.list({ apiKey: "wrong" }), errors.Unauthorized);
  await assert.rejects(Sandbox.list({ apiKey: "a\r\nb: c" }), errors.InvalidArgument);
  await assert.rejects(Sandbox.list({ url: "localhost:80" }), errors.InvalidArgument);
});

void test("steps are logged, undone and merged", async () => {
  await using box = await Sandbox.create({ track: true });
  await box.files.write("a", "one\n");
  const clean = await box.snapshot("clean");
  const result = await box.run("echo two > a");
  const change = { path: "/workspace/a", kind: "modified", fileKind: "file", noise: null };
  assert.deepEqual([result.changes, await box.diff(clean)], [[change], [change]]);
  assert.match(await box.patch(result.before!, result.after), /-one\n\+two/);
  await box.files.write("b", "later");
  assert.equal((await box.undo(result)).changed, 1);
  assert.deepEqual([await box.files.read("a"), await box.files.read("b")], ["one\n", "later"]);
  const log = await box.log("a");
  assert.deepEqual(
    log.map(({ kind }) => kind),
    ["file", "command", "undo"],
  );
  assert.deepEqual([log[1].command?.command, log[2].undid], ["echo two > a", result.step]);
  assert.deepEqual(await box.log({ path: "a", limit: 1, olderThan: log[2] }), [log[1]]);

  await using fork = await box.fork();
  await fork.files.batch({ a: "theirs\n", c: "new" });
  await box.files.write("a", "ours\n");
  assert.equal((await fork.diff(box)).length, 2);
  await assert.rejects(box.merge(fork), { name: "Conflict", paths: ["/workspace/a"] });
  assert.deepEqual((await box.merge(fork, { onConflict: "theirs" })).conflicts, ["/workspace/a"]);
  await box.undo({ paths: ["c"] });
  assert.deepEqual([await box.files.read("a"), await box.files.exists("c")], ["theirs\n", false]);
  await box.restore("clean", ["a"], { stopProcesses: true });
  assert.equal(await box.files.read("a"), "one\n");
});

withBox("steps come a page at a time", async (box) => {
  await Promise.all(Array.from({ length: 101 }, () => box.run(["true"])));
  const ids = (await box.log()).map(({ id }) => id);
  assert.deepEqual(
    [ids.length, (await all(box.steps())).map(({ id }) => id)],
    [101, ids.reverse()],
  );
});

withBox("the store keeps snapshots without a sandbox", async (box, folder) => {
  const store = new Store();
  const { after } = await box.run("echo kept > f", { track: true });
  const named = await store.name(after!, "kept");
  assert.deepEqual(await store.get("kept"), named);
  assert.ok((await store.list()).some(({ id }) => id === named.id));
  await store.exportTar(named, fs.createWriteStream(`${folder}/tar`));
  const imported = await store.importTar(fs.createReadStream(`${folder}/tar`));
  await using second = await Sandbox.create({ snapshot: imported });
  assert.equal(await second.files.read("f"), await store.files("kept").read("f"));
  await store.delete(named);
  await assert.rejects(store.files(named).exists("f"), errors.NotFound);
  assert.ok((await store.df()).sandboxes.some(({ id }) => id === box.id));
  assert.ok((await box.purge()).snapshotsRemoved > 0);
  assert.ok((await store.gc()).bytesKept > 0 && (await store.verify()).ok);
});

void test("services, ports, network rules and secrets", async () => {
  const secret = new Secret("hush-hush", { hosts: ["api.example.com"] });
  assert.doesNotMatch(inspect(secret) + JSON.stringify(secret), /hush/);
  await using box = await Sandbox.create({
    services: { web: new Service("python3 -m http.server 8000", { ready: 8000 }) },
    network: new Network({ allow: ["api.example.com"] }),
    secrets: { KEY: secret },
  });
  assert.equal((await box.services()).web.state, "ready");
  assert.equal((await box.snapshot("web")).services.web.ready, 8000);
  assert.match(await box.url(8000, "/é?a=b#c"), /\/%C3%A9\?a=b&sandbank-token=[^#]+#c$/);
  assert.equal((await box.port(8000, { public: true })).public, true);
  assert.equal((await box.run("printf $KEY")).stdout, (await box.info()).secrets.KEY.placeholder);
  assert.deepEqual((await box.update({ secrets: { KEY: null } })).secrets, {});
  assert.deepEqual((await box.network()).allow, ["api.example.com"]);
  assert.equal((await box.setNetwork(false)).enabled, false);
  const { pid } = (await box.services()).web;
  assert.notEqual((await box.restartService("web")).pid, pid);
  await assert.rejects(box.setNetwork({ alow: [] } as object), /alow/);
  await assert.rejects(
    Sandbox.create({ services: { bad: { command: "exit 1", ready: 1 } } }),
    errors.ServiceFailed,
  );
});

void test("a volume outlives its sandboxes", async () => {
  const volume = await Volume.create("shared", { metadata: { a: "b" } });
  await volume.files.write("f", "x");
  {
    await using box = await Sandbox.create({
      volumes: { "/v": new VolumeMount(volume, { readOnly: true }) },
    });
    assert.equal(await box.files.read("/v/f"), "x");
    await assert.rejects(box.files.remove("/v/f"), errors.ReadOnly);
    await box.stop();
    assert.equal((await box.setVolumes({ "/w": "shared" })).volumes["/w"].readOnly, false);
  }
  assert.deepEqual(await Volume.list(), [await (await Volume.connect("shared")).info()]);
  await volume.delete();
});

withBox("a bucket is mounted, and no mount prints its keys", async (box) => {
  const { BUCKET, BUCKET_URL: endpointUrl, BUCKET_KEY, BUCKET_SECRET } = process.env;
  const keys = { accessKeyId: BUCKET_KEY, secretAccessKey: BUCKET_SECRET };
  const mount = new S3Mount(BUCKET, { prefix: "ts", endpointUrl, ...keys, readOnly: false });
  assert.equal((await box.mount("/mnt/b", mount)).url, `s3://${BUCKET}/ts`);
  await box.files.write("/mnt/b/f", "x");
  await box.flush();
  assert.equal((await box.mounts())[0].pendingCount, 0);
  await box.unmount("/mnt/b");
  const r2 = new R2Mount(BUCKET, { prefix: "ts", customDomain: endpointUrl, ...keys });
  await using other = await Sandbox.create({ mounts: { "/mnt/b": r2 } });
  assert.equal(await other.files.read("/mnt/b/f"), "x");
  // The server names the profile only once it has understood the other fields.
  const [profile, key] = ["missing", BUCKET_SECRET];
  const others = [
    new GCSMount("b", { profile, serviceAccountCredentials: key }),
    new AzureBlobMount("account", "container", { profile, accountKey: key }),
    new BoxMount("path", { profile, accessToken: key }),
  ];
  for (const one of others) await assert.rejects(box.mount("/mnt/b", one), /profile/);
  assert.ok(!inspect([mount, r2, ...others]).includes(key!));
});

void test("images are imported, pulled and removed", async () => {
  const images = new Images();
  const [image] = await images.importArchive(process.env.IMAGE_ARCHIVE!, { name: "mine:1" });
  const steps: number[] = [];
  const pulled = await images.pull(process.env.IMAGE_NAME!, {
    progress: (done) => steps.push(done),
  });
  assert.ok(steps.at(-1)! > 0);
  assert.ok((await images.list()).some(({ id }) => id === pulled.id));
  await images.remove(image.id);
  assert.ok((await images.list()).every(({ id }) => id !== image.id));
});
