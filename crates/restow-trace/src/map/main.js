// Fills in the page and wires its controls. Each changes `view`, and the next frame draws it.

/** @type {Data} */
const data = JSON.parse(element("data").textContent ?? "");
const model = new Model(data);
const address = new Address(model);
const ribbon = new Ribbon(model);
const timeline = new Timeline(typed("timeline", HTMLCanvasElement), model);
const pages = new Pages(typed("pages", HTMLCanvasElement), element("scroller"), ribbon);
const slider = typed("moment", HTMLInputElement);
const zoomMenu = typed("zoom", HTMLSelectElement);

let view = address.read();
/** @type {Picked | undefined} The row under the mouse, which shows in place of the pick. */
let previewed;
/** @type {MouseEvent | undefined} The pointer's last event on a canvas, while it is there. */
let pointer;
/** @type {Run | undefined} The run in the table of moves. */
let listed;
let requested = false;

/** @param {Picked} [picked] */
function preview(picked) {
  previewed = picked;
  redraw();
}

/** @type {Table<Holder>} */
const holderTable = new Table(
  typed("holders", HTMLTableSectionElement),
  {
    row: (holder) => ({ cells: [holderName(holder.of), ...holderFigures([holder])], picks: { kind: "holder", of: holder.of } }),
    sum: holderFigures,
  },
  { pick: (picked) => toggle(picked, model.focus), preview },
);

/** @type {Table<Transfer>} */
const moveTable = new Table(
  typed("moves", HTMLTableSectionElement),
  {
    row: (transfer) => ({ cells: [describeTransfer(transfer), human(transfer.of.size)], picks: { kind: "allocation", of: transfer.of } }),
    sum: (rest) => [human(sizeOf(rest))],
  },
  { pick: (picked) => toggle(picked, listed?.to ?? view.t), preview },
);

/** @param {{of: Allocation}[]} items */
const sizeOf = (items) => sum(items, ({ of }) => of.size);

/** @param {Holder[]} holders */
function holderFigures(holders) {
  /** @type {Map<Place, number>} */
  const places = new Map();
  for (const [place, bytes] of holders.flatMap((holder) => [...holder.places])) addTo(places, place, bytes);
  const bytes = sum(holders, (holder) => holder.bytes);
  const figures = [grouped(sum(holders, (holder) => holder.count)), human(bytes), percent(bytes, model.live[model.focus])];
  return model.hasPlaces ? [...figures, describeShares(places)] : figures;
}

/** The live bytes, and how many of them are in each further place. @param {number} t */
function describeLive(t) {
  const away = [...model.away].filter(([, series]) => series[t]).map(([place, series]) => `${human(series[t])} ${place.where}`);
  return `${human(model.live[t])} live${away.length ? ` (${away.join(", ")})` : ""}`;
}

function describeNow() {
  const { t } = view;
  const step = model.steps.length ? `step ${firstWhere(model.steps.length, (n) => model.steps[n] >= t) + 1}, ` : "";
  const packed = ribbon.copies.length ? `, with ${human(sum(ribbon.copies, (copy) => copy.size))} in packed copies` : "";
  return (
    `${step}record ${grouped(t)} of ${grouped(model.end)}: ${describeLive(t)} in ` +
    `${counted(ribbon.stays.length, "allocation")}, ${human(model.reserved[t])} reserved in ${counted(ribbon.pageCount, "page")}${packed}`
  );
}

function describePick() {
  const { picked } = view;
  if (!picked) return "Click an allocation or a row to keep it picked. In the pages, the left and right keys step through them.";
  if (picked.kind === "allocation") return ribbon.describe(picked.of);
  const stays = ribbon.stays.filter((stay) => isPicked(picked, stay.of));
  const used = [DEVICE, ...(model.copies.length ? [PACKED] : []), ...model.away.keys()];
  const places = (model.hasPlaces ? used : []).map((place) => `${human(sizeOf(stays.filter((stay) => stay.place === place)))} ${place.where}`);
  return `${holderName(picked.of)}\n${human(sizeOf(stays))} in ${counted(stays.length, "allocation")} at this moment\n${places.join(", ")}`;
}

/** @param {MouseEvent} event */
function describePointer(event) {
  if (event.target === pages.canvas) return pages.find(...pointIn(pages.canvas, event)).text;
  const { t, run } = timeline.find(...pointIn(timeline.canvas, event));
  return run ? describeRun(run) : `${describeLive(t)}\n${human(model.reserved[t])} reserved`;
}

