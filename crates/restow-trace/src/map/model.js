// The journal, arranged so that any moment is one pass over flat arrays. Moment `t` is the state
// after the first `t` records, and what begins at `from` and ends at `to` is there if from <= t < to.

/** @typedef {number | string} Name An id. One too large for a number is a string. */
/** @typedef {{title: string, notes: string[], records: Name[], labels: string[]}} Data What mod.rs writes. */
/** @typedef {{index: number, id: Name, size: number, label: string, stays: Stay[], bindings: number[]}} Allocation
 * `bindings` has the moments at which it became bound and unbound, in turn. */
/** @typedef {{of: Allocation, page: Name | null, offset: number, from: number, to: number, before: Stay | null}} Stay
 * The time that an allocation spends in one place. With no page, it is parked on the host. `before`
 * is where it moved from. */
/** @typedef {{at: number, page: Name, offset: number, size: number, backs: boolean, isLent?: boolean}} Backing
 * Memory that is lent leaves one range and backs another, and the driver has no part in it. */
/** @typedef {{from: number, to: number, stays: Stay[], moved: number, parked: number, fetched: number}} Run
 * Moves with one cause, up to the last page that they free: the stays that they begin, and their bytes. */
/** @typedef {{of: Allocation, count: number, bytes: number}} Holder `of` is one of its allocations. */

/** Past any moment, and still a small integer, which keeps the stays compact. */
const FOREVER = 2 ** 30 - 1;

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

/** @param {Allocation} of @param {number} t */
const stayAt = (of, t) => of.stays.find(({ from, to }) => from <= t && t < to);

/** @param {Allocation} of @param {number} t */
const isBound = ({ bindings }, t) => firstWhere(bindings.length, (index) => bindings[index] > t) % 2 === 1;

/** Allocations have one holder if they have one label, or else one size. @param {Allocation} of */
const holderKey = (of) => of.label || of.size;

class Model {
  /** @type {Allocation[]} */ allocations = [];
  /** @type {Stay[]} In the order that they begin. */ stays = [];
  /** @type {Backing[]} */ backings = [];
  /** @type {number[]} The moments at which a step ends. */ steps = [];
  /** @type {Run[]} */ runs = [];
  /** The bytes at each moment. What is parked is also live. */
  live = [0];
  parked = [0];
  reserved = [0];

  /** @param {Data} data */
  constructor({ records, labels }) {
    let [at, live, parked, reserved] = [0, 0, 0, 0];
    const name = () => records[at++];
    const number = () => Number(records[at++]);
    /** @type {Map<Allocation, number>} */
    const depths = new Map();
    /** @type {Run | undefined} The run that the last record was part of. */
    let run;
    while (at < records.length) {
      const [kind, now] = [String(name()), this.live.length];
      if (!"mhei+-".includes(kind)) run = undefined;
      if (kind === "a") {
        /** @type {Allocation} */
        const of = { index: this.allocations.length, id: name(), size: number(), label: "", stays: [], bindings: [] };
        this.settle(of, name(), number(), now);
        of.label = labels[number()];
        this.allocations.push(of);
        live += of.size;
      } else if (kind === "f") {
        const { size, stays } = this.allocations[number()];
        const last = stays[stays.length - 1];
        last.to = now;
        live -= size;
        if (last.page === null) parked -= size;
      } else if (kind === "p" || kind === "u") {
        const of = this.allocations[number()];
        const before = depths.get(of) ?? 0;
        depths.set(of, before + (kind === "p" ? 1 : -1));
        if (before === 0 || depths.get(of) === 0) of.bindings.push(now);
      } else if (kind === "m" || kind === "e" || kind === "i") {
        const of = this.allocations[number()];
        if (!run) {
          run = { from: now, to: now, stays: [], moved: 0, parked: 0, fetched: 0 };
          this.runs.push(run);
        }
        run.stays.push(kind === "e" ? this.settle(of, null, 0, now) : this.settle(of, name(), number(), now));
        run[/** @type {const} */ ({ m: "moved", e: "parked", i: "fetched" })[kind]] += of.size;
        parked += { m: 0, e: of.size, i: -of.size }[kind];
        run.to = now;
      } else if (kind === "+" || kind === "-") {
        const backing = { at: now, page: name(), offset: number(), size: number(), backs: kind === "+" };
        this.backings.push(backing);
        reserved += backing.backs ? backing.size : -backing.size;
        if (run && !backing.backs) run.to = now;
      } else if (kind === "t") {
        const [from, to] = [0, 1].map(() => ({ at: now, page: name(), offset: number(), isLent: true }));
        const size = number();
        this.backings.push({ ...from, size, backs: false }, { ...to, size, backs: true });
      } else if (kind === "s") {
        this.steps.push(now);
      }
      this.live.push(live);
      this.parked.push(parked);
      this.reserved.push(reserved);
    }
    this.end = this.live.length - 1;
    /** @param {number[]} series */
    const peak = (series) => series.reduce((best, value, t) => (value > series[best] ? t : best), 0);
    this.peakLive = peak(this.live);
    this.peakReserved = peak(this.reserved);
    this.mostParked = this.parked[peak(this.parked)];
    // A manager's present state only ever grows, and has its bindings last.
    if (this.live[this.end] === this.live[this.peakLive]) this.peakLive = this.end;
  }

  /** Ends an allocation's stay, if it has one, and begins the next.
   * @param {Allocation} of @param {Name | null} page @param {number} offset @param {number} from */
  settle(of, page, offset, from) {
    const before = of.stays.at(-1) ?? null;
    if (before) before.to = from;
    const stay = { of, page, offset, from, to: FOREVER, before };
    of.stays.push(stay);
    this.stays.push(stay);
    return stay;
  }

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

  /** The last run to have begun, if it is near. @param {number} t @returns {Run | undefined} */
  recentRun(t) {
    const run = this.runs[firstWhere(this.runs.length, (index) => this.runs[index].from > t) - 1];
    return run && t - run.to <= Math.max(2, this.end / 500) ? run : undefined;
  }

  /** Who holds memory, the largest first. @param {number} t @returns {Holder[]} */
  holdersAt(t) {
    /** @type {Map<Name, Holder>} */
    const holders = new Map();
    for (const { of } of this.staysAt(t)) {
      const holder = holders.get(holderKey(of)) ?? { of, count: 0, bytes: 0 };
      holder.count += 1;
      holder.bytes += of.size;
      holders.set(holderKey(of), holder);
    }
    return [...holders.values()].sort((a, b) => b.bytes - a.bytes);
  }
}
