// The journal, arranged so that any moment is one pass over flat arrays. Moment `t` is the state
// after the first `t` records, and what begins at `from` and ends at `to` is there if from <= t < to.

/** @typedef {number | string} Name An id. One too large for a number is a string. */
/** @typedef {{id: Name, size: number, label: number, stay: Stay, bindings: number[]}} Allocation
 * `bindings` has the moments at which it became bound and unbound, in turn. */
/** @typedef {{of: Allocation, page: Name, offset: number, from: number, to: number, before: Stay | null}} Stay
 * The time that an allocation spends in one place. `before` is where it moved from. */
/** @typedef {{at: number, page: Name, offset: number, size: number, backs: boolean}} Backing */
/** @typedef {{label: number, of: Allocation, count: number, bytes: number}} Holder */

/** @param {number} bytes */
function human(bytes) {
  const power = Math.min(6, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power ? 2 : 0)} ${unit}`;
}

/** @param {number} count */
const grouped = (count) => count.toLocaleString("en");

/** The first index at which `holds` is true, given that it stays true from there on.
 * @param {number} length @param {(index: number) => boolean} holds */
function firstWhere(length, holds) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (holds(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

class Model {
  /** @type {Allocation[]} */ allocations = [];
  /** @type {Stay[]} In the order that they begin. */ stays = [];
  /** @type {Backing[]} */ backings = [];
  /** @type {number[]} The moments at which a step ends. */ steps = [];
  /** @type {{from: number, to: number, bytes: number}[]} Runs of moves with one cause. */ bursts = [];
  live = [0];
  reserved = [0];

  /** @param {{records: any[], labels: string[]}} data */
  constructor({ records, labels }) {
    this.labels = labels;
    let [at, live, reserved, moving] = [0, 0, 0, false];
    const next = () => records[at++];
    /** @type {Map<Allocation, number>} */
    const depths = new Map();
    while (at < records.length) {
      const [kind, now] = [next(), this.live.length];
      if (kind === "a") {
        const of = { id: next(), size: next(), label: 0, stay: null, bindings: [] };
        this.settle(of, next(), next(), now);
        of.label = next();
        this.allocations.push(of);
        live += of.size;
      } else if (kind === "f") {
        const of = this.allocations[next()];
        of.stay.to = Math.min(of.stay.to, now);
        live -= of.size;
      } else if (kind === "e") {
        this.allocations[next()].stay.to = now;
      } else if (kind === "i") {
        this.settle(this.allocations[next()], next(), next(), now);
      } else if (kind === "p" || kind === "u") {
        const of = this.allocations[next()];
        const before = depths.get(of) ?? 0;
        depths.set(of, before + (kind === "p" ? 1 : -1));
        if (before === 0 || depths.get(of) === 0) of.bindings.push(now);
      } else if (kind === "m") {
        const of = this.allocations[next()];
        of.stay.to = now;
        this.settle(of, next(), next(), now);
        if (!moving) this.bursts.push({ from: now, to: now, bytes: 0 });
        const burst = this.bursts.at(-1);
        burst.to = now;
        burst.bytes += of.size;
      } else if (kind === "+" || kind === "-") {
        const backing = { at: now, page: next(), offset: next(), size: next(), backs: kind === "+" };
        this.backings.push(backing);
        reserved += backing.backs ? backing.size : -backing.size;
      } else if (kind === "s") {
        this.steps.push(now);
      }
      moving = kind === "m" || (moving && (kind === "+" || kind === "-"));
      this.live.push(live);
      this.reserved.push(reserved);
    }
    this.end = this.live.length - 1;
    /** @param {number[]} series */
    const peak = (series) => series.reduce((best, value, t) => (value > series[best] ? t : best), 0);
    this.peakLive = peak(this.live);
    this.peakReserved = peak(this.reserved);
    // A manager's present state only ever grows, and has its bindings last.
    if (this.live[this.end] === this.live[this.peakLive]) this.peakLive = this.end;
  }

  /** @param {Allocation} of @param {Name} page @param {number} offset @param {number} from */
  settle(of, page, offset, from) {
    of.stay = { of, page, offset, from, to: this.FOREVER, before: of.stay };
    this.stays.push(of.stay);
  }

  /** Past any moment, and still a small integer, which keeps the stays compact. */
  FOREVER = 2 ** 30 - 1;

  /** @param {number} t */
  staysAt(t) {
    const begun = firstWhere(this.stays.length, (index) => this.stays[index].from > t);
    const present = [];
    for (let index = 0; index < begun; index++) {
      if (this.stays[index].to > t) present.push(this.stays[index]);
    }
    return present;
  }

  /** The backed ranges of each page, as sorted edges: start, end, start, end.
   * @param {number} t @returns {Map<Name, number[]>} */
  pagesAt(t) {
    // Backing and unbacking a range both flip it, so each just toggles its two edges.
    /** @type {Map<Name, Set<number>>} */
    const pages = new Map();
    for (const { at, page, offset, size } of this.backings) {
      if (at > t) break;
      const edges = pages.get(page) ?? new Set();
      for (const edge of [offset, offset + size]) if (!edges.delete(edge)) edges.add(edge);
      if (edges.size) pages.set(page, edges);
      else pages.delete(page);
    }
    return new Map([...pages].map(([page, edges]) => [page, [...edges].sort((a, b) => a - b)]));
  }

  /** @param {Allocation} of @param {number} t */
  isBound({ bindings }, t) {
    return bindings.length > 0 && firstWhere(bindings.length, (index) => bindings[index] > t) % 2 === 1;
  }

  /** The moment from which moves count as recent: the start of the last run, if it is near.
   * @param {number} t */
  recentFrom(t) {
    const burst = this.bursts[firstWhere(this.bursts.length, (index) => this.bursts[index].from > t) - 1];
    return burst && t - burst.to <= Math.max(2, this.end / 500) ? burst.from : Infinity;
  }

  /** Who holds most, by label. Allocations with no label go by size.
   * @param {number} t @returns {Holder[]} */
  holdersAt(t) {
    const holders = new Map();
    for (const { of } of this.staysAt(t)) {
      const key = of.label ? -of.label : of.size;
      if (!holders.has(key)) holders.set(key, { label: of.label, of, count: 0, bytes: 0 });
      holders.get(key).count += 1;
      holders.get(key).bytes += of.size;
    }
    return [...holders.values()].sort((a, b) => b.bytes - a.bytes);
  }
}