function drawTip() {
  const box = element("tip");
  box.textContent = pointer ? describePointer(pointer) : "";
  box.hidden = !box.textContent;
  if (!pointer) return;
  box.style.left = box.style.top = "0";
  box.style.left = `${Math.max(0, Math.min(pointer.clientX + 14, innerWidth - box.offsetWidth - 20))}px`;
  box.style.top = `${Math.max(0, Math.min(pointer.clientY + 16, innerHeight - box.offsetHeight))}px`;
}

/** @param {MouseEvent} [event] */
function movePointer(event) {
  pointer = event;
  drawTip();
}

function render() {
  const { t, picked, zoom } = view;
  slider.valueAsNumber = t;
  zoomMenu.value = String(zoom);
  timeline.draw(t);
  pages.arrange(t, zoom);
  const run = model.recentRun(t);
  if (run !== listed) {
    // A row that is taken from under the mouse never reports that the mouse left it.
    if (previewed?.kind === "allocation") previewed = undefined;
    moveTable.fill(run?.transfers ?? []);
  }
  listed = run;
  pages.draw(previewed ?? picked);
  element("run").hidden = !run;
  element("no-run").hidden = Boolean(run) || !model.runs.length;
  setText("run-total", run ? describeRun(run) : "");
  holderTable.mark(picked);
  moveTable.mark(picked);
  setText("now", describeNow());
  setText("details", describePick());
  setText("scale", `A row is ${human(ribbon.bytesPerPixel * ribbon.width)}. A gap parts one page from the next.`);
  setText("excess", describeExcess(model, t, sum(ribbon.idle, (laid) => laid.size)));
  typed("clear", HTMLButtonElement).disabled = !picked;
  typed("previous-move", HTMLButtonElement).disabled = !runBefore(t);
  typed("next-move", HTMLButtonElement).disabled = !runAfter(t);
  drawTip();
  if (String(pages.top) !== String(view.top)) {
    view = { ...view, top: pages.top };
    address.amend(view);
  }
}

/** Draws once in the next frame, however many inputs come before it. */
function redraw() {
  if (requested) return;
  requested = true;
  requestAnimationFrame(() => {
    requested = false;
    render();
  });
}

/** @param {Partial<View>} change @param {string} gesture The control, if it sends a stream of changes. */
function show(change, gesture = "") {
  view = { ...view, ...change };
  if ("picked" in change) previewed = undefined;
  address.write(view, gesture);
  redraw();
}

/** Scrolls the pages to the largest picked allocation, or else to the largest recent move.
 * @param {Picked | undefined} picked */
function reveal(picked) {
  pages.arrange(view.t, view.zoom);
  const stays = ribbon.stays.filter((stay) => isPicked(picked, stay.of)).sort((a, b) => b.of.size - a.of.size);
  const largest = stays.at(0) ?? ribbon.recent.at(0);
  if (largest) pages.reveal(largest.of);
  render();
}

/** Shows the view that the address names. A link that does not say where it was scrolled to goes to its pick. */
function followAddress() {
  view = address.read();
  previewed = undefined;
  pages.arrange(view.t, view.zoom);
  pages.top = view.top;
  if (view.top) render();
  else reveal(view.picked);
}

/** Changes the view, and scrolls the pages to the pick or the move. The window never scrolls, so a button stays
 * under the mouse. @param {Partial<View>} change @param {string} [gesture] */
function showAndReveal(change, gesture) {
  show(change, gesture);
  reveal(change.picked);
}

/** Picks a row, or drops the pick if it is that row.
 * @param {Picked} picked @param {number} t The moment to go to if none of it is live now. */
function toggle(picked, t) {
  if (picked.kind === view.picked?.kind && isPicked(view.picked, picked.of)) show({ picked: undefined });
  else {
    showAndReveal({ picked, t: ribbon.stays.some((stay) => isPicked(picked, stay.of)) ? view.t : t });
    // In a narrow window the tables lie below the pages.
    element("memory").scrollIntoView({ block: "nearest" });
  }
}

/** @param {number} t @returns {Run | undefined} */
const runAfter = (t) => model.runs[firstWhere(model.runs.length, (index) => model.runs[index].to > t)];

/** @param {number} t @returns {Run | undefined} */
const runBefore = (t) => model.runs[firstWhere(model.runs.length, (index) => model.runs[index].to >= t) - 1];

