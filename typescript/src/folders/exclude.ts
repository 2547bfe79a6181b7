import { posix } from "node:path";

import ignore from "ignore";

import { InvalidArgument } from "../errors.js";

export type Excludes = (path: string, isFolder: boolean) => boolean;

/** Reads `rules` as the lines of a `.gitignore` at the top of the folder, however it was saved. */
export function excluding(rules: string[]): Excludes {
  if (rules.length === 0) return () => false;
  const matcher = ignore({ ignorecase: false, allowRelativePaths: true });
  for (const text of rules) matcher.add(text.replace(/^\uFEFF/, ""));
  return (path, isFolder) => matcher.ignores(isFolder ? `${path}/` : path);
}

const WILDCARDS: Record<string, string> = {
  "**/": "(?:.*/)?",
  "**": ".*",
  "*": "[^/]*",
  "?": "[^/]",
};

function dockerPattern(pattern: string): RegExp {
  const source = pattern.replace(/\*\*\/?|\[[!^]?\]?[^\]]*\]|\\?./gsu, (part) => {
    if (/^\[./s.test(part)) return part.replace(/^\[!/, "[^").replace(/^(\[\^?)\]/, "$1\\]");
    return WILDCARDS[part] ?? part.replace(/^\\/, "").replace(/[^\w/]/g, "\\$&");
  });
  try {
    // A pattern also matches all that is below what it names.
    return new RegExp(`^${source}(?:/|$)`, "s");
  } catch {
    throw new InvalidArgument(`cannot use the pattern ${pattern} in .dockerignore`);
  }
}

/**
 * Reads a `.dockerignore`. Unlike git's, a pattern always starts at the top, and an exception reaches
 * into an ignored folder. The server applies the rules too; this keeps ignored files from travelling.
 */
export function dockerIgnoring(text: string): Excludes {
  const lines = text.split(/\r?\n/).filter((line) => !line.startsWith("#"));
  const rules = lines.flatMap((line) => {
    const isException = line.trim().startsWith("!");
    const pattern = posix.normalize(line.trim().replace(/^!\s*/, "")).replace(/^\/|\/$/g, "");
    return pattern === "." || pattern === ""
      ? []
      : [{ isException, pattern, matcher: dockerPattern(pattern) }];
  });
  const reachesInto = (folder: string, pattern: string) => {
    const [start = ""] = pattern.split(/[*?[\\]/);
    return (
      start.startsWith(folder) ||
      (folder.startsWith(start) && /\/|\*\*/.test(pattern.slice(start.length)))
    );
  };
  return (path, isFolder) =>
    rules.findLast(({ matcher }) => matcher.test(path))?.isException === false &&
    !(isFolder && rules.some((rule) => rule.isException && reachesInto(`${path}/`, rule.pattern)));
}
