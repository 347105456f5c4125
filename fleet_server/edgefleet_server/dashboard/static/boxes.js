// Boxes over a picture, which a mouse, a finger or the arrow keys draw, move and size.
// A box is [x1, y1, x2, y2] in the picture's own pixels.

const LEAST_PIXELS = 6; // On the screen. A shorter drag is a click.
const STEP = 0.01; // Of the picture, for each press of a key.
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const between = (least, value, most) => Math.min(most, Math.max(least, value));

export class Boxes {
  #layer; #size; #chosen; #onChoice;
  #items = new Map(); // By their nodes.
  #name = ""; // Of the last that was chosen, which a new one takes.

  constructor(board, { width, height }, items, onChoice) {
    [this.#size, this.#onChoice] = [[width, height], onChoice];
    board.append((this.#layer = Object.assign(document.createElement("div"), { className: "boxes" })));
    for (const { label, box } of items) {
      const inside = box.map((it, at) => between(0, it, this.#size[at % 2]));
      if (inside[0] < inside[2] && inside[1] < inside[3]) this.#build({ label, box: inside });
    }
    this.#layer.onpointerdown = (event) => this.#press(event);
  }

  get items() {
    return [...this.#items.values()];
  }

  add() {
    this.#build({ label: this.#name, box: [0.35, 0.35, 0.65, 0.65].map((it, at) => it * this.#size[at % 2]) }).focus();
  }

  remove() {
    this.#items.delete(this.#chosen);
    this.#chosen?.remove();
    this.#chosen = null;
    ([...this.#items.keys()].at(-1) ?? this.#layer.parentElement).focus();
  }

  rename(name) {
    this.#name = name;
    if (this.#chosen) this.#show(this.#chosen, { label: name });
  }

  #build(item) {
    const node = Object.assign(document.createElement("button"), { type: "button", className: "box" });
    node.append(...["span", "i", "i"].map((tag) => document.createElement(tag)));
    node.onfocus = () => {
      this.#chosen?.classList.remove("chosen");
      (this.#chosen = node).classList.add("chosen");
      this.#name = item.label;
      this.#onChoice(item);
    };
    node.onkeydown = (event) => {
      if (!MOVES[event.key]) return;
      event.preventDefault();
      const by = MOVES[event.key].map((it, axis) => it * STEP * this.#size[axis]), [x1, y1, x2, y2] = item.box;
      const corner = [Math.max(x1 + 1, x2 + by[0]), Math.max(y1 + 1, y2 + by[1])];
      this.#show(node, { box: event.shiftKey ? this.#spanning([x1, y1], corner) : this.#moved(item.box, by) });
    };
    this.#items.set(node, item);
    this.#layer.append(node);
    this.#show(node);
    return node;
  }

  #show(node, changes) {
    const { label, box } = Object.assign(this.#items.get(node), changes);
    const [x1, y1, x2, y2] = box.map((it, at) => (100 * it) / this.#size[at % 2]);
    Object.assign(node.style, { left: `${x1}%`, top: `${y1}%`, width: `${x2 - x1}%`, height: `${y2 - y1}%` });
    node.style.zIndex = Math.round(10_000 - (x2 - x1) * (y2 - y1)); // A small one lies on a large one.
    node.firstChild.textContent = label;
    node.ariaLabel = `Box of ${label || "no class yet"}`;
  }

  #moved(box, by) {
    const fits = by.map((it, axis) => between(-box[axis], it, this.#size[axis] - box[axis + 2]));
    return box.map((it, at) => it + fits[at % 2]);
  }

  #spanning(a, b) {
    const ends = [Math.min(a[0], b[0]), Math.min(a[1], b[1]), Math.max(a[0], b[0]), Math.max(a[1], b[1])];
    return ends.map((it, at) => between(0, it, this.#size[at % 2]));
  }

  // A drag on a corner sizes the chosen box, and one inside it moves it. Any other draws a new box.
  #press(event) {
    if (!event.isPrimary || event.button) return;
    event.preventDefault();
    const area = this.#layer.getBoundingClientRect(), scale = this.#size[0] / area.width;
    const start = [(event.clientX - area.left) * scale, (event.clientY - area.top) * scale];
    const under = event.target.closest(".box"), corner = event.target.matches("i") ? Number(event.target === under.lastChild) : null;
    let node = under && under === this.#chosen ? under : null, isDrag = false;
    const before = this.#items.get(node)?.box;
    this.#layer.setPointerCapture(event.pointerId);
    this.#layer.onpointermove = ({ clientX, clientY }) => {
      const by = [(clientX - event.clientX) * scale, (clientY - event.clientY) * scale];
      if (!(isDrag ||= Math.hypot(...by) > LEAST_PIXELS * scale)) return;
      const dragged = (point) => point.map((it, axis) => it + by[axis]), ends = before && [before.slice(0, 2), before.slice(2)];
      const box = !before ? this.#spanning(start, dragged(start))
        : corner === null ? this.#moved(before, by) : this.#spanning(ends[1 - corner], dragged(ends[corner]));
      if (box[2] - box[0] >= 1 && box[3] - box[1] >= 1) this.#show((node ??= this.#build({ label: this.#name, box })), { box });
    };
    this.#layer.onlostpointercapture = () => {
      this.#layer.onpointermove = null;
      const touched = isDrag ? node : under;
      if (!touched) this.#chosen = void this.#chosen?.classList.remove("chosen");
      (touched ?? this.#layer.parentElement).focus();
    };
  }
}
