// The journal, arranged so that any moment is one pass over flat arrays. Moment `t` is the state
// after the first `t` records, and what begins at `from` and ends at `to` is there if from <= t < to.

/** @typedef {number | string} Name An id. One too large for a number is a string. */
/** @typedef {{title: string, notes: string[], failure: string | null, hostBytes: number | null, savedBytes: number,
 *   records: Name[], labels: string[]}} Data What mod.rs writes. */
/** @typedef {{index: number, id: Name, size: number, label: string, stays: Stay[], bindings: number[]}} Allocation
 * `bindings` has the moments at which it became bound and unbound, in turn. */
/** @typedef {{of: Allocation, place: Place, page: Name, offset: number, from: number, to: number, before: Stay | null}} Stay
 * The time that an allocation spends at one address, or in a further place, whose key is then its `page`.
 * `before` is where it came from. */
/** @typedef {Stay & {size: number}} PackedCopy The time that an allocation's packed copy spends at one address. */
/** @typedef {{way: Way, of: Allocation, at: number, source: Stay, target: Stay}} Transfer One move, copy or trip. */
/** @typedef {{from: number, to: number, transfers: Transfer[], bytes: Map<Way, number>}} Run
 * The transfers that have one cause, in order, up to the last page that they free. */
/** @typedef {{of: Allocation, count: number, bytes: number, places: Map<Place, number>}} Holder `of` is one of its allocations. */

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

/** @template Item @param {Item[]} items @param {(item: Item) => number} amount */
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);

/** @template Key @param {Map<Key, number>} totals @param {Key} key @param {number} amount */
const addTo = (totals, key, amount) => totals.set(key, (totals.get(key) ?? 0) + amount);

/** @template {{from: number, to: number}} Item @param {Item[]} items In the order that they begin. @param {number} t */
function presentAt(items, t) {
  const begun = firstWhere(items.length, (index) => items[index].from > t);
  const present = [];
  for (let index = 0; index < begun; index++) {
    if (items[index].to > t) present.push(items[index]);
  }
  return present;
}

/** @param {Allocation} of @param {number} t */
const stayAt = (of, t) => of.stays.find(({ from, to }) => from <= t && t < to);

/** Where an allocation is after the last record so far. @param {Allocation} of */
const placeNow = (of) => of.stays[of.stays.length - 1].place;

/** @param {Allocation} of @param {number} t */
const isBound = ({ bindings }, t) => firstWhere(bindings.length, (index) => bindings[index] > t) % 2 === 1;

/** Allocations have one holder if they have one label, or else one size. @param {Allocation} of */
const holderKey = (of) => of.label || of.size;

class Model {
  /** @type {Allocation[]} */ allocations = [];
  /** @type {Stay[]} In the order that they begin. */ stays = [];
  /** @type {PackedCopy[]} In the order that they begin. */ copies = [];
  /** @type {Map<Allocation, PackedCopy>} Those that exist after the last record so far. */ latestCopies = new Map();
  memory = new Memory();
  /** @type {number[]} The moments at which a step ends. */ steps = [];
  /** @type {Run[]} */ runs = [];
  /** @type {Map<Way, number>} The bytes that went each way. */ traffic = new Map();
  /** The bytes at each moment. What is in a further place is also live. */
  live = [0];
  reserved = [0];
  /** The bytes in the pages that hold something: allocations, and packed copies. */
  onDevice = [0];
  packedBytes = 0;
  mostPacked = 0;
  /** @type {Map<Place, number[]>} The same for each further place that the run uses. */ away = new Map();

