// The dialog that shows one sample large, and corrects its class or its boxes. Saving opens the next.
import { send } from "./api.js";
import { Boxes } from "./boxes.js";

const GUESSES = 5;
const make = (tag, fields) => Object.assign(document.createElement(tag), fields);

export class Editor {
  #dialog; #judge; #tile; #sample; #boxes; #doubted;
  #busy = false;
  #fresh = new Set(); // Classes that the release lacks, and that the reviewer has insisted on.

  // `judge(tile, body)` saves a verdict.
  constructor(dialog, judge) {
    [this.#dialog, this.#judge] = [dialog, judge];
    dialog.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#save();
    });
    dialog.addEventListener("click", ({ target }) => this.#press(target.closest("button")?.dataset ?? {}));
    dialog.addEventListener("input", ({ target }) => target.name === "class" && this.#boxes?.rename(target.value.trim()));
    dialog.addEventListener("keydown", (event) => this.#key(event));
    dialog.addEventListener("close", () => {
      if (dialog.open) return;
      this.#find("#board").replaceChildren(); // Which stops a sound.
      this.#tile.querySelector(".view").focus();
    });
  }

  async open(tile) {
    const sample = await send("GET", tile.dataset.url), editable = "editable" in tile.parentElement.dataset;
    const kind = editable ? sample.kind : "verdict", shown = await this.#picture(tile, sample);
    const board = this.#find("#board"), name = this.#find("[name=class]");
    [this.#tile, this.#sample, this.#boxes, this.#doubted] = [tile, { ...sample, kind }, null, null];
    const all = [...tile.parentElement.children];
    this.#find("h2").textContent = `Sample ${all.indexOf(tile) + 1} of ${all.length}`;
    this.#find("#origin").textContent = `From ${sample.device}`;
    this.#find("#file").href = `${tile.dataset.api}/file`;
    this.#find("#told").replaceChildren(tile.querySelector(".about").cloneNode(true));
    this.#find("#told .about").removeAttribute("id");
    this.#find(".problem").textContent = "";
    this.#find(".primary").textContent = kind === "verdict" ? "Confirm" : "Save";
    this.#find("#tools").hidden = kind === "verdict";
    this.#find("#tools span").textContent = kind === "classes" ? "Classes, with ; between" : "Class";
    this.#find("[data-verdict=undo]").hidden = !["user", "import"].includes(sample.label_source);
    const hasBoxes = kind === "boxes" && Boolean(sample.width);
    for (const it of this.#dialog.querySelectorAll("[data-box], #box-keys, #box-touch")) it.hidden = !hasBoxes;
    board.replaceChildren(shown);
    board.className = sample.width ? "picture" : "";
    board.style.setProperty("--shape", sample.width / sample.height);
    name.value = kind === "boxes" ? "" : (sample.label ?? sample.said).map((it) => it.label).join("; ");
    if (hasBoxes) this.#editBoxes(board, sample, name);
    this.#offer(kind === "class" ? sample.predictions.slice(0, GUESSES) : []);
    if (!this.#dialog.open) this.#dialog.showModal();
    // A phone's keyboard would cover the picture.
    const types = kind.startsWith("class") && matchMedia("(pointer: fine)").matches;
    (types ? name : (board.querySelector(".box") ?? board)).focus();
    if (types) name.select();
  }

  #find(selector) {
    return this.#dialog.querySelector(selector);
  }

  async #picture(tile, sample) {
    const { api } = tile.dataset, own = tile.querySelector("svg:has(image), audio")?.cloneNode(true);
    own?.querySelector("image")?.setAttribute("href", `${api}/picture?large=true`);
    const text = own || sample.state === "rejected" && sample.input_kind === "pictures" ? sample.excerpt : (await send("GET", `${api}/text`)).text;
    return own ?? make("pre", { className: "log", tabIndex: 0, textContent: text || "It cannot be shown. Download it." });
  }

  #editBoxes(board, sample, name) {
    // A label from a device may only say which classes are there.
    const start = sample.label?.every((it) => it.box) ? sample.label : sample.said.filter((it) => it.box);
    for (const it of board.querySelectorAll("g:not(.other)")) it.remove();
    this.#boxes = new Boxes(board, sample, start, (item) => (name.value = item.label));
  }

  #offer(guesses) {
    const buttons = guesses.map((it, at) => {
      const button = make("button", { type: "button", textContent: `${it.label} ${it.score.toFixed(2)}` });
      button.dataset.choice = at;
      return button;
    });
    Object.assign(this.#find("#guesses"), { hidden: !buttons.length }).replaceChildren(...buttons);
  }

  #press({ verdict, choice, box }) {
    if (box === "add") this.#boxes.add();
    if (box === "remove") this.#boxes.remove();
    if (choice) this.#conclude({ verdict: "choose", choice: Number(choice) });
    if (verdict) this.#conclude(verdict === "nothing" ? { verdict: "label", label: [] } : { verdict });
  }

  #key(event) {
    const { target, key } = event;
    if (event.repeat && key === "Enter") return event.preventDefault();
    if (event.ctrlKey || event.metaKey || event.altKey || !target.matches("#board, #board .box") || this.#find("footer").hidden) return;
    const name = this.#find("[name=class]");
    const action = {
      enter: () => this.#save(),
      y: () => this.#save(),
      n: () => this.#press({ verdict: "nothing" }),
      x: () => this.#press({ verdict: "reject" }),
      a: () => this.#boxes?.add(),
      c: () => [name.focus(), name.select()],
      delete: () => this.#boxes?.remove(),
      backspace: () => this.#boxes?.remove(),
    }[key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    if (!event.repeat) action();
  }

  #save() {
    const { kind, predictions } = this.#sample, typed = this.#find("[name=class]").value;
    if (kind === "verdict") return this.#conclude({ verdict: "confirm" });
    const names = (kind === "classes" ? typed.split(";") : [typed]).map((it) => it.trim()).filter(Boolean);
    const label = this.#boxes?.items ?? names.map((it) => ({ label: it }));
    if (label.some((it) => !it.label)) return this.#complain("Each box needs a class.");
    if (!label.length && !this.#boxes) return this.#complain("Give a class, or choose “Nothing there”.");
    const listed = [...document.getElementById("classes").options].map((it) => it.value);
    const known = new Set([...listed, ...this.#fresh, ...[...predictions, ...(this.#sample.label ?? [])].map((it) => it.label)]);
    const stranger = listed.length ? label.find((it) => !known.has(it.label))?.label : undefined;
    if (!stranger) return this.#conclude({ verdict: "label", label });
    if (stranger === this.#doubted) return this.#fresh.add(stranger) && this.#save();
    this.#doubted = stranger;
    this.#complain(`The model has no class “${stranger}”. Save again to use it all the same.`);
  }

  #complain(text) {
    this.#find(".problem").textContent = text;
  }

  async #conclude(body) {
    if (this.#busy) return;
    this.#busy = true;
    try {
      await this.#judge(this.#tile, body);
      const next = body.verdict === "undo" ? this.#tile : this.#tile.nextElementSibling;
      if (next && this.#dialog.open) await this.open(next);
      else this.#dialog.close();
    } catch (error) {
      this.#complain(error.message);
    }
    this.#busy = false;
  }
}
