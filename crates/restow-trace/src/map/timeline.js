// The chart of live and reserved bytes. Each column shows the most of its moments, so no peak is lost.

/** @typedef {{live: number, reserved: number, run: Run | undefined, moved: number}} Column
 * The moments at which it has the most live and reserved bytes, its largest run, and the bytes of all its runs. */

class Timeline {
  /** Half a slider's thumb, so that the cursor stands over it. */
  static MARGIN = 8;
  /** The height of the strip of moves under the chart. */
  static STRIP = 16;
  /** A spike is one pixel wide, so the pointer also finds it from this near, the nearest first. */
  static NEAR = [0, -1, 1, -2, 2, -3, 3];

  /** @type {Column[]} */ columns = [];

  /** @param {HTMLCanvasElement} canvas @param {Model} model */
  constructor(canvas, model) {
    this.canvas = canvas;
    this.model = model;
    this.top = Math.max(1, model.reserved[model.peakReserved], model.live[model.peakLive]);
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - 2 * Timeline.MARGIN);
  }

  get floor() {
    return this.canvas.clientHeight - Timeline.STRIP;
  }

  /** The pixels that a byte takes, below a line for the scale. */
  get scale() {
    return (this.floor - 16) / this.top;
  }

  /** The moment that is drawn at a point of the canvas, and its run if the point is on one.
   * @param {number} x @param {number} y @returns {{t: number, run?: Run}} */
  find(x, y) {
    const { live, reserved, end } = this.model;
    const index = Math.floor(x - Timeline.MARGIN);
    const near = Timeline.NEAR.flatMap((step) => this.columns[index + step] ?? []);
    const run = y > this.floor ? near.find((column) => column.run)?.run : undefined;
    if (run) return { t: run.to, run };
    if (!this.columns[index]) return { t: index < 0 ? 0 : end };
    const bytes = (this.floor - y) / this.scale;
    const spike = near.find((column) => live[column.live] >= bytes);
    if (spike) return { t: spike.live };
    if (reserved[near[0].live] >= bytes) return { t: near[0].live };
    return { t: near.find((column) => reserved[column.reserved] >= bytes)?.reserved ?? near[0].live };
  }

  /** @param {number} t */
  column(t) {
    return Math.min(this.width - 1, Math.floor((t / Math.max(1, this.model.end)) * this.width));
  }

  measure() {
    const { live, reserved, runs, end } = this.model;
    const width = this.width;
    this.columns = Array.from({ length: width }, (_, x) => {
      const [first, last] = [x, x + 1].map((edge) => Math.floor((edge * end) / width));
      const column = { live: first, reserved: first, run: undefined, moved: 0 };
      for (let t = first; t <= last; t++) {
        if (live[t] > live[column.live]) column.live = t;
        if (reserved[t] > reserved[column.reserved]) column.reserved = t;
      }
      return column;
    });
    /** @param {Run} run */
    const bytes = (run) => run.moved + run.parked + run.fetched;
    for (const run of runs) {
      const column = this.columns[this.column(run.to)];
      column.moved += bytes(run);
      if (!column.run || bytes(run) > bytes(column.run)) column.run = run;
    }
  }

  /** @param {number} t */
  draw(t) {
    if (this.columns.length !== this.width) this.measure();
    const { MARGIN, STRIP } = Timeline;
    const [context, { floor, scale, model }] = [freshContext(this.canvas), this];
    /** @param {string} name @param {(column: Column) => number} bytes */
    const area = (name, bytes) => {
      context.fillStyle = colour(name);
      for (const [x, column] of this.columns.entries()) context.fillRect(MARGIN + x, floor, 1, -bytes(column) * scale);
    };
    area("hole", (column) => model.reserved[column.reserved]);
    if (model.mostParked) area("parked", (column) => model.live[column.live]);
    area("live", (column) => model.live[column.live] - model.parked[column.live]);

    context.fillStyle = colour("moved");
    const most = Math.max(...this.columns.map((column) => column.moved));
    for (const [x, { moved }] of this.columns.entries()) {
      if (moved) context.fillRect(MARGIN + x, floor + 2, 2, 3 + (STRIP - 5) * (moved / most));
    }

    context.fillStyle = colour("faint");
    context.fillText(human(this.top), MARGIN, 11);
    context.globalAlpha = 0.35;
    context.fillRect(MARGIN, 15, this.width, 1);
    if (model.steps.length * 6 < this.width) {
      for (const step of model.steps) context.fillRect(MARGIN + this.column(step), 11, 1, 5);
    }
    context.globalAlpha = 1;
    context.fillStyle = colour("ink");
    context.fillRect(MARGIN + this.column(t), 0, 1.5, floor + STRIP);
  }
}
