import assert from "node:assert/strict";
import { Sandbox, TimeoutError } from "@e2b/code-interpreter";

const sbx = await Sandbox.create({ envs: { PLACE: "sandbox" } });
try {
  const lines = [];
  const onStdout = (message) => lines.push(message.line);
  const first = await sbx.runCode("x = 1; print('é' * 200000); 'text'", { onStdout });
  assert.deepEqual([first.text, first.executionCount], ["text", 1]);
  assert.equal(lines.join(""), "é".repeat(200000) + "\n");
  assert.equal((await sbx.runCode("1 / 0")).error.name, "ZeroDivisionError");
  const place = "import os; os.environ['PLACE']";
  assert.equal((await sbx.runCode(place, { envs: { PLACE: "run" } })).text, "run");

  const code = "import matplotlib.pyplot as plt; plt.bar(['a'], [2]); plt.show()";
  const [figure] = (await sbx.runCode(code)).results;
  assert.ok(figure.png);
  assert.deepEqual(figure.chart.elements, [{ label: "a", group: "Group 0", value: 2 }]);

  await assert.rejects(sbx.runCode("import time; time.sleep(600)", { timeoutMs: 500 }), TimeoutError);
  assert.equal((await sbx.runCode("x", { timeoutMs: 10000 })).text, "1");

  const context = await sbx.createCodeContext({ language: "javascript", cwd: "/tmp" });
  assert.deepEqual((await sbx.listCodeContexts()).at(-1), context);
  assert.equal((await sbx.runCode("process.cwd()", { context })).text, "/tmp");
  await sbx.restartCodeContext(context);
  await sbx.removeCodeContext(context);
  assert.ok(!(await sbx.listCodeContexts()).some((one) => one.id === context.id));
} finally {
  await sbx.kill();
}
console.log("toured");
