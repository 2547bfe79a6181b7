// Through a reverse proxy that puts a prefix before every route, and sends every reply in chunks.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { type Server, createServer, request } from "node:http";
import net, { type AddressInfo } from "node:net";
import { PassThrough, pipeline } from "node:stream";
import { test } from "node:test";

import { Sandbox, errors } from "sandbank";

import { all, withBox } from "./support.js";

async function listening(server: Server): Promise<number> {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return (server.address() as AddressInfo).port;
}

/** The proxy has no patience, so it answers a wait for a command with 504, and emits "late". */
function proxied(name: string, body: (box: Sandbox, proxy: Server) => Promise<void>) {
  withBox(name, async ({ id }) => {
    const proxy = createServer(({ method, url = "", headers, socket }, reply) => {
      if (/commands.*wait=true/.test(url))
        return reply.writeHead(504).end(() => proxy.emit("late"));
      const onward = process.env.SANDBANK_URL + url.replace("/prefix", "");
      const sent = request(onward, { method, headers }, (answer) => {
        delete answer.headers["content-length"];
        pipeline(answer, reply.writeHead(answer.statusCode!, answer.headers), () => {});
      });
      reply.req.pipe(sent.on("error", () => socket.destroy()));
    });
    try {
      const url = new URL(`http://127.0.0.1:${await listening(proxy)}/prefix/`);
      await body(await Sandbox.connect(id, { url }), proxy);
    } finally {
      proxy.close().closeAllConnections();
    }
  });
}

proxied("files, output and errors pass", async (box) => {
  const data = randomBytes(6e6);
  await box.files.write("f", data);
  assert.ok(data.equals(Buffer.concat(await all(await box.files.open("f", "rb")))));
  assert.equal((await box.run("cat", { stdin: "hello" })).stdout, "hello");
  await assert.rejects(box.files.read("none"), errors.NotFound);
});

proxied("a wait outlasts the proxy's time limit", async (box, proxy) => {
  const command = await box.start("cat", { stdin: true });
  async function endLate() {
    for (let count = 0; count < 12; count++) await once(proxy, "late");
    await command.closeStdin();
  }
  const [result] = await Promise.all([command.wait(), endLate()]);
  assert.equal(result.exitCode, 0);
});

proxied("an abort after a tracked command has ended leaves its result", async (box, proxy) => {
  await box.update({ track: true });
  const late = new AbortController();
  proxy.on("request", ({ method }) => method === "GET" && late.abort());
  const { stdout, gap } = await box.run("touch made; echo done", { signal: late.signal });
  assert.deepEqual([stdout, gap], ["done\n", "cancelled before its changes were listed"]);
});

proxied("a stream is not spent on a connection that was just closed", async (box, proxy) => {
  await box.files.write("d/f", "x");
  const tar = new PassThrough({ highWaterMark: 1 << 20 });
  await box.files.exportTar("d", tar);
  proxy.closeAllConnections();
  assert.equal((await box.files.importTar("e", tar)).entries, 1);
});

proxied("a reader that fails hangs up", async (box, proxy) => {
  await box.run("printf '\\xff' > f && truncate -s 1G f");
  const [[{ socket }], reader] = await Promise.all([once(proxy, "request"), box.files.open("f")]);
  const closed = new Promise((resolve) => socket.on("close", resolve));
  await assert.rejects(all(reader), errors.Corrupt);
  await closed;
});

void test("a name with several addresses fails with the cause for each", async (context) => {
  const refused = new AggregateError([new Error("one refused"), new Error("two refused")]);
  context.mock.method(net, "connect", () => new net.Socket().destroy(refused));
  await assert.rejects(Sandbox.list({ apiKey: "new" }), /Unavailable: .*one refused, two refused/);
});
