// The chart of live and reserved bytes. Each column shows the most of its moments, so no peak is lost.

/** @param {string} name */
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Clears a canvas, and matches it to the screen's pixels. @param {HTMLCanvasElement} canvas */
function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  return context;
}

class Timeline {
  /** Half a slider's thumb, so that the cursor stands over it. */
  static MARGIN = 8;
  /** The height of the strip of moves under the chart. */
  static STRIP = 16;

  /** @type {{live: number, reserved: number, moved: number}[]} */ columns = [];

  /** @param {HTMLCanvasElement} canvas @param {Model} model */
  constructor(canvas, model) {
    this.canvas = canvas;
    this.model = model;
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - 2 * Timeline.MARGIN);
  }

  /** @param {number} x */
  momentAt(x) {
    return Math.round(Math.min(1, Math.max(0, (x - Timeline.MARGIN) / this.width)) * this.model.end);
  }

  /** @param {number} t */
  column(t) {
    return Math.min(this.width - 1, Math.floor((t / Math.max(1, this.model.end)) * this.width));
  }

  measure() {
    const { live, reserved, bursts, end } = this.model;
    this.columns = Array.from({ length: this.width }, (_, x) => {
      const column = { live: 0, reserved: 0, moved: 0 };
      const [first, last] = [x, x + 1].map((edge) => Math.floor((edge * end) / this.width));
      for (let t = first; t <= last; t++) {
        column.live = Math.max(column.live, live[t]);
        column.reserved = Math.max(column.reserved, reserved[t]);
      }
      return column;
    });
    for (const burst of bursts) this.columns[this.column(burst.to)].moved += burst.bytes;
  }

  /** @param {number} t */
  draw(t) {
    if (this.columns.length !== this.width) this.measure();
    const { MARGIN, STRIP } = Timeline;
    const context = freshContext(this.canvas);
    const floor = this.canvas.clientHeight - STRIP;
    const top = Math.max(1, this.model.reserved[this.model.peakReserved], this.model.live[this.model.peakLive]);
    /** @param {number} bytes */
    const height = (bytes) => (bytes / top) * (floor - 16);

    for (const [series, name] of [["reserved", "hole"], ["live", "live"]]) {
      context.fillStyle = colour(name);
      this.columns.forEach((column, x) => context.fillRect(MARGIN + x, floor, 1, -height(column[series])));
    }
    context.fillStyle = colour("moved");
    const most = Math.max(...this.columns.map((column) => column.moved));
    this.columns.forEach(({ moved }, x) => {
      if (moved) context.fillRect(MARGIN + x, floor + 2, 2, 3 + (STRIP - 5) * (moved / most));
    });

    context.fillStyle = colour("faint");
    context.fillText(human(top), MARGIN, 11);
    context.globalAlpha = 0.35;
    context.fillRect(MARGIN, 15, this.width, 1);
    if (this.model.steps.length * 6 < this.width) {
      for (const step of this.model.steps) context.fillRect(MARGIN + this.column(step), 11, 1, 5);
    }
    context.globalAlpha = 1;
    context.fillStyle = colour("ink");
    context.fillRect(MARGIN + this.column(t), 0, 1.5, floor + STRIP);
  }
}