/** @param {KeyboardEvent} event */
function stepThroughAllocations(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const stays = ribbon.inOrder();
  const at = stays.findIndex((stay) => stay.of === view.picked?.of);
  /** @type {Record<string, number | undefined>} */
  const targets = { ArrowLeft: Math.max(0, at - 1), ArrowRight: at + 1, Home: 0, End: stays.length - 1 };
  const stay = stays[targets[event.key] ?? -1];
  if (!stay) return;
  event.preventDefault();
  showAndReveal({ picked: { kind: "allocation", of: stay.of } }, "keys");
}

/** The slider's arrow keys go this fraction of the run, or one record with Shift. */
const ARROW_STRIDE = 1 / 200;

/** Page Up and Page Down go to the end of the next or previous step, or a tenth of a run that has no steps.
 * @param {KeyboardEvent} event */
function stepThroughTime(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const [{ t }, { end, steps }] = [view, model];
  const [stride, tenth] = [event.shiftKey ? 1 : Math.ceil(end * ARROW_STRIDE), Math.ceil(end / 10)];
  /** @type {Record<string, number | undefined>} */
  const targets = {
    ArrowLeft: t - stride,
    ArrowDown: t - stride,
    ArrowRight: t + stride,
    ArrowUp: t + stride,
    PageDown: steps.length ? (steps.findLast((step) => step < t) ?? 0) : t - tenth,
    PageUp: steps.length ? (steps.find((step) => step > t) ?? end) : t + tenth,
  };
  const target = targets[event.key];
  if (target === undefined) return;
  event.preventDefault();
  show({ t: Math.max(0, Math.min(end, target)) }, "slider");
}

function wire() {
  window.onresize = () => {
    pages.arrange(view.t, view.zoom);
    pages.top = view.top;
    redraw();
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = pages.scroller.onscroll = redraw;
  window.onscroll = () => movePointer();
  window.onhashchange = followAddress;
  document.onpointerup = () => address.endGesture();
  document.onkeyup = () => address.flush();
  document.onkeydown = ({ key }) => {
    if (key === "Escape" && view.picked) show({ picked: undefined });
  };
  slider.oninput = () => show({ t: slider.valueAsNumber }, "slider");
  slider.onkeydown = stepThroughTime;
  element("peak-live").onclick = () => show({ t: model.peakLive });
  element("peak-reserved").onclick = () => show({ t: model.peakReserved });
  element("previous-move").onclick = () => showAndReveal({ t: runBefore(view.t)?.to ?? view.t });
  element("next-move").onclick = () => showAndReveal({ t: runAfter(view.t)?.to ?? view.t });
  element("clear").onclick = () => show({ picked: undefined });
  zoomMenu.onchange = () => {
    const zoom = Number(zoomMenu.value);
    const top = (pages.scroller.scrollTop * zoom) / view.zoom;
    show({ zoom });
    pages.arrange(view.t, zoom);
    pages.scroller.scrollTop = top;
    reveal(view.picked);
  };
  timeline.canvas.onpointerdown = timeline.canvas.onpointermove = (event) => {
    if (event.buttons) show({ t: timeline.find(...pointIn(timeline.canvas, event)).t }, "chart");
    movePointer(event);
  };
  pages.canvas.onpointermove = movePointer;
  pages.canvas.onkeydown = stepThroughAllocations;
  pages.canvas.onclick = (event) => {
    const { of } = pages.find(...pointIn(pages.canvas, event));
    // A finger has left by now, and only the tip describes a hole.
    if (!of) movePointer(event);
    if (of || view.picked) show({ picked: of && { kind: "allocation", of } });
  };
  timeline.canvas.onpointerleave = pages.canvas.onpointerleave = document.onpointerdown = (event) => {
    if (event.type === "pointerleave" || event.target !== timeline.canvas) movePointer();
  };
}

function start() {
  fillHeader(model, data);
  if (data.failure !== null) setText("holders-title", "Largest holders at the failure");
  element("where").hidden = !model.hasPlaces;
  element("tables").classList.toggle("has-runs", model.runs.length > 0);
  const holders = model.holdersAt(model.focus);
  holderTable.fill(holders);
  element("no-label").hidden = holders.every((holder) => holder.of.label);
  for (const zoom of ZOOMS) append(zoomMenu, "option", `${zoom}×`).value = String(zoom);
  slider.max = String(model.end);
  wire();
  followAddress();
}

start();
