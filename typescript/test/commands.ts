import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { getEventListeners } from "node:events";

import { errors } from "sandbank";

import { all, withBox } from "./support.js";

withBox("a command gives its output and its exit", async (box) => {
  const seen: string[] = [];
  const options = { cwd: "/tmp", env: { A: "é" }, onStdout: (text: string) => seen.push(text) };
  const result = await box.run("echo $A $PWD; printf '\\xff' >&2; exit 3", options);
  assert.deepEqual([result.exitCode, result.stdout, result.stderr], [3, "é /tmp\n", "\uFFFD"]);
  assert.deepEqual([seen.join(""), [...result.stderrBytes]], [result.stdout, [255]]);
  assert.equal((await box.run(["echo", "$A; b"])).stdout, "$A; b\n");
  assert.equal((await box.run("stty size", { pty: [100, 30] })).stdout, "30 100\r\n");
  const cut = await box.run("echo 123456", { maxOutput: 2 });
  assert.deepEqual([cut.stdout, cut.dropped, cut.truncated], ["12", 5, true]);
  await assert.rejects(box.run(["none"]), errors.NotFound);
  await assert.rejects(box.run("true", { timeout: NaN }), /timeout/);
});

withBox("input and output flow at once", async (box) => {
  const data = randomBytes(6e6);
  for (const stdin of [data, new Blob([data])]) {
    assert.ok(data.equals((await box.run("cat", { stdin })).stdoutBytes));
  }
  assert.equal((await box.run("head -c 1 | wc -c", { stdin: data })).stdout, "1\n");
  assert.equal((await box.run("true", { stdin: new ReadableStream() })).exitCode, 0);
});

withBox("a stopped command is gone when the call ends", async (box) => {
  const [failure, stopper] = [new Error("mine"), new AbortController()];
  const script = "echo begun; sleep 1000 & wait";
  await assert.rejects(
    box.run(script, { signal: stopper.signal, onStdout: () => stopper.abort(failure) }),
    failure,
  );
  await assert.rejects(box.run(script, { onStdout: () => Promise.reject(failure) }), failure);
  const stdin = new ReadableStream({ pull: (stream) => stream.error(failure) });
  await assert.rejects(box.run(script, { stdin }), failure);
  await assert.rejects(
    box.run(script, { timeout: 0.1 }),
    (error) => error instanceof errors.Timeout && error.result?.signal === 9,
  );
  assert.deepEqual(
    (await box.commands()).map((command) => command.exitCode),
    [137, 137, 137, 137],
  );
});

withBox("a background command is found again, fed, followed and signalled", async (box) => {
  const command = await box.attach((await box.start("cat", { stdin: true })).id);
  await assert.rejects(command.wait({ timeout: 0.01 }), errors.Timeout);
  await command.send(Buffer.from("aé").subarray(0, 2));
  const output = command.output();
  for await (const { text } of output) {
    assert.equal(text, "a");
    break;
  }
  await command.send(Buffer.from("é").subarray(1));
  await command.closeStdin();
  assert.equal((await command.wait()).stdout, "aé");
  const rest = await all(command.output({ offset: output.offset }));
  assert.deepEqual(
    rest.map(({ data }) => [...data]),
    [[0xa9]],
  );

  const sleeper = await box.start(["sleep", "1000"], { pty: true });
  await sleeper.resize(90, 20);
  await sleeper.signal("SIGTERM");
  assert.deepEqual([(await sleeper.wait()).signal, (await sleeper.info()).exitCode], [15, 143]);
});

withBox("many calls share one sandbox and one signal", async (box) => {
  const { signal } = new AbortController();
  const numbers = Array.from({ length: 30 }, (_, number) => `${number}`);
  const results = await Promise.all(
    numbers.map((number) => box.run(["printf", number], { signal })),
  );
  assert.deepEqual(
    results.map((result) => result.stdout),
    numbers,
  );
  assert.deepEqual(getEventListeners(signal, "abort"), []);
});
