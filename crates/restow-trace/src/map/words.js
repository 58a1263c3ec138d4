// Sizes, counts and sentences, as the page shows them.

/** @param {number} bytes */
function human(bytes) {
  const power = Math.min(6, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power ? 2 : 0)} ${unit}`;
}

/** @param {number} count */
const grouped = (count) => count.toLocaleString("en");

/** @param {number} count @param {string} noun */
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} part @param {number} whole */
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

/** @param {Stay} stay */
function placeOf({ place, page, offset }) {
  if (place === DEVICE) return `page ${page}, offset ${grouped(offset)}`;
  return place === PACKED ? "its packed copy" : `the ${place.key}`;
}

/** @param {string} text */
const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {Allocation} of */
const holderName = (of) => of.label || `no label, ${human(of.size)} each`;

/** Where some bytes are, as "device", "host", or "75% host" if the rest is on the device. @param {Map<Place, number>} places */
function describeShares(places) {
  if (places.size === 1) return [...places.keys()][0].key;
  const whole = Math.max(1, sum([...places.values()], (bytes) => bytes));
  /** @param {Place} place */
  const share = (place) => Math.min(99, Math.max(1, Math.round((100 * (places.get(place) ?? 0)) / whole)));
  return [PACKED, ...AWAY].filter((place) => places.has(place)).map((place) => `${share(place)}% ${place.key}`).join("\n");
}

/** The bytes that a run took each way, in the order that it first did. @param {Run} run */
function describeRun({ transfers, bytes }) {
  const moves = transfers.filter((transfer) => transfer.way === WAYS.m).length;
  return [...bytes].map(([way, size]) => (way === WAYS.m ? `${counted(moves, "move")}, ${human(size)}` : `${human(size)} ${way.did}`)).join("; ");
}

/** @param {Transfer} transfer */
function describeTransfer({ way, of, source, target }) {
  const route = source === target ? `from ${placeOf(source)}` : `${placeOf(source)} → ${placeOf(target)}`;
  return `${of.label || `id ${of.id}`}\n${way === WAYS.m ? "" : `${way.did}: `}${route}`;
}

/** What an allocation is, and where it is at moment `t`.
 * @param {Allocation} of @param {number} t @param {number} parts How many holes it is stitched from.
 * @param {PackedCopy | undefined} copy */
function describeAllocation(of, t, parts, copy) {
  const stay = stayAt(of, t);
  let where = `freed at record ${grouped(of.stays[of.stays.length - 1].to)}`;
  if (stay) where = stay.place === DEVICE ? placeOf(stay) : stay.place.where;
  else if (t < of.stays[0].from) where = `not allocated until record ${grouped(of.stays[0].from)}`;
  return [
    of.label,
    `${human(of.size)} (${grouped(of.size)} bytes), id ${of.id}`,
    where + (stay && isBound(of, t) ? ", bound: it cannot move" : ""),
    copy && `a packed copy of ${human(copy.size)} (${percent(copy.size, of.size)}) lies at page ${copy.page}, offset ${grouped(copy.offset)}`,
    parts && `stitched from ${counted(parts, "hole")}, and drawn in the memory that was lent to it`,
    stay?.before && `moved here from ${placeOf(stay.before)}`,
  ].filter(Boolean).join("\n");
}

/** What the device holds beyond its live bytes, and whether a cleanup would return it.
 * @param {Model} model @param {number} t @param {number} idle The bytes of the pieces that hold no allocation. */
function describeExcess(model, t, idle) {
  const excess = model.reserved[t] - model.onDevice[t];
  if (!excess) return "Excess: none. Every reserved byte is live.";
  let holes = "a cleanup returns those only if the layout moves allocations";
  if (model.isStable) holes = "a cleanup cannot return those, since this layout moves nothing";
  else if (model.traffic.has(WAYS.m)) holes = "a cleanup can close those, by moving what is not bound";
  return [
    `Excess: ${human(excess)}, or ${percent(excess, model.reserved[t])} of reserved.`,
    idle ? `${human(idle)} is idle, and a cleanup would return it.` : "None is idle.",
    excess > idle && `${human(excess - idle)} is holes beside live allocations: ${holes}.`,
  ].filter(Boolean).join(" ");
}
