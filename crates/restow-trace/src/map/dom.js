// Helpers for the document and its canvases. Outside text is only ever set as `textContent`.

/** The element of this id, which the page must have.
 * @template {HTMLElement} T @param {string} id @param {new () => T} type @returns {T} */
function typed(id, type) {
  const found = document.getElementById(id);
  if (found instanceof type) return found;
  throw new Error(`the page has no ${type.name} #${id}`);
}

/** @param {string} id */
const element = (id) => typed(id, HTMLElement);

/** @template {keyof HTMLElementTagNameMap} Tag @param {Element} parent @param {Tag} tag */
function append(parent, tag, text = "") {
  const child = document.createElement(tag);
  child.textContent = text;
  return parent.appendChild(child);
}

/** Leaves an unchanged text alone, so that a selection stays and a screen reader does not repeat it.
 * @param {string} id @param {string} text */
function setText(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

/** @param {string} name */
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Clears a canvas, and matches it to the screen's pixels. @param {HTMLCanvasElement} canvas */
function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  if (!context) throw new Error("this browser cannot draw on a canvas");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  return context;
}

/** Where an event is, from an element's corner. @param {Element} target @param {MouseEvent} event
 * @returns {[number, number]} */
function pointIn(target, event) {
  const box = target.getBoundingClientRect();
  return [event.clientX - box.x, event.clientY - box.y];
}
