// Shows lines and zones over a frame, and lets a mouse, a finger or the arrow keys shape them.
// A point is [x, y], as shares of the frame's width and height.

const SVG = "http://www.w3.org/2000/svg";
const NEAR_PIXELS = 16, EDGE_PIXELS = 8, MAX_CORNERS = 64;
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const share = (value) => Math.round(1000 * Math.min(1, Math.max(0, value))) / 1000;
const place = (node, [x, y]) => Object.assign(node.style, { left: `${100 * x}%`, top: `${100 * y}%` });

export class Stage {
  #node; #changed; #shapes = new Map();
  #draft = null;

  // `changed` hears of each shape that was moved, and with no shape that a drawing began or ended.
  constructor(node, changed) {
    [this.#node, this.#changed] = [node, changed];
    node.addEventListener("pointerdown", (event) => this.#press(event));
    node.addEventListener("pointermove", (event) => this.#follow(event));
    node.addEventListener("pointerup", (event) => this.#release(event));
  }

  get draft() {
    return this.#draft;
  }

  // A shape has a `table`, which is lines or zones, and `points`, `name`, `shade` and `held`.
  show(shape, points = shape.points) {
    if (this.#shapes.get(shape)?.handles.length !== points.length) this.#build(shape, points);
    const { outline, label, handles } = this.#shapes.get(shape);
    outline.setAttribute("points", points.join(" "));
    handles.forEach((handle, at) => {
      place(handle, points[at]);
      handle.ariaLabel = `Point ${at + 1} of ${shape.name}`;
    });
    const [x, y] = [0, 1].map((axis) => points.reduce((sum, it) => sum + it[axis], 0) / points.length);
    Object.assign(label, { textContent: shape.name ?? "", hidden: !shape.name });
    place(label, [x, y]);
    label.style.translate = `${x > 0.6 ? "calc(-100% - 6px)" : "6px"} ${y > 0.8 ? "-120%" : "20%"}`;
  }

  hide(shape) {
    const { outline, label, handles = [] } = this.#shapes.get(shape) ?? {};
    for (const it of [outline, label, ...handles]) it?.remove();
    this.#shapes.delete(shape);
  }

  // Resolves to the points that were drawn, or to null.
  draw(table, shade) {
    this.end(false);
    return new Promise((resolve) => {
      this.#draft = { table, shade, points: [], resolve };
      this.#node.classList.add("drawing");
      this.#changed();
    });
  }

  end(keep) {
    const draft = this.#draft;
    if (!draft) return;
    this.hide(draft);
    this.#draft = null;
    this.#node.classList.remove("drawing");
    draft.resolve(keep ? draft.points : null);
    this.#changed();
  }

  #build(shape, points) {
    this.hide(shape);
    const outline = document.createElementNS(SVG, shape.table === "zones" ? "polygon" : "polyline");
    const label = document.createElement("span"), handles = points.map((_, at) => this.#handle(shape, at));
    for (const it of [outline, label, ...handles]) it.classList.add(shape.shade);
    this.#node.querySelector("svg").append(outline);
    this.#node.querySelector("div").append(label, ...handles);
    this.#shapes.set(shape, { outline, label, handles });
  }

  #handle(shape, at) {
    const handle = Object.assign(document.createElement("button"), { type: "button", hidden: Boolean(shape.held) });
    const move = (point) => {
      shape.points = shape.points.with(at, point);
      this.show(shape);
      this.#changed(shape);
    };
    let grip = [0, 0]; // A finger lands beside the point, which must not jump to it.
    handle.onpointerdown = (event) => {
      const box = handle.getBoundingClientRect();
      grip = [event.clientX - box.left - box.width / 2, event.clientY - box.top - box.height / 2];
      handle.setPointerCapture(event.pointerId);
    };
    handle.onpointermove = ({ pointerId, clientX, clientY }) => {
      if (handle.hasPointerCapture(pointerId)) move(this.#pointOf({ clientX: clientX - grip[0], clientY: clientY - grip[1] }));
    };
    handle.onkeydown = (event) => {
      if (!MOVES[event.key]) return;
      event.preventDefault();
      move(shape.points[at].map((it, axis) => share(it + MOVES[event.key][axis] * (event.shiftKey ? 0.05 : 0.005))));
    };
    return handle;
  }

  // One near an edge goes onto it, so that nobody can pass between the two.
  #pointOf({ clientX, clientY }) {
    const box = this.#node.getBoundingClientRect();
    const along = (pixels, length) => (pixels < EDGE_PIXELS ? 0 : pixels > length - EDGE_PIXELS ? 1 : share(pixels / length));
    return [along(clientX - box.left, box.width), along(clientY - box.top, box.height)];
  }

  #areNear(a, b) {
    const { width, height } = this.#node.getBoundingClientRect();
    return Math.hypot((a[0] - b[0]) * width, (a[1] - b[1]) * height) < NEAR_PIXELS;
  }

  #press(event) {
    if (!this.#draft || !event.isPrimary || event.button) return;
    this.#node.setPointerCapture(event.pointerId);
    if (!this.#draft.points.length) this.#add(this.#pointOf(event));
  }

  #follow(event) {
    const draft = this.#draft;
    if (draft?.points.length && event.isPrimary) this.show(draft, [...draft.points, this.#pointOf(event)]);
  }

  #release(event) {
    const draft = this.#draft;
    if (!draft?.points.length || !event.isPrimary || event.button) return;
    const point = this.#pointOf(event), { points, table } = draft;
    if (points.length >= 3 && this.#areNear(point, points[0])) return this.end(true);
    if (!this.#areNear(point, points.at(-1))) this.#add(point);
    if (points.length === (table === "lines" ? 2 : MAX_CORNERS)) this.end(true);
  }

  #add(point) {
    this.#draft.points.push(point);
    this.show(this.#draft);
    this.#changed();
  }
}
