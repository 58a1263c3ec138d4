// The chart of live and reserved bytes, with the further places stacked on top and a lane of marks for
// each kind of traffic below. Each column shows the most of its moments, so no peak is lost.

/** @typedef {{onDevice: number, reserved: number, held: number}} Column The moment at which each of these series is greatest. */
/** @typedef {{run: Run, bytes: number}} Mark The largest run of one lane in one column, and the bytes of all its runs. */

class Timeline {
  /** Half a slider's thumb, so that the cursor stands over it. */
  static MARGIN = 8;
  /** The height of a lane of marks. */
  static LANE = 11;
  /** A spike is one pixel wide, so the pointer also finds it from this near, the nearest first. */
  static NEAR = [0, -1, 1, -2, 2, -3, 3];

  /** @type {Column[]} */ columns = [];
  /** @type {Map<number, Mark>[]} For each of the model's ways, its marks by column. */ lanes = [];

  /** @param {HTMLCanvasElement} canvas @param {Model} model */
  constructor(canvas, model) {
    this.canvas = canvas;
    this.model = model;
    this.top = Math.max(1, model.mostHeld);
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - 2 * Timeline.MARGIN);
  }

  get floor() {
    return this.canvas.clientHeight - Timeline.LANE * Math.max(1, this.model.ways.length);
  }

  /** The pixels that a byte takes, below a line for the scale. */
  get scale() {
    return (this.floor - 16) / this.top;
  }

  /** The moment that is drawn at a point of the canvas, and its run if the point is on one.
   * @param {number} x @param {number} y @returns {{t: number, run?: Run}} */
  find(x, y) {
    const { onDevice, reserved, held, end } = this.model;
    const index = Math.floor(x - Timeline.MARGIN);
    const lane = this.lanes[Math.floor((y - this.floor) / Timeline.LANE)];
    const [mark] = Timeline.NEAR.flatMap((step) => lane?.get(index + step) ?? []);
    if (mark) return { t: mark.run.to, run: mark.run };
    if (!this.columns[index]) return { t: index < 0 ? 0 : end };
    const near = Timeline.NEAR.flatMap((step) => this.columns[index + step] ?? []);
    const [bytes, here] = [(this.floor - y) / this.scale, near[0].onDevice];
    const spike = near.find((column) => onDevice[column.onDevice] >= bytes);
    if (spike) return { t: spike.onDevice };
    if (reserved[here] >= bytes) return { t: here };
    return { t: near.find((column) => held[column.held] >= bytes)?.held ?? here };
  }

  /** @param {number} t */
  column(t) {
    return Math.min(this.width - 1, Math.floor((t / Math.max(1, this.model.end)) * this.width));
  }

  measure() {
    const { onDevice, reserved, held, runs, ways, end } = this.model;
    const width = this.width;
    this.columns = Array.from({ length: width }, (_, x) => {
      const [first, last] = [x, x + 1].map((edge) => Math.floor((edge * end) / width));
      const column = { onDevice: first, reserved: first, held: first };
      for (let t = first; t <= last; t++) {
        if (onDevice[t] > onDevice[column.onDevice]) column.onDevice = t;
        if (reserved[t] > reserved[column.reserved]) column.reserved = t;
        if (held[t] > held[column.held]) column.held = t;
      }
      return column;
    });
    this.lanes = ways.map((way) => {
      /** @type {Map<number, Mark>} */
      const lane = new Map();
      for (const run of runs.filter((run) => run.bytes.has(way))) {
        const [x, bytes] = [this.column(run.to), run.bytes.get(way) ?? 0];
        const mark = lane.get(x) ?? { run, bytes: 0 };
        if (bytes > (mark.run.bytes.get(way) ?? 0)) mark.run = run;
        mark.bytes += bytes;
        lane.set(x, mark);
      }
      return lane;
    });
  }

  /** @param {number} t */
  draw(t) {
    if (this.columns.length !== this.width) this.measure();
    const { MARGIN, LANE } = Timeline;
    const [context, { floor, scale, model }] = [freshContext(this.canvas), this];
    /** @param {string} name @param {(column: Column) => number} bytes */
    const area = (name, bytes) => {
      context.fillStyle = colour(name);
      for (const [x, column] of this.columns.entries()) context.fillRect(MARGIN + x, floor, 1, -bytes(column) * scale);
    };
    const away = [...model.away];
    for (const [index, [place]] of [...away.entries()].reverse()) {
      area(place.colour, ({ held }) => model.reserved[held] + sum(away.slice(0, index + 1), ([, series]) => series[held]));
    }
    area("hole", (column) => model.reserved[column.reserved]);
    area("live", (column) => model.onDevice[column.onDevice]);

    const most = Math.max(1, ...this.lanes.flatMap((lane) => [...lane.values()].map((mark) => mark.bytes)));
    for (const [index, lane] of this.lanes.entries()) {
      context.fillStyle = colour(model.ways[index].colour);
      for (const [x, { bytes }] of lane) context.fillRect(MARGIN + x, floor + index * LANE + 1, 2, 3 + (LANE - 4) * (bytes / most));
    }

    context.fillStyle = colour("faint");
    context.fillText([human(this.top), ...away.map(([place]) => `with what is ${place.where}`)].join(", "), MARGIN, 11);
    context.globalAlpha = 0.35;
    context.fillRect(MARGIN, 15, this.width, 1);
    if (model.steps.length * 6 < this.width) {
      for (const step of model.steps) context.fillRect(MARGIN + this.column(step), 11, 1, 5);
    }
    context.globalAlpha = 1;
    context.fillStyle = colour("ink");
    context.fillRect(MARGIN + this.column(t), 0, 1.5, this.canvas.clientHeight);
  }
}
