// The pages at one moment, laid out like text: all to one scale, one after another, wrapping from
// row to row. A position counts pixels along that ribbon. Only the rows in view are drawn, and what
// is thinner than a pixel is summed into it, so drawing costs the same however much is live.

/** @typedef {{start: number, scale: number, edges: number[]}} Strip A page's part of the ribbon. */

class Pages {
  static ROW = 20;
  static ROW_GAP = 4;
  /** More arrows than this hide what they point at. */
  static ARROWS = 12;
  static COLOURS = ["live", "live-other", "bound", "moved", "picked"];

  /** @type {Stay[]} */ stays = [];
  /** @type {Map<Name, Strip>} */ strips = new Map();
  /** @type {Holder | null} The holder to pick out. */ picked = null;
  zoom = 1;

  /** @param {HTMLCanvasElement} canvas @param {HTMLElement} scroller @param {Model} model */
  constructor(canvas, scroller, model) {
    this.canvas = canvas;
    this.scroller = scroller;
    this.model = model;
    this.mostPages = 1;
    let count = 0;
    for (const { offset, backs } of model.backings) {
      if (offset === 0) this.mostPages = Math.max(this.mostPages, (count += backs ? 1 : -1));
    }
  }

  /** Lays out moment `t`. The scale is the same at every moment: the peak fills the view.
   * @param {number} t */
  arrange(t) {
    const pitch = Pages.ROW + Pages.ROW_GAP;
    this.t = t;
    this.stays = this.model.staysAt(t);
    this.width = Math.max(1, this.canvas.clientWidth);
    const room = this.width * Math.floor(this.scroller.clientHeight / pitch) * this.zoom - 1;
    // Gaps, and the rounding of small pages up to a pixel, take a quarter of the room at most.
    const share = room / 4 / this.mostPages;
    const gap = Math.max(1, Math.min(8, Math.floor(share) - 1));
    const spare = Math.min(gap + 1, share) * this.mostPages;
    this.bytesPerPixel = Math.max(1, this.model.reserved[this.model.peakReserved]) / (room - spare);
    this.strips.clear();
    let start = 0;
    for (const [page, edges] of this.model.pagesAt(t)) {
      const extent = edges.at(-1) - edges[0];
      // A page backed only here and there may span far more than it reserves.
      const length = Math.min(room, Math.ceil(extent / this.bytesPerPixel));
      this.strips.set(page, { start, scale: length / extent, edges });
      start += length + gap;
    }
    this.canvas.parentElement.style.height = `${Math.ceil((start - gap) / this.width) * pitch}px`;
  }

  /** @param {Strip} strip @param {number} offset */
  position(strip, offset) {
    return strip.start + (offset - strip.edges[0]) * strip.scale;
  }

  /** Where a position is on the canvas. @param {number} position */
  point(position) {
    const row = Math.floor(position / this.width);
    return [position - row * this.width, row * (Pages.ROW + Pages.ROW_GAP) - this.scroller.scrollTop];
  }

  /** @param {CanvasRenderingContext2D} context @param {number} from @param {number} to */
  paint(context, from, to) {
    for (let at = Math.max(from, this.first); at < Math.min(to, this.last); ) {
      const [x, y] = this.point(at);
      const end = Math.min(to, (Math.floor(at / this.width) + 1) * this.width);
      context.fillRect(x, y, end - at, Pages.ROW);
      at = end;
    }
  }

  /** An index into `COLOURS`. @param {Stay} stay @param {number} recent */
  shade(stay, recent) {
    const { of } = stay;
    if (this.picked && of.label === this.picked.label && (of.label || of.size === this.picked.of.size)) return 4;
    if (this.model.isBound(of, this.t)) return 2;
    if (stay.before && stay.from >= recent) return 3;
    return (of.label || of.size % 1021) & 1;
  }

