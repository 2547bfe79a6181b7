// Long lists are built a page at a time, since a browser freezes on too many elements.

import { button, fill, h, hint } from "./dom.js";

/** Builds the first `size` of `items` into `parent`, and gives the control that adds the next. */
export function paged(parent, items, size, build) {
  const control = h(".more");
  let count = 0;
  function next() {
    parent.append(...items.slice(count, (count += size)).map(build));
    const left = items.length - count;
    fill(control, left > 0 && [hint(`${left.toLocaleString()} more`), button("Show more", next)]);
  }
  next();
  return control;
}
