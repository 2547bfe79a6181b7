// Prints src/wire.ts for the OpenAPI description on standard input. scripts/wire-types runs it.

import { text } from "node:stream/consumers";

import generate, { astToString } from "openapi-typescript";

// Without the prose, so that only a change of shape counts as drift.
const { openapi, info, paths, components } = JSON.parse(await text(process.stdin), (key, value) =>
  key === "description" && typeof value === "string" ? undefined : value,
);

const queries = {};
for (const route of Object.values(paths).flatMap(Object.values)) {
  const fields = route.parameters.filter((field) => field.in === "query");
  if (fields.length === 0 || /_in_(volume|snapshot)$/.test(route.operationId)) continue;
  queries[`${route.operationId}_query`] = {
    type: "object",
    properties: Object.fromEntries(fields.map((field) => [field.name, field.schema])),
    required: fields.filter((field) => field.required).map((field) => field.name),
  };
}

const schemas = { ...components.schemas, ...queries };
const types = await generate(
  { openapi, info, components: { schemas } },
  { alphabetize: true, defaultNonNullable: false, emptyObjectsUnknown: true },
);
console.log(
  "// Generated from the server's OpenAPI description by scripts/wire-types. Do not edit.\n",
);
console.log(astToString(types).replace(/^ *\/\*\*[^]*?\*\/\n/gm, ""));
console.log('export type Wire = components["schemas"];');