  draw() {
    const context = freshContext(this.canvas);
    const pitch = Pages.ROW + Pages.ROW_GAP;
    this.first = Math.floor(this.scroller.scrollTop / pitch) * this.width;
    this.last = this.first + (Math.ceil(this.canvas.clientHeight / pitch) + 1) * this.width;
    context.fillStyle = colour("hole");
    for (const strip of this.strips.values()) {
      for (let edge = 0; edge < strip.edges.length; edge += 2) {
        this.paint(context, this.position(strip, strip.edges[edge]), this.position(strip, strip.edges[edge + 1]));
      }
    }

    const [colours, recent] = [Pages.COLOURS.map(colour), this.model.recentFrom(this.t)];
    const cover = new Float32Array(this.last - this.first + 1);
    const shades = new Uint8Array(cover.length);
    const moved = [];
    for (const stay of this.stays) {
      const strip = this.strips.get(stay.page);
      if (!strip || !stay.of.size) continue;
      const from = this.position(strip, stay.offset);
      const to = from + stay.of.size * strip.scale;
      const shade = this.shade(stay, recent);
      if (shade === 3) moved.push(stay);
      if (to <= this.first || from >= this.last) continue;
      if (to - from >= 4) {
        context.fillStyle = colours[shade];
        this.paint(context, from, to - 1);
        context.globalAlpha = 0.35;
        this.paint(context, to - 1, to);
        context.globalAlpha = 1;
        continue;
      }
      for (let pixel = Math.max(Math.floor(from), this.first); pixel < Math.min(to, this.last); pixel++) {
        cover[pixel - this.first] += Math.min(to, pixel + 1) - Math.max(from, pixel);
        shades[pixel - this.first] = Math.max(shades[pixel - this.first], shade < 2 ? 0 : shade);
      }
    }
    this.drawThin(context, cover, shades, colours);
    this.drawArrows(context, moved);
  }

  /** Paints runs of like pixels. A bound, moved or picked allocation shows however thin it is.
   * @param {CanvasRenderingContext2D} context @param {Float32Array} cover
   * @param {Uint8Array} shades @param {string[]} colours */
  drawThin(context, cover, shades, colours) {
    /** @param {number} pixel */
    const alpha = (pixel) => (shades[pixel] ? 1 : Math.min(1, Math.ceil(cover[pixel] * 7.99) / 8));
    for (let from = 0, to = 1; to <= cover.length; to++) {
      if (to < cover.length && shades[to] === shades[from] && alpha(to) === alpha(from)) continue;
      if (cover[from] > 0) {
        context.fillStyle = colours[shades[from]];
        context.globalAlpha = alpha(from);
        this.paint(context, this.first + from, this.first + to);
      }
      from = to;
    }
    context.globalAlpha = 1;
  }

  /** Joins the largest moves' sources to their targets.
   * @param {CanvasRenderingContext2D} context @param {Stay[]} moved */
  drawArrows(context, moved) {
    context.strokeStyle = context.fillStyle = colour("ink");
    const visible = moved.filter((stay) => this.strips.has(stay.before.page));
    for (const stay of visible.sort((a, b) => b.of.size - a.of.size).slice(0, Pages.ARROWS)) {
      const [[x0, y0], [x1, y1]] = [stay.before, stay].map(({ page, offset }) =>
        this.point(this.position(this.strips.get(page), offset + stay.of.size / 2)),
      );
      context.save();
      context.translate(x1, y1 + Pages.ROW / 2);
      context.rotate(Math.atan2(y1 - y0, x1 - x0));
      context.stroke(new Path2D(`M${-Math.hypot(x1 - x0, y1 - y0)} 0H-4`));
      context.fill(new Path2D("M0 0l-8 -3.5v7z"));
      context.restore();
    }
  }

  /** Says what lies at a point of the canvas. @param {number} x @param {number} y */
  describe(x, y) {
    const position = Math.floor((y + this.scroller.scrollTop) / (Pages.ROW + Pages.ROW_GAP)) * this.width + x;
    const [page, strip] = [...this.strips].findLast(([, { start }]) => start <= position) ?? [];
    if (!strip) return "";
    const offset = strip.edges[0] + (position - strip.start) / strip.scale;
    const edge = strip.edges.findIndex((edge) => edge > offset);
    if (edge < 0 || edge % 2 === 0) return "";

    // The nearest allocation within half a pixel, or else the hole between the nearest two.
    let [low, high, reach, found] = [strip.edges[edge - 1], strip.edges[edge], 0.5 / strip.scale, null];
    for (const stay of this.stays) {
      if (stay.page !== page || !stay.of.size) continue;
      const end = stay.offset + stay.of.size;
      const distance = Math.max(stay.offset - offset, offset - end, 0);
      if (distance < reach) [reach, found] = [distance, stay];
      if (end <= offset) low = Math.max(low, end);
      else high = Math.min(high, stay.offset);
    }
    const within = `page ${page} (${human(strip.edges.at(-1) - strip.edges[0])})`;
    if (!found) return `hole of ${human(high - low)}\n${within}, offset ${grouped(low)}`;
    const { of, before } = found;
    return [
      this.model.labels[of.label],
      `${human(of.size)} (${grouped(of.size)} bytes), id ${of.id}`,
      `${within}, offset ${grouped(found.offset)}`,
      this.model.isBound(of, this.t) && "bound: it cannot move",
      before && `moved here from page ${before.page}, offset ${grouped(before.offset)}`,
    ].filter(Boolean).join("\n");
  }
}
