// Fills in the page and wires its controls. Outside text is only ever set as `textContent`.

/** @param {string} id @returns {any} */
const element = (id) => document.getElementById(id);

/** @param {Element} parent @param {string} tag @param {string} text */
function append(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

/** @param {number} part @param {number} whole */
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

const data = JSON.parse(element("data").textContent);
const model = new Model(data);
const timeline = new Timeline(element("timeline"), model);
const pages = new Pages(element("pages"), element("scroller"), model);
const slider = element("moment");

/** Draws the slider's moment. */
function render() {
  const t = slider.valueAsNumber;
  timeline.draw(t);
  pages.arrange(t);
  pages.draw();
  const step = model.steps.length ? `step ${firstWhere(model.steps.length, (n) => model.steps[n] >= t) + 1}, ` : "";
  element("now").textContent =
    `${step}record ${grouped(t)} of ${grouped(model.end)}: ${human(model.live[t])} live in ` +
    `${grouped(pages.stays.length)} allocations, ${human(model.reserved[t])} reserved in ${grouped(pages.strips.size)} pages`;
  element("scale").textContent = `A row is ${human(pages.bytesPerPixel * pages.width)}. A gap parts one page from the next.`;
  element("previous-move").disabled = !(model.bursts[0]?.to < t);
  element("next-move").disabled = !(model.bursts.at(-1)?.to > t);
}

let requested = false;

/** Draws once in the next frame, however many inputs come before it. @param {number} [t] */
function show(t = slider.valueAsNumber) {
  slider.value = t;
  if (requested) return;
  requested = true;
  requestAnimationFrame(() => {
    requested = false;
    render();
  });
}

/** @param {string} text @param {MouseEvent} event */
function tip(text, event) {
  const box = element("tip");
  box.textContent = text;
  box.hidden = !text;
  box.style.left = box.style.top = "0";
  box.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 20))}px`;
  box.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - box.offsetHeight))}px`;
}

function fillTotals() {
  const [live, reserved] = [model.live[model.peakLive], model.reserved[model.peakReserved]];
  const moved = model.bursts.reduce((sum, burst) => sum + burst.bytes, 0);
  const allocated = model.allocations.reduce((sum, of) => sum + of.size, 0);
  for (const [name, value] of [
    ["Peak live", human(live)],
    ["Peak reserved", human(reserved) + (live ? ` (${(reserved / live).toFixed(3)}×)` : "")],
    ["Allocations", grouped(model.allocations.length)],
    ["Moved", `${human(moved)} (${percent(moved, allocated)} of allocated)`],
    ["Driver allocations", grouped(model.backings.filter((backing) => backing.backs).length)],
  ]) {
    const pair = append(element("totals"), "div");
    append(pair, "dt", name);
    append(pair, "dd", value);
  }
}

function fillHolders() {
  const SHOWN = 14;
  const holders = model.holdersAt(model.peakLive);
  /** @param {string} name @param {number} count @param {number} bytes */
  const addRow = (name, count, bytes) => {
    const row = append(element("holders"), "tr");
    for (const text of [name, grouped(count), human(bytes), percent(bytes, model.live[model.peakLive])]) {
      append(row, "td", text);
    }
    row.firstChild.title = name;
    return row;
  };
  for (const holder of holders.slice(0, SHOWN)) {
    const row = addRow(model.labels[holder.label] || `no label, ${human(holder.of.size)} each`, holder.count, holder.bytes);
    row.onmouseenter = row.onmouseleave = ({ type }) => {
      pages.picked = type === "mouseenter" ? holder : null;
      show();
    };
  }
  const rest = holders.slice(SHOWN);
  /** @param {"count" | "bytes"} field */
  const total = (field) => rest.reduce((sum, holder) => sum + holder[field], 0);
  if (rest.length) addRow(`${grouped(rest.length)} others`, total("count"), total("bytes"));
}

function wire() {
  /** @param {number} t */
  const burstAfter = (t) => firstWhere(model.bursts.length, (index) => model.bursts[index].to > t);
  slider.oninput = onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => show();
  element("scroller").onscroll = () => show();
  element("peak-live").onclick = () => show(model.peakLive);
  element("peak-reserved").onclick = () => show(model.peakReserved);
  element("previous-move").onclick = () => show(model.bursts[burstAfter(slider.valueAsNumber - 1) - 1]?.to);
  element("next-move").onclick = () => show(model.bursts[burstAfter(slider.valueAsNumber)]?.to);
  for (let zoom = 1; zoom <= 4096; zoom *= 4) append(element("zoom"), "option", `${zoom}×`).value = zoom;
  element("zoom").onchange = ({ target }) => {
    const top = (element("scroller").scrollTop * target.value) / pages.zoom;
    pages.zoom = Number(target.value);
    render();
    element("scroller").scrollTop = top;
  };
  timeline.canvas.onpointerdown = timeline.canvas.onpointermove = (event) => {
    const t = timeline.momentAt(event.offsetX);
    if (event.buttons) show(t);
    tip(`${human(model.live[t])} live\n${human(model.reserved[t])} reserved`, event);
  };
  pages.canvas.onpointermove = (event) => tip(pages.describe(event.offsetX, event.offsetY), event);
  timeline.canvas.onpointerleave = pages.canvas.onpointerleave = (event) => tip("", event);
}

element("title").textContent = data.title;
document.title = `${data.title}: restow map`;
fillTotals();
fillHolders();
wire();
slider.max = model.end;
// A link may name a moment, as in `map.html#1200`.
slider.value = /^#\d+$/.test(location.hash) ? location.hash.slice(1) : model.peakLive;
render();
