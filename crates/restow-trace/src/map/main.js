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
  { pick: (picked) => toggle(picked, model.peakLive), preview },
);

/** @type {Table<Stay>} */
const moveTable = new Table(
  typed("moves", HTMLTableSectionElement),
  {
    row: (stay) => ({
      cells: [`${stay.of.label || `id ${stay.of.id}`}\n${placeOf(stay.before ?? stay)} → ${placeOf(stay)}`, human(stay.of.size)],
      picks: { kind: "allocation", of: stay.of },
    }),
    sum: (rest) => [human(sizeOf(rest))],
  },
  { pick: (picked) => toggle(picked, listed?.to ?? view.t), preview },
);

/** @param {Stay[]} stays */
const sizeOf = (stays) => stays.reduce((sum, stay) => sum + stay.of.size, 0);

/** @param {Holder[]} holders */
function holderFigures(holders) {
  const [count, bytes] = holders.reduce(([count, bytes], holder) => [count + holder.count, bytes + holder.bytes], [0, 0]);
  return [grouped(count), human(bytes), percent(bytes, model.live[model.peakLive])];
}

function describeNow() {
  const { t } = view;
  const step = model.steps.length ? `step ${firstWhere(model.steps.length, (n) => model.steps[n] >= t) + 1}, ` : "";
  const parked = model.parked[t] ? ` (${human(model.parked[t])} parked on the host)` : "";
  return (
    `${step}record ${grouped(t)} of ${grouped(model.end)}: ${human(model.live[t])} live${parked} in ` +
    `${counted(ribbon.stays.length, "allocation")}, ${human(model.reserved[t])} reserved in ${counted(ribbon.pageCount, "page")}`
  );
}

function describePick() {
  const { t, picked } = view;
  if (!picked) return "Click an allocation or a row to keep it picked. In the pages, the left and right keys step through them.";
  if (picked.kind === "allocation") return describeAllocation(picked.of, t);
  const stays = ribbon.stays.filter((stay) => isPicked(picked, stay.of));
  return `${holderName(picked.of)}\n${human(sizeOf(stays))} in ${counted(stays.length, "allocation")} at this moment`;
}

/** @param {MouseEvent} event */
function describePointer(event) {
  if (event.target === pages.canvas) return pages.find(...pointIn(pages.canvas, event)).text;
  const { t, run } = timeline.find(...pointIn(timeline.canvas, event));
  return run ? describeRun(run) : `${human(model.live[t])} live\n${human(model.reserved[t])} reserved`;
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
  pages.draw(previewed ?? picked);
  const run = model.recentRun(t);
  if (run !== listed) moveTable.fill([...(run?.stays ?? [])].sort((a, b) => b.of.size - a.of.size));
  listed = run;
  element("run").hidden = !run;
  setText("run-total", run ? describeRun(run) : "");
  holderTable.mark(picked);
  moveTable.mark(picked);
  setText("now", describeNow());
  setText("details", describePick());
  setText("scale", `A row is ${human(ribbon.bytesPerPixel * ribbon.width)}. A gap parts one page from the next.`);
  typed("clear", HTMLButtonElement).disabled = !picked;
  typed("previous-move", HTMLButtonElement).disabled = !runBefore(t);
  typed("next-move", HTMLButtonElement).disabled = !runAfter(t);
  drawTip();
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
  address.write(view, gesture);
  redraw();
}

/** Scrolls the pages to the largest picked allocation, or else to the largest recent move.
 * @param {Picked | undefined} picked */
function reveal(picked) {
  pages.arrange(view.t, view.zoom);
  const stays = ribbon.stays.filter((stay) => isPicked(picked, stay.of)).sort((a, b) => b.of.size - a.of.size);
  const stay = stays.at(0) ?? ribbon.moved.at(0);
  if (stay) pages.reveal(stay);
  render();
}

/** Picks, and brings it on screen. @param {Partial<View>} change @param {string} [gesture] */
function showAndReveal(change, gesture) {
  show(change, gesture);
  reveal(change.picked);
  element("memory").scrollIntoView({ block: "nearest" });
}

/** Picks a row, or drops the pick if it is that row.
 * @param {Picked} picked @param {number} t The moment to go to if none of it is live now. */
function toggle(picked, t) {
  if (picked.kind === view.picked?.kind && isPicked(view.picked, picked.of)) show({ picked: undefined });
  else showAndReveal({ picked, t: ribbon.stays.some((stay) => isPicked(picked, stay.of)) ? view.t : t });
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

function fillHeader() {
  const { title, notes } = data;
  setText("title", title);
  document.title = `${title}: restow map`;
  for (const note of notes) append(element("notes"), "li", note);
  const [live, reserved] = [model.live[model.peakLive], model.reserved[model.peakReserved]];
  const moved = model.runs.reduce((sum, run) => sum + run.moved, 0);
  const allocated = model.allocations.reduce((sum, of) => sum + of.size, 0);
  for (const [name, value] of [
    ["Peak live", human(live)],
    ["Peak reserved", human(reserved) + (live ? ` (${(reserved / live).toFixed(3)}×)` : "")],
    ["Allocations", grouped(model.allocations.length)],
    ["Moved", `${human(moved)} (${percent(moved, allocated)} of allocated)`],
    ["Driver allocations", grouped(model.backings.filter((backing) => backing.backs && !backing.isLent).length)],
    ...(model.mostParked ? [["Most parked on the host", human(model.mostParked)]] : []),
  ]) {
    const pair = append(element("totals"), "div");
    append(pair, "dt", name);
    append(pair, "dd", value);
  }
  element("parked-key").hidden = !model.mostParked;
}

function wire() {
  window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = pages.scroller.onscroll = redraw;
  window.onscroll = () => movePointer();
  window.onhashchange = () => {
    view = address.read();
    reveal(view.picked);
  };
  document.onpointerup = () => address.endGesture();
  document.onkeyup = () => address.flush();
  document.onkeydown = ({ key }) => {
    if (key === "Escape" && view.picked) show({ picked: undefined });
  };
  slider.oninput = () => show({ t: slider.valueAsNumber }, "slider");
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
  fillHeader();
  const holders = model.holdersAt(model.peakLive);
  holderTable.fill(holders);
  element("no-label").hidden = holders.every((holder) => holder.of.label);
  for (const zoom of ZOOMS) append(zoomMenu, "option", `${zoom}×`).value = String(zoom);
  slider.max = String(model.end);
  wire();
  reveal(view.picked);
}

start();
