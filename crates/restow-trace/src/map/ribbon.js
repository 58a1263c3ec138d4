// Lays out the memory of one moment like text: all to one scale, wrapping from row to row. Each byte
// that is held from the driver appears once, at its home, and each further place follows the pages.
// A position counts pixels along that ribbon.

/** @typedef {{name: string, low: number, high: number, start: number}} Strip
 * The offsets from `low` to `high` of a page or a further place, drawn in one piece from position `start`. */
/** @typedef {Segment & {strip: Strip}} Laid */
/** @typedef {{stay: Stay, from: number, to: number, isStitched: boolean}} Block
 * The positions of an allocation. A stitched one has a block in each hole that it borrowed. */
/** @typedef {{place: Place, start: number, count: number, bytes: number}} Section A place's heading, and what it holds. */

class Ribbon {
  static ROW = 15;
  /** From the top of one row to the top of the next. */
  static PITCH = 18;

  t = 0;
  width = 1;
  height = 0;
  bytesPerPixel = 1;
  /** @type {Stay[]} */ stays = [];
  /** @type {PackedCopy[]} */ copies = [];
  /** @type {Transfer[]} Those of the recent run that have happened, the largest first. */ recent = [];
  /** @type {Strip[]} The memory in the pages. */ held = [];
  /** @type {Strip[]} Where the recent moves started, if that memory has been released since. */ released = [];
  /** @type {Strip[]} One for each further place. */ away = [];
  /** @type {Map<Name, Laid[]>} The memory behind each page's addresses, by offset. */ backing = new Map();
  /** @type {Block[]} */ blocks = [];
  /** @type {Laid[]} The pieces that hold no allocation. */ idle = [];
  /** @type {Section[]} None unless the run uses a further place. */ sections = [];

  /** @param {Model} model */
  constructor(model) {
    this.model = model;
  }

  /** Lays out moment `t`, so that it fits in `rows`. @param {number} t @param {number} width @param {number} rows */
  arrange(t, width, rows) {
    const { model } = this;
    this.t = t;
    this.width = width;
    this.stays = presentAt(model.stays, t);
    this.copies = presentAt(model.copies, t);
    const recent = model.recentRun(t)?.transfers.filter((transfer) => transfer.at <= t) ?? [];
    this.recent = recent.sort((a, b) => b.of.size - a.of.size);
    this.findHeld();
    this.findReleased();
    const places = [...model.away.keys()];
    this.away = places.map((place) => ({ name: place.key, low: 0, high: model.bytesIn(place, t), start: 0 }));
    this.sections = (places.length ? [DEVICE, ...places] : []).map((place) => {
      const count = this.stays.filter((stay) => (stay.place === PACKED ? DEVICE : stay.place) === place).length;
      return { place, start: 0, count, bytes: model.bytesIn(place, t) };
    });
    // Each place has a row for its heading, and all but the last leave part of a row empty.
    this.placeStrips(Math.max(1, rows - this.sections.length - places.length) * width - 1);
    this.findBlocks();
  }

  findHeld() {
    const segments = presentAt(this.model.memory.segments, this.t);
    segments.sort((a, b) => a.piece.rank - b.piece.rank || a.home - b.home);
    this.held = [];
    this.backing = new Map();
    for (const segment of segments) {
      const name = String(segment.piece.page);
      let strip = this.held.at(-1);
      if (strip?.name !== name || strip.high !== segment.home) {
        strip = { name, low: segment.home, high: segment.home, start: 0 };
        this.held.push(strip);
      }
      strip.high += segment.size;
      if (!this.backing.has(segment.page)) this.backing.set(segment.page, []);
      this.backing.get(segment.page)?.push({ ...segment, strip });
    }
    for (const laid of this.backing.values()) laid.sort((a, b) => a.offset - b.offset);
  }

