// A table of holders or moves. Each row is a button that picks it, and the last opens the rest.

/** @typedef {{cells: string[], picks: Picked}} Row */

/** @template Item */
class Table {
  /** How many rows show at first, and how many more each opening adds. */
  static FIRST = 14;
  static MORE = 1000;

  /** @type {Map<HTMLButtonElement, Picked>} */ buttons = new Map();

  /** @param {HTMLTableSectionElement} body
   * @param {{row: (item: Item) => Row, sum: (rest: Item[]) => string[]}} format
   * @param {{pick: (picked: Picked) => void, preview: (picked?: Picked) => void}} listener */
  constructor(body, format, listener) {
    this.body = body;
    this.format = format;
    this.listener = listener;
  }

  /** @param {Item[]} items */
  fill(items) {
    this.body.replaceChildren();
    this.buttons.clear();
    this.body.closest(".rows")?.scrollTo(0, 0);
    this.add(items, Table.FIRST);
  }

  /** Adds the first `count` items, and a row for the others. @param {Item[]} items @param {number} count */
  add(items, count) {
    for (const { cells, picks } of items.slice(0, count).map(this.format.row)) {
      const [row, button] = this.addRow(cells);
      this.buttons.set(button, picks);
      row.onclick = () => this.listener.pick(picks);
      // A finger enters and never leaves.
      row.onpointerenter = ({ pointerType }) => this.listener.preview(pointerType === "touch" ? undefined : picks);
      row.onpointerleave = () => this.listener.preview();
    }
    const rest = items.slice(count);
    if (!rest.length) return;
    const [row, button] = this.addRow([counted(rest.length, "other"), ...this.format.sum(rest)]);
    button.classList.add("more");
    row.onclick = () => {
      const index = row.sectionRowIndex;
      row.remove();
      this.add(rest, Table.MORE);
      this.body.rows[index].querySelector("button")?.focus();
      this.listener.preview();
    };
  }

  /** @param {string[]} cells @returns {[HTMLTableRowElement, HTMLButtonElement]} */
  addRow([name, ...figures]) {
    const row = append(this.body, "tr");
    const button = append(append(row, "td"), "button", name);
    row.className = "row";
    button.className = "row-name";
    for (const figure of figures) append(row, "td", figure);
    return [row, button];
  }

  /** @param {Picked | undefined} picked */
  mark(picked) {
    for (const [button, { kind, of }] of this.buttons) {
      button.setAttribute("aria-pressed", String(kind === picked?.kind && isPicked(picked, of)));
    }
  }
}
