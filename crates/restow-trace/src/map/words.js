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
const placeOf = ({ page, offset }) => (page === null ? "the host" : `page ${page}, offset ${grouped(offset)}`);

/** @param {Allocation} of */
const holderName = (of) => of.label || `no label, ${human(of.size)} each`;

/** @param {Run} run */
function describeRun({ stays, moved, parked, fetched }) {
  const moves = stays.filter((stay) => stay.page !== null && stay.before?.page !== null).length;
  const parts = [
    moves && `${counted(moves, "move")}, ${human(moved)}`,
    parked && `${human(parked)} parked on the host`,
    fetched && `${human(fetched)} fetched back`,
  ];
  return parts.filter(Boolean).join("; ");
}

/** What an allocation is, and where it is at moment `t`. @param {Allocation} of @param {number} t */
function describeAllocation(of, t) {
  const stay = stayAt(of, t);
  let where = `freed at record ${grouped(of.stays[of.stays.length - 1].to)}`;
  if (stay) where = stay.page === null ? "parked on the host" : placeOf(stay);
  else if (t < of.stays[0].from) where = `not allocated until record ${grouped(of.stays[0].from)}`;
  return [
    of.label,
    `${human(of.size)} (${grouped(of.size)} bytes), id ${of.id}`,
    where,
    stay && isBound(of, t) && "bound: it cannot move",
    stay?.before && `moved here from ${placeOf(stay.before)}`,
  ].filter(Boolean).join("\n");
}
