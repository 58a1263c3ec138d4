// Draws the ribbon of pages. Only the rows in view are drawn, and what is thinner than a pixel is
// summed into it, so drawing costs the same however much is live.

/** @typedef {{kind: "allocation" | "holder", of: Allocation}} Picked One allocation, or all of its holder's. */

/** @param {Picked | undefined} picked @param {Allocation} of */
const isPicked = (picked, of) => (picked?.kind === "holder" ? holderKey(of) === holderKey(picked.of) : of === picked?.of);

class Pages {
  /** More arrows than this hide what they point at. */
  static ARROWS = 12;
  /** Where several share a pixel, the later wins. */
  static COLOURS = ["live", "live-other", "bound", "moved", "picked"];

  /** The positions in view. */
  first = 0;
  last = 0;

  /** @param {HTMLCanvasElement} canvas @param {HTMLElement} scroller @param {Ribbon} ribbon */
  constructor(canvas, scroller, ribbon) {
    this.canvas = canvas;
    this.scroller = scroller;
    this.ribbon = ribbon;
  }

  /** @param {number} t @param {number} zoom */
  arrange(t, zoom) {
    const rows = Math.floor(this.scroller.clientHeight / Ribbon.PITCH) * zoom;
    this.ribbon.arrange(t, Math.max(1, this.canvas.clientWidth), rows);
    element("spacer").style.height = `${this.ribbon.height}px`;
  }

  /** Where a position is on the canvas. @param {number} position */
  point(position) {
    const row = Math.floor(position / this.ribbon.width);
    return [position - row * this.ribbon.width, row * Ribbon.PITCH - this.scroller.scrollTop];
  }

  /** What lies at a point of the canvas. @param {number} x @param {number} y */
  find(x, y) {
    return this.ribbon.find(Math.floor((y + this.scroller.scrollTop) / Ribbon.PITCH) * this.ribbon.width + x);
  }

  /** Scrolls until a stay's start is in view, or if it is parked, the place that it left. @param {Stay} stay */
  reveal(stay) {
    const { page, offset } = stay.page === null && stay.before ? stay.before : stay;
    const [, y] = this.point(this.ribbon.position(page, offset));
    const height = this.scroller.clientHeight;
    if (y < 0 || y + Ribbon.ROW > height) this.scroller.scrollTop += y - height / 3;
  }

  /** @param {CanvasRenderingContext2D} context @param {number} from @param {number} to */
  paint(context, from, to) {
    const { width } = this.ribbon;
    for (let at = Math.max(from, this.first); at < Math.min(to, this.last); ) {
      const [x, y] = this.point(at);
      const end = Math.min(to, (Math.floor(at / width) + 1) * width);
      context.fillRect(x, y, end - at, Ribbon.ROW);
      at = end;
    }
  }

  /** @param {Picked | undefined} picked */
  draw(picked) {
    const [context, { ribbon }] = [freshContext(this.canvas), this];
    this.first = Math.floor(this.scroller.scrollTop / Ribbon.PITCH) * ribbon.width;
    this.last = this.first + (Math.ceil(this.canvas.clientHeight / Ribbon.PITCH) + 1) * ribbon.width;
    const [released, hole] = ["released", "hole"].map(colour);
    for (const [page, { low, high, edges }] of ribbon.strips) {
      // From edge to edge, the memory is in turn the driver's and ours.
      const positions = [low, ...edges, high].map((offset) => ribbon.position(page, offset));
      for (let edge = 1; edge < positions.length; edge++) {
        context.fillStyle = edge % 2 ? released : hole;
        this.paint(context, positions[edge - 1], positions[edge]);
      }
    }
    this.drawAllocations(context, picked);
    this.drawArrows(context, picked);
  }

  /** An index into `COLOURS`. @param {Stay} stay @param {Picked | undefined} picked @param {number} recent */
  shade({ of, before, from }, picked, recent) {
    if (isPicked(picked, of)) return 4;
    if (isBound(of, this.ribbon.t)) return 2;
    if (before && from >= recent) return 3;
    return (of.index + 1) % 2;
  }

  /** @param {CanvasRenderingContext2D} context @param {Picked | undefined} picked */
  drawAllocations(context, picked) {
    const { ribbon } = this;
    const [colours, recent] = [Pages.COLOURS.map(colour), ribbon.model.recentRun(ribbon.t)?.from ?? Infinity];
    const cover = new Float32Array(this.last - this.first + 1);
    const shades = new Uint8Array(cover.length);
    for (const stay of ribbon.stays) {
      const from = ribbon.position(stay.page, stay.offset);
      const to = ribbon.position(stay.page, stay.offset + stay.of.size);
      if (!(from < to && this.first < to && from < this.last)) continue;
      const shade = this.shade(stay, picked, recent);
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

  /** Joins the sources of the picked moves, or else of the largest, to their targets.
   * @param {CanvasRenderingContext2D} context @param {Picked | undefined} picked */
  drawArrows(context, picked) {
    context.strokeStyle = context.fillStyle = colour("ink");
    const moves = this.ribbon.moved.filter((stay) => stay.page !== null && stay.before?.page !== null);
    const chosen = moves.filter((stay) => isPicked(picked, stay.of));
    for (const stay of (chosen.length ? chosen : moves).slice(0, Pages.ARROWS)) {
      const [[x0, y0], [x1, y1]] = [stay.before ?? stay, stay].map(({ page, offset }) =>
        this.point(this.ribbon.position(page, offset + stay.of.size / 2)),
      );
      if (Number.isNaN(x0 + x1)) continue;
      context.save();
      context.translate(x1, y1 + Ribbon.ROW / 2);
      context.rotate(Math.atan2(y1 - y0, x1 - x0));
      context.stroke(new Path2D(`M${-Math.hypot(x1 - x0, y1 - y0)} 0H-4`));
      context.fill(new Path2D("M0 0l-8 -3.5v7z"));
      context.restore();
    }
  }
}
