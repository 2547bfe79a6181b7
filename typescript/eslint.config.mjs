import js from "@eslint/js";
import typescript from "typescript-eslint";

export default [
  { ignores: ["src/wire.ts"] },
  js.configs.recommended,
  ...typescript.configs.recommendedTypeChecked,
  { languageOptions: { parserOptions: { projectService: true } } },
];
