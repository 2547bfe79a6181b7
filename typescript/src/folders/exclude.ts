import ignore from "ignore";

export type Excludes = (path: string, isFolder: boolean) => boolean;

/** Reads `rules` as the lines of a `.gitignore` at the top of the folder, however it was saved. */
export function excluding(rules: string[]): Excludes {
  if (rules.length === 0) return () => false;
  const matcher = ignore({ ignorecase: false, allowRelativePaths: true });
  for (const text of rules) matcher.add(text.replace(/^\uFEFF/, ""));
  return (path, isFolder) => matcher.ignores(isFolder ? `${path}/` : path);
}
