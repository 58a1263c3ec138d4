// What the tests in browser.rs do to a map: the user's own events, with frames drawn at once.

window.requestAnimationFrame = (draw) => draw();

/** @param {string} id */
const text = (id) => element(id).textContent;

/** @param {string} id */
const press = (id) => element(id).click();

const holders = () => [...element("holders").rows].map((row) => [...row.cells].map((cell) => cell.textContent));

/** @param {number} t */
function slide(t) {
  slider.value = t;
  slider.dispatchEvent(new Event("input"));
}

/** Points at a byte, and gives the tip and the name of the colour there.
 * @param {number} page @param {number} offset */
function hover(page, offset) {
  const [x, top] = pages.point(Math.floor(pages.position(pages.strips.get(page), offset)));
  const [y, box] = [top + 2, pages.canvas.getBoundingClientRect()];
  pages.canvas.dispatchEvent(new PointerEvent("pointermove", { clientX: box.x + x, clientY: box.y + y }));
  const [red, green, blue] = pages.canvas.getContext("2d").getImageData(x, y, 1, 1).data;
  const hex = `#${((red << 16) | (green << 8) | blue).toString(16).padStart(6, "0")}`;
  return { tip: text("tip"), colour: [...Pages.COLOURS, "hole"].find((name) => colour(name) === hex) ?? hex };
}

/** How many rectangles `act` has drawn. @param {() => void} act */
function shapesIn(act) {
  const { fillRect } = CanvasRenderingContext2D.prototype;
  let count = 0;
  CanvasRenderingContext2D.prototype.fillRect = function (...box) {
    count += 1;
    fillRect.apply(this, box);
  };
  act();
  CanvasRenderingContext2D.prototype.fillRect = fillRect;
  return count;
}

/** Leaves what `script` returns in the page, as JSON that HTML will not escape.
 * @param {() => object} script */
function play(script) {
  let seen;
  window.onerror = (error) => (window.failure = error);
  try {
    seen = { ...script(), error: window.failure };
  } catch (error) {
    seen = { error: error.stack };
  }
  const escape = (/** @type {string} */ c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  append(document.body, "samp", JSON.stringify(seen).replace(/[<>&\u00a0]/g, escape));
}
