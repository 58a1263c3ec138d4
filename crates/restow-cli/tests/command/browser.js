// What the tests in browser.rs do to a map: the user's own events, with frames drawn at once.

window.requestAnimationFrame = (draw) => {
  draw(0);
  return 0;
};

/** @param {string} id */
const text = (id) => element(id).textContent;

/** @param {string} id */
const press = (id) => element(id).click();

/** @param {string} id */
const rows = (id) => [...typed(id, HTMLTableSectionElement).rows];

/** @param {string} id */
const cells = (id) => rows(id).map((row) => [...row.cells].map((cell) => cell.textContent));

/** Presses a row as a keyboard does: it takes the focus, and then a click. @param {string} id @param {number} index */
function choose(id, index) {
  const button = rows(id).at(index)?.querySelector("button");
  button?.focus();
  if (!button || document.activeElement !== button) throw new Error(`row ${index} of #${id} takes no focus`);
  button.click();
}

/** @param {string} key */
const type = (key, shiftKey = false) => document.activeElement?.dispatchEvent(new KeyboardEvent("keydown", { key, shiftKey, bubbles: true }));

/** @param {number} t */
function slide(t) {
  slider.valueAsNumber = t;
  slider.dispatchEvent(new Event("input"));
}

/** @param {number} zoom */
function zoomTo(zoom) {
  zoomMenu.value = String(zoom);
  zoomMenu.dispatchEvent(new Event("change"));
}

/** @param {HTMLCanvasElement} canvas @param {string} kind @param {number} x @param {number} y */
function send(canvas, kind, x, y) {
  const box = canvas.getBoundingClientRect();
  const buttons = kind === "pointerdown" ? 1 : 0;
  canvas.dispatchEvent(new PointerEvent(kind, { clientX: box.x + x, clientY: box.y + y, buttons, bubbles: true }));
}

/** Touches a point with a finger. @param {HTMLCanvasElement} canvas @param {number} x @param {number} y */
function tap(canvas, x, y) {
  for (const kind of ["pointerdown", "pointerup", "pointerleave", "click"]) send(canvas, kind, x, y);
}

/** @param {HTMLCanvasElement} canvas @param {number} x @param {number} y */
function colourAt(canvas, x, y) {
  const [red, green, blue] = canvas.getContext("2d")?.getImageData(x, y, 1, 1).data ?? [];
  const hex = `#${((red << 16) | (green << 8) | blue).toString(16).padStart(6, "0")}`;
  return [...Pages.COLOURS, "hole", "idle", "released"].find((name) => colour(name) === hex) ?? hex;
}

/** Where a byte is on the canvas. @param {number} page @param {number} offset @returns {[number, number]} */
function spot(page, offset) {
  const [x, top] = pages.point(Math.floor(ribbon.position(page, offset)));
  return [x, top + 2];
}

/** Points at a byte, and gives the tip and the name of the colour there.
 * @param {number} page @param {number} offset */
function hover(page, offset) {
  send(pages.canvas, "pointermove", ...spot(page, offset));
  return { tip: text("tip"), colour: colourAt(pages.canvas, ...spot(page, offset)) };
}

/** Whether a byte is inside both the scroller and the window. @param {number} page @param {number} offset */
function isOnScreen(page, offset) {
  const [[, y], top] = [spot(page, offset), pages.scroller.getBoundingClientRect().y];
  return y >= 0 && y < pages.scroller.clientHeight && top + y >= 0 && top + y < innerHeight;
}

/** Whether an element's middle is in the window, and neither covered nor scrolled away. @param {Element} target */
function isInView(target) {
  const { x, y, width, height } = target.getBoundingClientRect();
  return target.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}

/** The header's totals, by name. */
const header = () => Object.fromEntries([...element("totals").children].map((pair) => [...pair.children].map((part) => part.textContent)));

/** How many bytes the canvas shows in each colour, from the pixels along each row. */
function bytesDrawn() {
  const drawn = {};
  for (let y = 1; y < pages.canvas.height; y += Ribbon.PITCH) {
    for (let x = 0; x < pages.canvas.width; x++) {
      const name = colourAt(pages.canvas, x, y);
      drawn[name] = (drawn[name] ?? 0) + ribbon.bytesPerPixel;
    }
  }
  return drawn;
}

/** How often `act` calls a method of drawing. @param {"fillRect" | "stroke"} method @param {() => void} act */
function callsOf(method, act) {
  const { prototype } = CanvasRenderingContext2D;
  const original = prototype[method];
  let count = 0;
  const counting = new Proxy(original, {
    apply(...call) {
      count += 1;
      return Reflect.apply(...call);
    },
  });
  Reflect.set(prototype, method, counting);
  act();
  Reflect.set(prototype, method, original);
  return count;
}

/** Goes back or forward, and waits for the page to learn of it. @param {number} steps */
function go(steps) {
  history.go(steps);
  return new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
}

/** @param {number} milliseconds */
const wait = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Logs what `script` returns, as JSON after a mark. @param {() => Promise<object>} script */
async function play(script) {
  let failure;
  addEventListener("error", (event) => {
    failure = event.message;
  });
  const seen = await script().catch((error) => ({ error: error.stack }));
  console.log(`<seen>${JSON.stringify({ error: failure, ...seen })}</seen>`);
}
