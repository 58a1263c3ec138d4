// Lays out the pages of one moment like text: all to one scale, one after another, wrapping from row
// to row. A position counts pixels along that ribbon.

/** @typedef {{start: number, scale: number, low: number, high: number, edges: number[]}} Strip
 * A page's part of the ribbon. It shows the offsets from `low` to `high`, and `edges` are the backed ones. */

class Ribbon {
  static ROW = 20;
  /** From the top of one row to the top of the next. */
  static PITCH = 24;

  t = 0;
  width = 1;
  height = 0;
  bytesPerPixel = 1;
  /** @type {Stay[]} */ stays = [];
  /** @type {Stay[]} Those that the recent run has begun so far, the largest first. */ moved = [];
  /** @type {Map<Name | null, Strip>} */ strips = new Map();

  /** @param {Model} model */
  constructor(model) {
    this.model = model;
    this.mostPages = 1;
    let count = 0;
    for (const { offset, backs, isLent } of model.backings) {
      if (offset === 0 && !isLent) count += backs ? 1 : -1;
      this.mostPages = Math.max(this.mostPages, count);
    }
  }

  /** Lays out moment `t`. The scale is the same at every moment: the peak fills the rows.
   * @param {number} t @param {number} width @param {number} rows */
  arrange(t, width, rows) {
    this.t = t;
    this.width = width;
    this.stays = this.model.staysAt(t);
    const moved = this.model.recentRun(t)?.stays.filter((stay) => stay.from <= t) ?? [];
    this.moved = moved.sort((a, b) => b.of.size - a.of.size);
    const room = width * rows - 1;
    // Gaps, and the rounding of small pages up to a pixel, take a quarter of the room at most.
    const share = room / 4 / this.mostPages;
    const gap = Math.max(1, Math.min(8, Math.floor(share) - 1));
    const spare = Math.min(gap + 1, share) * this.mostPages;
    this.bytesPerPixel = Math.max(1, this.model.reserved[this.model.peakReserved]) / (room - spare);

    this.strips.clear();
    for (const [page, edges] of this.model.pagesAt(t)) {
      this.strips.set(page, { start: 0, scale: 0, low: edges[0], high: edges[edges.length - 1], edges });
    }
    // What a move left may have gone back to the driver since. Its arrow needs a place to start.
    for (const { of, before } of this.moved) {
      if (!before || before.page === null || !of.size) continue;
      const strip = this.strips.get(before.page) ?? { start: 0, scale: 0, low: Infinity, high: 0, edges: [] };
      strip.low = Math.min(strip.low, before.offset);
      strip.high = Math.max(strip.high, before.offset + of.size);
      this.strips.set(before.page, strip);
    }
    let start = 0;
    for (const strip of this.strips.values()) {
      // A page backed only here and there may span far more than it reserves.
      const length = Math.min(room, Math.ceil((strip.high - strip.low) / this.bytesPerPixel));
      strip.start = start;
      strip.scale = length / (strip.high - strip.low);
      start += length + gap;
    }
    this.height = Math.max(0, Math.ceil((start - gap) / width)) * Ribbon.PITCH;
  }

  get pageCount() {
    return [...this.strips.values()].filter((strip) => strip.edges.length).length;
  }

  /** The position of a byte, or NaN if its page is not shown. @param {Name | null} page @param {number} offset */
  position(page, offset) {
    const strip = this.strips.get(page);
    return strip ? strip.start + (offset - strip.low) * strip.scale : NaN;
  }

  /** The stays that take room, in the order of the ribbon, and then those that are parked. */
  inOrder() {
    /** @param {Stay} stay */
    const key = (stay) => (stay.page === null ? Number.MAX_SAFE_INTEGER : this.position(stay.page, stay.offset));
    return this.stays.filter((stay) => stay.of.size).sort((a, b) => key(a) - key(b));
  }

  /** What lies at a position, in words, and the allocation if it is one.
   * @param {number} position @returns {{text: string, of?: Allocation}} */
  find(position) {
    const [page, strip] = [...this.strips].findLast(([, { start }]) => start <= position) ?? [];
    if (!strip) return { text: "" };
    const offset = strip.low + (position - strip.start) / strip.scale;
    if (offset >= strip.high) return { text: "" };
    const edge = strip.edges.findIndex((edge) => edge > offset);
    if (edge < 0 || edge % 2 === 0) return { text: `released or lent: no memory is behind this part of page ${page}` };

    // The nearest allocation within half a pixel, or else the hole between the nearest two.
    let [low, high, reach] = [strip.edges[edge - 1], strip.edges[edge], 0.5 / strip.scale];
    let found;
    for (const stay of this.stays) {
      if (stay.page !== page || !stay.of.size) continue;
      const end = stay.offset + stay.of.size;
      const distance = Math.max(stay.offset - offset, offset - end, 0);
      if (distance < reach) [reach, found] = [distance, stay.of];
      if (end <= offset) low = Math.max(low, end);
      else high = Math.min(high, stay.offset);
    }
    const extent = `the page spans ${human(strip.edges[strip.edges.length - 1] - strip.edges[0])}`;
    if (found) return { text: `${describeAllocation(found, this.t)}\n${extent}`, of: found };
    return { text: `hole of ${human(high - low)}\npage ${page}, offset ${grouped(low)}\n${extent}` };
  }
}