  /** An arrow needs a place to start, even if the memory there has gone back to the driver. */
  findReleased() {
    const sources = this.moves.map((move) => move.source).filter(({ of, page, offset }) => of.size && !this.behind(page, offset + of.size / 2));
    sources.sort((a, b) => Number(a.page) - Number(b.page) || a.offset - b.offset);
    // Sources that lie close share a strip, or a cleanup of small allocations would make thousands.
    const close = this.model.mostHeld / 100;
    this.released = [];
    for (const { of, page, offset } of sources) {
      const last = this.released.at(-1);
      if (last?.name === String(page) && offset <= last.high + Math.max(of.size, close)) last.high = Math.max(last.high, offset + of.size);
      else this.released.push({ name: String(page), low: offset, high: offset + of.size, start: 0 });
    }
  }

  /** Chooses the scale, and gives each strip and heading its position. The peak fills the room, and other
   * moments have its scale unless they need more gaps. @param {number} room In pixels. */
  placeStrips(room) {
    const { model, width } = this;
    const onDevice = [...this.held, ...this.released];
    // The gaps take a quarter of the room at most. One within a page stands for addresses with no memory.
    const pageGap = Math.min(8, room / 8 / model.memory.mostPages);
    const innerGap = Math.min(2, room / 8 / Math.max(1, onDevice.length));
    const gaps = onDevice.map(({ name }, index) => (name !== onDevice[index + 1]?.name && index < this.held.length ? pageGap : innerGap));
    const bytes = sum([...onDevice, ...this.away], ({ low, high }) => high - low);
    this.bytesPerPixel = Math.max(
      Math.max(1, model.mostHeld) / (room - pageGap * model.memory.mostPages),
      bytes / (room - sum(gaps, (gap) => gap)),
    );
    let position = this.sections.length ? width : 0;
    for (const [index, strip] of onDevice.entries()) {
      // A strip starts on a whole pixel, if the gap before it can spare that.
      strip.start = gaps[index - 1] >= 2 ? Math.floor(position) : position;
      position = this.along(strip, strip.high) + (index + 1 < gaps.length ? gaps[index] : 0);
    }
    for (const [index, strip] of this.away.entries()) {
      this.sections[index + 1].start = Math.ceil(position / width) * width;
      strip.start = this.sections[index + 1].start + width;
      position = this.along(strip, strip.high);
    }
    this.height = Math.ceil(position / width) * Ribbon.PITCH;
  }

  findBlocks() {
    this.blocks = [];
    /** @type {Set<Piece>} */
    const busy = new Set();
    const filled = this.away.map(() => 0);
    /** @type {(Stay & {size?: number})[]} A packed allocation is drawn as its copy. */
    const drawn = [...this.stays.filter((stay) => stay.place !== PACKED), ...this.copies];
    for (const stay of drawn) {
      const { of, place, page, offset, size = of.size } = stay;
      if (!size) continue;
      if (AWAY.includes(place)) {
        const index = this.away.findIndex((strip) => strip.name === place.key);
        const from = this.along(this.away[index], filled[index]);
        filled[index] += of.size;
        this.blocks.push({ stay, from, to: this.along(this.away[index], filled[index]), isStitched: false });
        continue;
      }
      const [backing, end] = [this.backing.get(page) ?? [], offset + size];
      for (let index = segmentIndex(backing, offset); backing[index]?.offset < end; index++) {
        const laid = backing[index];
        const [from, to] = [this.within(laid, Math.max(offset, laid.offset)), this.within(laid, Math.min(end, laid.offset + laid.size))];
        const last = this.blocks.at(-1);
        if (last?.stay === stay && last.to === from) last.to = to;
        else this.blocks.push({ stay, from, to, isStitched: isLent(laid) });
        busy.add(laid.piece);
      }
    }
    this.idle = [...this.backing.values()].flat().filter((laid) => !busy.has(laid.piece));
  }

  /** The recent moves within the device, the largest first. */
  get moves() {
    return this.recent.filter((transfer) => transfer.way === WAYS.m);
  }

