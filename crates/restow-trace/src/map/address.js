// Keeps what is on screen in the page's address, as in `map.html#1200&holder=7&zoom=4&top=3:8192`,
// so that a link, a reload, back and forward all work.

/** @typedef {{t: number, picked: Picked | undefined, zoom: number, top?: [string, number]}} View
 * `top` is the page and offset of the first byte in view, if the pages are scrolled. */

const ZOOMS = [1, 4, 16, 64, 256, 1024, 4096];

class Address {
  /** Safari refuses more than 100 changes of address in 30 seconds. */
  static INTERVAL_MS = 350;
  /** After a pause this long, the same control starts a new entry of the history. */
  static PAUSE_MS = 1000;

  /** The control that the history's last entry follows, as a slider that is being dragged. */
  gesture = "";
  changed = 0;
  written = 0;
  /** An address that waits for its turn. */
  pending = "";

  /** @param {Model} model */
  constructor(model) {
    this.model = model;
  }

  /** The view that the address names. What it lacks or gets wrong has its default. @returns {View} */
  read() {
    this.gesture = this.pending = "";
    const fields = new URLSearchParams(`t=${location.hash.slice(1)}`);
    /** @param {string} key */
    const number = (key) => (/^\d+$/.test(fields.get(key) ?? "") ? Number(fields.get(key)) : undefined);
    const kind = fields.has("holder") ? "holder" : "allocation";
    const of = this.model.allocations[number(kind) ?? -1];
    const [, page, offset] = /^(\w+):(\d+)$/.exec(fields.get("top") ?? "") ?? [];
    return {
      t: Math.min(this.model.end, number("t") ?? this.model.focus),
      picked: of && { kind, of },
      zoom: ZOOMS.find((zoom) => zoom === number("zoom")) ?? 1,
      top: page ? [page, Number(offset)] : undefined,
    };
  }

  /** @param {View} view */
  static hash({ t, picked, zoom, top }) {
    const fields = [t, picked && `${picked.kind}=${picked.of.index}`, zoom > 1 && `zoom=${zoom}`, top && `top=${top.join(":")}`];
    return `#${fields.filter((field) => field || field === 0).join("&")}`;
  }

  /** Changes the history's last entry, as scrolling does. @param {View} view */
  amend(view) {
    if (!this.pending) setTimeout(() => this.flush(), this.written + Address.INTERVAL_MS - performance.now());
    this.pending = Address.hash(view);
  }

  /** Adds an entry to the history, or changes the last one if `gesture` goes on.
   * @param {View} view @param {string} gesture */
  write(view, gesture) {
    const hash = Address.hash(view);
    if (hash === (this.pending || location.hash)) return;
    const now = performance.now();
    if (gesture && gesture === this.gesture && now - this.changed < Address.PAUSE_MS) {
      this.amend(view);
    } else {
      this.flush();
      history.pushState(null, "", hash);
      this.written = now;
    }
    this.gesture = gesture;
    this.changed = now;
  }

  flush() {
    if (!this.pending) return;
    history.replaceState(null, "", this.pending);
    this.pending = "";
    this.written = performance.now();
  }

  endGesture() {
    this.flush();
    this.gesture = "";
  }
}
