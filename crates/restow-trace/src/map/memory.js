// Follows the driver's memory through a journal. The stable layout lends idle memory to a second
// address, so each byte has a home, where the driver first put it, and an address that it serves now.

/** @typedef {{page: Name, rank: number}} Piece What one `+` record took from the driver. Pages are drawn in order of `rank`. */
/** @typedef {{piece: Piece, home: number, size: number}} Part Some of a piece, from offset `home` of the piece's page. */
/** @typedef {Part & {page: Name, offset: number, from: number, to: number}} Segment
 * A part, and the address that it serves from moment `from` until moment `to`. */

/** @param {Segment} segment */
const isLent = ({ piece, home, page, offset }) => page !== piece.page || offset !== home;

/** The index of the first segment that ends after `offset`. @param {Segment[]} segments Sorted by offset. @param {number} offset */
const segmentIndex = (segments, offset) => firstWhere(segments.length, (index) => segments[index].offset + segments[index].size > offset);

class Memory {
  /** @type {Segment[]} In the order that they begin. */ segments = [];
  /** @type {Map<Name, Segment[]>} What backs each page after the last record so far, by offset. */ latest = new Map();
  /** @type {Map<Name, {rank: number, bytes: number}>} The bytes at home in each page that has any. */ homes = new Map();
  pieces = 0;
  mostPages = 1;
  hasLent = false;

  /** @param {Name} page @param {number} offset @param {number} size @param {number} now */
  back(page, offset, size, now) {
    const home = this.homes.get(page) ?? { rank: this.pieces, bytes: 0 };
    home.bytes += size;
    this.homes.set(page, home);
    this.pieces += 1;
    this.mostPages = Math.max(this.mostPages, this.homes.size);
    this.give(page, offset, { piece: { page, rank: home.rank }, home: offset, size }, now);
  }

  /** @param {Name} page @param {number} offset @param {number} size @param {number} now */
  release(page, offset, size, now) {
    for (const part of this.take(page, offset, size, now)) {
      const home = this.homes.get(part.piece.page);
      if (home) home.bytes -= part.size;
      if (!home?.bytes) this.homes.delete(part.piece.page);
    }
  }

  /** @param {[Name, number]} source @param {[Name, number]} target @param {number} size @param {number} now */
  lend(source, [page, start], size, now) {
    let offset = start;
    for (const part of this.take(...source, size, now)) {
      this.give(page, offset, part, now);
      offset += part.size;
    }
    this.hasLent = true;
  }

  /** Takes the memory from behind a range of addresses.
   * @param {Name} page @param {number} offset @param {number} size @param {number} now @returns {Part[]} */
  take(page, offset, size, now) {
    const [backing, end] = [this.latest.get(page) ?? [], offset + size];
    const first = segmentIndex(backing, offset);
    const count = firstWhere(backing.length, (index) => backing[index].offset >= end) - first;
    return backing.splice(first, count).map((segment) => {
      segment.to = now;
      /** @param {number} low @param {number} high */
      const cut = (low, high) => ({ piece: segment.piece, home: segment.home + (low - segment.offset), size: high - low });
      const [low, high] = [segment.offset, segment.offset + segment.size];
      if (low < offset) this.give(page, low, cut(low, offset), now);
      if (end < high) this.give(page, end, cut(end, high), now);
      return cut(Math.max(low, offset), Math.min(high, end));
    });
  }

  /** Puts a part behind an address, joined with its neighbours from the same piece.
   * @param {Name} page @param {number} offset @param {Part} part @param {number} now */
  give(page, offset, { piece, home, size }, now) {
    const backing = this.latest.get(page) ?? [];
    this.latest.set(page, backing);
    const added = { piece, home, size, page, offset, from: now, to: FOREVER };
    /** @param {Segment} [left] @param {Segment} [right] */
    const joins = (left, right) =>
      left && right && left.piece === right.piece && left.home + left.size === right.home && left.offset + left.size === right.offset;
    let first = segmentIndex(backing, offset);
    let end = first;
    if (joins(backing[first - 1], added)) first -= 1;
    if (joins(added, backing[end])) end += 1;
    for (const joined of backing.splice(first, end - first, added)) {
      joined.to = now;
      added.size += joined.size;
      added.home = Math.min(added.home, joined.home);
      added.offset = Math.min(added.offset, joined.offset);
    }
    this.segments.push(added);
  }
}
