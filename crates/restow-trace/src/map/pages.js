// Draws the ribbon. Only the rows in view are drawn, and what is thinner than a pixel is
// summed into it, so drawing costs the same however much is live.

/** @typedef {{kind: "allocation" | "holder", of: Allocation}} Picked One allocation, or all of its holder's. */

/** @param {Picked | undefined} picked @param {Allocation} of */
const isPicked = (picked, of) => (picked?.kind === "holder" ? holderKey(of) === holderKey(picked.of) : of === picked?.of);

class Pages {
  /** More arrows than this hide what they point at. */
  static ARROWS = 12;
  /** Where several share a pixel, the later wins. */
  static COLOURS = [
    ...[DEVICE, PACKED, ...AWAY].flatMap((place) => [place.colour, `${place.colour}-other`]),
    "stitched",
    "bound",
    ...new Set(Object.values(WAYS).map((way) => way.colour)),
    "picked",
  ];
  /** The colours before this index only tell neighbours apart. */
  static PLAIN = Pages.COLOURS.indexOf("stitched");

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

  /** The home of the first byte in view, which names the scroll position in a window of any size. */
  get top() {
    const row = Math.round(this.scroller.scrollTop / Ribbon.PITCH);
    return row ? this.ribbon.homeFrom(row * this.ribbon.width + 0.5) : undefined;
  }

  /** @param {[string, number] | undefined} home */
  set top(home) {
    const position = home ? this.ribbon.homePosition(...home) : 0;
    this.scroller.scrollTop = Math.floor(position / this.ribbon.width) * Ribbon.PITCH;
  }

  /** Scrolls until an allocation's start is in view. @param {Allocation} of */
  reveal(of) {
    const [, y] = this.point(this.ribbon.blocks.find((block) => block.stay.of === of)?.from ?? NaN);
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
    for (const [name, strips] of Object.entries({ hole: ribbon.held, released: ribbon.released })) {
      context.fillStyle = colour(name);
      for (const strip of strips) this.paint(context, strip.start, ribbon.along(strip, strip.high));
    }
    context.fillStyle = colour("idle");
    // Neighbours overlap by a little, or a seam would show between them.
    for (const laid of ribbon.idle) {
      const end = Math.min(Math.ceil(ribbon.within(laid, laid.offset + laid.size)), ribbon.along(laid.strip, laid.strip.high));
      this.paint(context, ribbon.within(laid, laid.offset), end);
    }
    this.drawHeadings(context);
    this.drawAllocations(context, picked);
    this.drawArrows(context, picked);
  }

  /** @param {CanvasRenderingContext2D} context */
  drawHeadings(context) {
    context.fillStyle = colour("ink");
    context.font = "12px system-ui, sans-serif";
    for (const { place, start, count, bytes } of this.ribbon.sections) {
      const [x, y] = this.point(start);
      context.fillText(`${capitalised(place.where)}: ${human(bytes)} in ${counted(count, "allocation")}`, x, y + Ribbon.ROW - 2);
    }
  }

  /** An index into `COLOURS`. @param {Block} block @param {Picked | undefined} picked
   * @param {Map<Allocation, Way>} recent The last way that the recent run took each allocation. */
  shade({ stay: { of, place }, isStitched }, picked, recent) {
    let name = recent.get(of)?.colour ?? (isStitched ? "stitched" : "");
    if (isBound(of, this.ribbon.t)) name = "bound";
    if (isPicked(picked, of)) name = "picked";
    return name ? Pages.COLOURS.indexOf(name) : Pages.COLOURS.indexOf(place.colour) + ((of.index + 1) % 2);
  }

  /** @param {CanvasRenderingContext2D} context @param {Picked | undefined} picked */
  drawAllocations(context, picked) {
    const { ribbon } = this;
    const colours = Pages.COLOURS.map(colour);
    const recent = new Map(ribbon.recent.toSorted((a, b) => a.at - b.at).map(({ of, way }) => [of, way]));
    const cover = new Float32Array(this.last - this.first);
    const shades = new Uint8Array(cover.length);
    for (const block of ribbon.blocks) {
      const { from, to } = block;
      if (!(from < to && this.first < to && from < this.last)) continue;
      const shade = this.shade(block, picked, recent);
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
        shades[pixel - this.first] = Math.max(shades[pixel - this.first], shade < Pages.PLAIN ? shade - (shade % 2) : shade);
      }
    }
    this.drawThin(context, cover, shades, colours);
  }

  /** Paints the summed pixels as one image, which has a line for each row. A bound, moved or picked
   * allocation shows however thin it is.
   * @param {CanvasRenderingContext2D} context @param {Float32Array} cover
   * @param {Uint8Array} shades @param {string[]} colours Each as `#rrggbb`. */
  drawThin(context, cover, shades, colours) {
    const { width } = this.ribbon;
    const image = new ImageData(width, cover.length / width);
    const channels = colours.map((hex) => [1, 3, 5].map((at) => Number.parseInt(hex.slice(at, at + 2), 16)));
    for (const [pixel, covered] of cover.entries()) {
      if (!covered) continue;
      image.data.set(channels[shades[pixel]], 4 * pixel);
      image.data[4 * pixel + 3] = 255 * (shades[pixel] >= Pages.PLAIN ? 1 : Math.max(covered, 1 / 8));
    }
    const lines = new OffscreenCanvas(image.width, image.height);
    lines.getContext("2d")?.putImageData(image, 0, 0);
    context.imageSmoothingEnabled = false;
    for (let row = 0; row < image.height; row++) {
      context.drawImage(lines, 0, row, width, 1, 0, this.point(this.first + row * width)[1], width, Ribbon.ROW);
    }
  }

  /** Joins the sources of the picked moves, or else of the largest, to their targets.
   * @param {CanvasRenderingContext2D} context @param {Picked | undefined} picked */
  drawArrows(context, picked) {
    context.strokeStyle = context.fillStyle = colour("ink");
    const { moves } = this.ribbon;
    const chosen = moves.filter((move) => isPicked(picked, move.of));
    for (const { of, source, target } of (chosen.length ? chosen : moves).slice(0, Pages.ARROWS)) {
      const [[x0, y0], [x1, y1]] = [source, target].map(({ page, offset }) => this.point(this.ribbon.position(page, offset + of.size / 2)));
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
