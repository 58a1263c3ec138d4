// Fills in what stays the same at every moment: the title, the notes, the totals and the colour keys.

/** @param {string} id @param {string} name A colour. @param {string} text */
function addKey(id, name, text) {
  const key = append(element(id), "span", text);
  key.className = "key";
  key.style.setProperty("--colour", `var(--${name})`);
}

/** The totals, each as a name and a value. Traffic and host memory are those that `restow replay` reports.
 * @param {Model} model @param {Data} data */
function totals(model, { hostBytes, savedBytes }) {
  const [live, reserved] = [model.live[model.peakLive], model.reserved[model.peakReserved]];
  const allocated = sum(model.allocations, (of) => of.size);
  const moved = model.traffic.get(WAYS.m) ?? 0;
  const trips = model.ways.filter((way) => way !== WAYS.m);
  const host = hostBytes === null ? `at least ${human(savedBytes)}` : human(hostBytes);
  return [
    ["Peak live", human(live)],
    ["Peak reserved", human(reserved) + (live ? ` (${(reserved / live).toFixed(3)}×)` : "")],
    ["Allocations", grouped(model.allocations.length)],
    [trips.length ? "Moved on the device" : "Moved", `${human(moved)} (${percent(moved, allocated)} of allocated)`],
    ...trips.map((way) => [way.traffic?.total ?? "", human(model.traffic.get(way) ?? 0)]),
    ...(hostBytes || savedBytes ? [["Host memory", host]] : []),
    ...(model.copies.length ? [["Peak packed", human(model.mostPacked)]] : []),
    ["Driver allocations", grouped(model.memory.pieces)],
  ];
}

/** @param {Model} model @param {Data} data */
function fillHeader(model, data) {
  setText("title", data.title);
  document.title = `${data.title}: restow map`;
  for (const note of data.notes) append(element("notes"), "li", note);
  element("failure").hidden = data.failure === null;
  // The table lists the holders.
  const [cause] = (data.failure ?? "").split("; largest holders");
  setText("failure", cause && `The run failed, and this map ends there. ${capitalised(cause)}.`);
  for (const [name, value] of totals(model, data)) {
    const pair = append(element("totals"), "div");
    append(pair, "dt", name);
    append(pair, "dd", value);
  }
  for (const place of model.away.keys()) {
    addKey("chart-places", place.colour, `live ${place.where}`);
    addKey("page-keys", place.colour, place.where);
  }
  if (model.copies.length) addKey("page-keys", PACKED.colour, "packed copy");
  if (model.hasPlaces) setText("live-key", `live ${DEVICE.where}`);
  for (const way of model.ways) {
    addKey("chart-marks", way.colour, way.traffic?.mark ?? "");
    addKey("page-keys", way.colour, way.traffic?.key ?? "");
  }
  if (model.memory.hasLent) addKey("page-keys", "stitched", "stitched from holes");
  for (const key of document.querySelectorAll(".of-moves")) key.toggleAttribute("hidden", !model.traffic.has(WAYS.m));
}
