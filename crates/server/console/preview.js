// A file's content, as text or as a picture. It is never a document of this origin.

import { head } from "./api.js";
import { h, hint } from "./dom.js";
import { baseName, legible, shown, size } from "./format.js";

const TEXT_BYTES = 256 * 1024;
const PICTURE_BYTES = 20 * 2 ** 20;
const PICTURES = new Map([
  ...["png", "jpeg", "gif", "webp", "avif", "bmp"].map((kind) => [kind, `image/${kind}`]),
  ["jpg", "image/jpeg"],
  ["svg", "image/svg+xml"],
]);

const mediaType = (path) => PICTURES.get(/\.(\w+)$/.exec(path)?.[1].toLowerCase());
export const isPicture = (path) => Boolean(mediaType(path));

const content = (owner, path, most) =>
  head(`${owner}/files/content`, most, { query: { path, length: most + 1 } });

/** `owner` is the route of a sandbox or a snapshot. */
export async function picture(owner, path) {
  const { blob, more } = await content(owner, path, PICTURE_BYTES);
  if (more) return hint(`Pictures over ${size(PICTURE_BYTES)} are not shown.`);
  // A blob: URL would have this origin, so an SVG opened from it in a new tab could run here.
  const src = await new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.readAsDataURL(new Blob([blob], { type: mediaType(path) }));
  });
  const image = h("img.picture", { src, alt: shown(baseName(path)) });
  return image.decode().then(
    () => image,
    () => hint("It is not a picture that can be shown."),
  );
}

export async function preview(owner, path) {
  if (isPicture(path)) return picture(owner, path);
  const { blob, more } = await content(owner, path, TEXT_BYTES);
  const text = await blob.text();
  if (!text) return hint("The file is empty.");
  if (text.includes("\0")) return hint("It is not text.");
  return [
    h("pre.text", legible(text.replaceAll("\r\n", "\n"))),
    more && hint(`Only the first ${size(TEXT_BYTES)} are shown.`),
  ];
}
