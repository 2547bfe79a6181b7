// Gives a model of the Vercel AI SDK a sandbox as tools, with an undo for its mistakes.
//
//   npm install ai zod
//   node ai-sdk.mjs                                  # a scripted model, which needs no key
//   MODEL=PROVIDER/NAME node ai-sdk.mjs "YOUR TASK"  # a real one

import { generateText, stepCountIs, tool } from "ai";
import { Sandbox } from "sandbank";
import { z } from "zod";

/** @param {Sandbox} box */
function sandboxTools(box) {
  return {
    run: tool({
      description: "Run a bash command. Gives its output, and the files that it changed.",
      inputSchema: z.object({ command: z.string() }),
      async execute({ command }, { abortSignal: signal }) {
        const result = await box.run(command, { timeout: 300, maxOutput: 20_000, signal });
        const { exitCode, stdout, stderr, truncated, step, changes } = result;
        const changed = changes?.slice(0, 100).map(({ kind, path }) => `${kind} ${path}`);
        return { exitCode, stdout, stderr, truncated, step, changed };
      },
    }),
    readFile: tool({
      description: "Read the first 100 kB of a text file.",
      inputSchema: z.object({ path: z.string() }),
      execute: ({ path }, { abortSignal: signal }) =>
        box.files.read(path, { length: 100_000, errors: "replace", signal }),
    }),
    writeFile: tool({
      description: "Write a text file, making the folders above it.",
      inputSchema: z.object({ path: z.string(), content: z.string() }),
      execute: async ({ path, content }, { abortSignal: signal }) =>
        `wrote ${(await box.files.write(path, content, { signal })).size} bytes`,
    }),
    undo: tool({
      description: "Take back what one step did to the files: by default the latest step.",
      inputSchema: z.object({ step: z.string().optional() }),
      execute: async ({ step }, { abortSignal: signal }) =>
        `put back ${(await box.undo(step, { signal })).changed} paths`,
    }),
  };
}

/** Makes these calls in turn, and then answers with what the last one gave. */
async function scriptedModel(...calls) {
  const { MockLanguageModelV3 } = await import("ai/test");
  return new MockLanguageModelV3({
    async doGenerate({ prompt }) {
      const [toolName, input] = calls.shift() ?? [];
      const part = toolName
        ? {
            type: "tool-call",
            toolCallId: `${calls.length}`,
            toolName,
            input: JSON.stringify(input),
          }
        : { type: "text", text: `The notes say: ${prompt.at(-1).content[0].output.value}` };
      const finishReason = { unified: toolName ? "tool-calls" : "stop" };
      return {
        content: [part],
        finishReason,
        usage: { inputTokens: {}, outputTokens: {} },
        warnings: [],
      };
    },
  });
}

const model =
  process.env.MODEL ??
  (await scriptedModel(
    ["writeFile", { path: "notes.txt", content: "buy pears" }],
    ["run", { command: "rm *.txt" }],
    ["undo", {}],
    ["readFile", { path: "notes.txt" }],
  ));

const box = await Sandbox.create({ track: true });
try {
  const { text, steps } = await generateText({
    model,
    tools: sandboxTools(box),
    stopWhen: stepCountIs(20),
    prompt: process.argv[2] ?? "Write a note, delete it, undo that, and tell me what it says.",
  });
  for (const { toolName, output } of steps.flatMap((step) => step.toolResults)) {
    console.log(toolName, JSON.stringify(output));
  }
  console.log(text);
} finally {
  await box.delete();
}