  /** @param {Data} data */
  constructor({ records, labels, failure, title, notes }) {
    let [at, reserved] = [0, 0];
    const name = () => records[at++];
    const number = () => Number(records[at++]);
    /** @type {Map<Allocation, number>} */
    const depths = new Map();
    /** @type {Map<Place, number>} */
    const bytes = new Map();
    /** @type {Run | undefined} The run that the last record was part of. */
    let run;
    /** Takes an allocation one way, which may lead to another place than the way's own.
     * @param {Way} way @param {Allocation} of @param {number} now */
    const travel = (way, of, now, to = way.to) => {
      const source = of.stays[of.stays.length - 1];
      let target = source;
      if (to === DEVICE) target = this.settle(of, DEVICE, name(), number(), now);
      else if (to) target = this.settle(of, to, to.key, 0, now);
      addTo(bytes, source.place, -of.size);
      addTo(bytes, target.place, of.size);
      run = this.extend(run, { way, of, at: now, source, target });
    };
    while (at < records.length) {
      const [kind, now] = [String(name()), this.live.length];
      const way = WAYS[kind];
      if (!way && !"+-kd".includes(kind)) run = undefined;
      // An operation ends the run that it caused, and changes nothing that the map shows.
      if (kind === "o") continue;
      let live = this.live[now - 1];
      if (kind === "a") {
        /** @type {Allocation} */
        const of = { index: this.allocations.length, id: name(), size: number(), label: "", stays: [], bindings: [] };
        this.settle(of, DEVICE, name(), number(), now);
        of.label = labels[number()];
        this.allocations.push(of);
        addTo(bytes, DEVICE, of.size);
        live += of.size;
      } else if (kind === "f") {
        const of = this.allocations[number()];
        const last = of.stays[of.stays.length - 1];
        last.to = now;
        this.endCopy(of, now);
        addTo(bytes, last.place, -of.size);
        live -= of.size;
      } else if (kind === "p" || kind === "u") {
        const of = this.allocations[number()];
        const before = depths.get(of) ?? 0;
        depths.set(of, before + (kind === "p" ? 1 : -1));
        if (before === 0 || depths.get(of) === 0) of.bindings.push(now);
      } else if (way) {
        const of = this.allocations[number()];
        if (kind === "e" && this.latestCopies.has(of)) travel(WAYS.keepPacked, of, now);
        else travel(kind === "i" && placeNow(of) === PACKED ? WAYS.unpack : way, of, now);
      } else if (kind === "k") {
        const of = this.allocations[number()];
        const hasMoved = this.endCopy(of, now);
        this.beginCopy({ of, place: PACKED, size: number(), page: name(), offset: number(), from: now, to: FOREVER, before: null });
        if (placeNow(of) === HOST) travel(WAYS.i, of, now, PACKED);
        else if (hasMoved) addTo(this.traffic, WAYS.m, this.copies[this.copies.length - 1].size);
        else travel(WAYS.pack, of, now);
      } else if (kind === "d") {
        const of = this.allocations[number()];
        this.endCopy(of, now);
        // A copy also goes just before its allocation is freed, which is no trip to the host.
        const isFreedNext = records[at] === "f" && records[at + 1] === of.index;
        if (placeNow(of) === PACKED && !isFreedNext) travel(WAYS.e, of, now);
      } else if (kind === "+" || kind === "-") {
        const [page, offset, size] = [name(), number(), number()];
        this.memory[kind === "+" ? "back" : "release"](page, offset, size, now);
        reserved += kind === "+" ? size : -size;
        if (run && kind === "-") run.to = now;
      } else if (kind === "t") {
        this.memory.lend([name(), number()], [name(), number()], number(), now);
      } else if (kind === "s") {
        this.steps.push(now);
      }
      this.live.push(live);
      this.reserved.push(reserved);
      this.onDevice.push((bytes.get(DEVICE) ?? 0) + this.packedBytes);
      for (const place of AWAY) {
        if (bytes.has(place) && !this.away.has(place)) this.away.set(place, Array(now).fill(0));
        this.away.get(place)?.push(bytes.get(place) ?? 0);
      }
    }
    this.end = this.live.length - 1;
    /** @param {number[]} series */
    const peak = (series) => series.reduce((best, value, t) => (value > series[best] ? t : best), 0);
    this.peakLive = peak(this.live);
    this.peakReserved = peak(this.reserved);
    // A manager's present state only ever grows, and has its bindings last.
    if (this.live[this.end] === this.live[this.peakLive]) this.peakLive = this.end;
    /** The moment that the page opens at, and lists the holders of. */
    this.focus = failure === null ? this.peakLive : this.end;

    const away = [...this.away.values()];
    /** All that is drawn at each moment: the reserved bytes, and those in further places. */
    this.held = away.length ? this.reserved.map((reserved, t) => reserved + sum(away, (series) => series[t])) : this.reserved;
    this.mostHeld = this.held[peak(this.held)];
    /** The ways that carried traffic in this run. */
    this.ways = Object.values(WAYS).filter((way) => way.traffic && this.traffic.has(way));
    /** Only the stable layout lends memory. A run of it that never did is known by its settings. */
    this.isStable = this.memory.hasLent || [title, ...notes].some((text) => text.includes("with the stable layout"));
  }

  /** Ends an allocation's stay, if it has one, and begins the next.
   * @param {Allocation} of @param {Place} place @param {Name} page @param {number} offset @param {number} from */
  settle(of, place, page, offset, from) {
    const before = of.stays.at(-1) ?? null;
    if (before) before.to = from;
    const stay = { of, place, page, offset, from, to: FOREVER, before };
    of.stays.push(stay);
    this.stays.push(stay);
    return stay;
  }

  /** @param {PackedCopy} copy */
  beginCopy(copy) {
    this.copies.push(copy);
    this.latestCopies.set(copy.of, copy);
    this.packedBytes += copy.size;
    this.mostPacked = Math.max(this.mostPacked, this.packedBytes);
  }

  /** Ends an allocation's packed copy, and says whether it had one. @param {Allocation} of @param {number} now */
  endCopy(of, now) {
    const copy = this.latestCopies.get(of);
    if (!copy) return false;
    copy.to = now;
    this.packedBytes -= copy.size;
    return this.latestCopies.delete(of);
  }

  /** Whether any allocation is ever anywhere but plain on the device. */
  get hasPlaces() {
    return this.away.size > 0 || this.copies.length > 0;
  }

  /** Adds a transfer to the open run, or to a new one. @param {Run | undefined} open @param {Transfer} transfer */
  extend(open, transfer) {
    /** @type {Run} */
    const run = open ?? { from: transfer.at, to: transfer.at, transfers: [], bytes: new Map() };
    if (!open) this.runs.push(run);
    run.transfers.push(transfer);
    run.to = transfer.at;
    addTo(run.bytes, transfer.way, transfer.of.size);
    addTo(this.traffic, transfer.way, transfer.of.size);
    return run;
  }

  /** The bytes that are drawn in a place. @param {Place} place @param {number} t */
  bytesIn(place, t) {
    return (place === DEVICE ? this.onDevice : this.away.get(place))?.[t] ?? 0;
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
    for (const { of, place } of presentAt(this.stays, t)) {
      const holder = holders.get(holderKey(of)) ?? { of, count: 0, bytes: 0, places: new Map() };
      addTo(holder.places, place, of.size);
      holder.count += 1;
      holder.bytes += of.size;
      holders.set(holderKey(of), holder);
    }
    return [...holders.values()].sort((a, b) => b.bytes - a.bytes);
  }
}