  get pageCount() {
    return new Set(this.held.map((strip) => strip.name)).size;
  }

  /** The position of an offset in a strip. @param {Strip} strip @param {number} offset */
  along(strip, offset) {
    return strip.start + (offset - strip.low) / this.bytesPerPixel;
  }

  /** The offset at a position of a strip. @param {Strip} strip @param {number} position */
  offsetAt(strip, position) {
    return Math.round(strip.low + (position - strip.start) * this.bytesPerPixel);
  }

  /** The position of an address that a segment serves. @param {Laid} laid @param {number} offset */
  within(laid, offset) {
    return this.along(laid.strip, laid.home + (offset - laid.offset));
  }

  /** The memory behind an address, if there is any. @param {Name} page @param {number} offset */
  behind(page, offset) {
    const backing = this.backing.get(page) ?? [];
    const laid = backing.at(segmentIndex(backing, offset));
    return laid && laid.offset <= offset ? laid : undefined;
  }

  /** The position of an address, or NaN if it is not shown. `page` may be the key of a further place.
   * @param {Name} page @param {number} offset */
  position(page, offset) {
    const laid = this.behind(page, offset);
    return laid ? this.within(laid, offset) : this.homePosition(String(page), offset);
  }

  /** The position of a byte by its home. @param {string} name @param {number} offset */
  homePosition(name, offset) {
    const strip = [...this.held, ...this.released, ...this.away].find((it) => it.name === name && it.low <= offset && offset < it.high);
    return strip ? this.along(strip, offset) : NaN;
  }

  /** The home of the first byte at or after a position. @param {number} position @returns {[string, number] | undefined} */
  homeFrom(position) {
    const strip = [...this.held, ...this.released, ...this.away].find((it) => this.along(it, it.high) > position);
    return strip && [strip.name, Math.min(strip.high - 1, Math.max(strip.low, this.offsetAt(strip, position)))];
  }

  /** A stay of each allocation that takes room, in the order of the ribbon. */
  inOrder() {
    return [...new Map(this.blocks.toSorted((a, b) => a.from - b.from).map(({ stay }) => [stay.of, stay])).values()];
  }

  /** What lies at a position, in words, and the allocation if it is one.
   * @param {number} position @returns {{text: string, of?: Allocation}} */
  find(position) {
    /** @param {Strip} strip */
    const covers = (strip) => strip.start <= position && position < this.along(strip, strip.high);
    const released = this.released.find(covers);
    if (released) return { text: `released: no memory is behind this part of page ${released.name} any more` };

    // The nearest allocation within half a pixel, or else the hole between the nearest two.
    const strip = this.held.find(covers);
    let [low, high, reach] = [strip?.start ?? 0, strip ? this.along(strip, strip.high) : 0, 0.5];
    let found;
    for (const block of this.blocks) {
      const distance = Math.max(block.from - position, position - block.to, 0);
      if (distance < reach) [reach, found] = [distance, block];
      if (block.to <= position) low = Math.max(low, block.to);
      else high = Math.min(high, block.from);
    }
    if (found) return { text: this.describe(found.stay.of), of: found.stay.of };
    if (!strip) return { text: "" };
    const [start, end] = [low, high].map((edge) => this.offsetAt(strip, edge));
    const isIdle = this.idle.some((laid) => this.within(laid, laid.offset) <= position && position < this.within(laid, laid.offset + laid.size));
    return { text: `hole of ${human(end - start)}\npage ${strip.name}, offset ${grouped(start)}${isIdle ? "\nidle: a cleanup would return this memory" : ""}` };
  }

  /** What an allocation is, where it is now, and which holes it borrowed. @param {Allocation} of */
  describe(of) {
    const parts = this.blocks.filter((block) => block.stay.of === of && block.isStitched).length;
    return describeAllocation(of, this.t, parts, this.copies.find((copy) => copy.of === of));
  }
}
