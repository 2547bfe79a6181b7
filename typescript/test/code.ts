import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { Sandbox, errors } from "sandbank";

let box: Sandbox;
before(async () => void (box = await Sandbox.create("code-interpreter-v1")));
after(() => box.delete());

void test("code keeps its state, and gives its output, results and errors", async () => {
  const seen: string[] = [];
  const first = await box.runCode("x = 20; print('hi')", { onStdout: (text) => seen.push(text) });
  assert.deepEqual([first.stdout, seen.join(""), first.text], ["hi\n", "hi\n", null]);
  assert.equal((await box.runCode("x + 22", "python")).text, "42");
  assert.equal((await box.runCode("1 / 0")).error?.name, "ZeroDivisionError");
  const forms = { "image/png": "AAEC", "application/json": { modified_ns: 1 } };
  const [shown] = (await box.runCode(`display(${JSON.stringify(forms)}, raw=True)`)).results;
  assert.deepEqual([[...shown.png!], shown.json], [[0, 1, 2], { modified_ns: 1 }]);
  const cut = await box.runCode("print(12345)", { maxOutput: 2 });
  assert.deepEqual([cut.stdout, cut.dropped], ["12", 4]);
});

void test("a timeout or a signal interrupts it, and its variables stay", async () => {
  const code = "y = 1; print('begun', flush=True); import time; time.sleep(1000)";
  const stopper = new AbortController();
  await assert.rejects(
    box.runCode(code, { signal: stopper.signal, onStdout: () => stopper.abort() }),
    { name: "AbortError" },
  );
  await assert.rejects(
    box.runCode(code, { timeout: 0.5 }),
    (error) => error instanceof errors.Timeout && error.execution !== undefined,
  );
  assert.equal((await box.runCode("y")).text, "1");
});

void test("a run is a step, and a context has variables of its own", async () => {
  const context = await box.contexts.create({ cwd: "/tmp" });
  const execution = await box.runCode("open('/workspace/f', 'w').close(); x", {
    context,
    track: true,
  });
  assert.equal(execution.error?.name, "NameError");
  assert.ok(execution.changes?.some(({ path }) => path === "/workspace/f"));
  await box.undo(execution, ["f"]);
  assert.equal(await box.files.exists("f"), false);
  await box.contexts.interrupt(context);
  await box.contexts.restart();
  await box.contexts.remove(context);
  assert.deepEqual(
    (await box.contexts.list()).map(({ id }) => id),
    ["python"],
  );
});
