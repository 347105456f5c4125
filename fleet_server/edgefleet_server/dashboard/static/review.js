// The keyboard on the grid of samples. The server decides what a verdict means, and draws the tile again.
import { tell } from "./actions.js";
import { send } from "./api.js";
import { enhance } from "./enhance.js";
import { morph } from "./morph.js";
import { Editor } from "./sample_editor.js";

const VERDICTS = { y: { verdict: "confirm" }, o: { verdict: "other" }, n: { verdict: "label", label: [] }, x: { verdict: "reject" }, u: { verdict: "undo" } };
const tiles = () => [...document.querySelectorAll("#grid > li")];
const focus = (tile) => tile?.querySelector(".view").focus();
const editor = new Editor(document.getElementById("review"), judge);
let saving = Promise.resolve();

// One at a time, so that a quick correction cannot overtake what it corrects.
function judge(tile, body) {
  tile.ariaBusy = "true";
  const saved = saving.then(async () => {
    const html = (await send("POST", tile.dataset.url, body)).tile;
    const fresh = new DOMParser().parseFromString(html, "text/html").querySelector("li");
    enhance(fresh, Number(document.body.dataset.now));
    morph(tile, fresh);
  });
  saving = saved.catch(() => (tile.ariaBusy = null));
  return saved;
}

function move(tile, key) {
  const all = tiles(), across = all.filter((it) => it.offsetTop === all[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[key];
  const next = all[all.indexOf(tile) + step];
  if (next) focus(next);
  else if (step > 0) document.querySelector(".pager [data-key=next]")?.focus();
}

document.addEventListener("keydown", (event) => {
  const { target, key } = event, letter = key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "ArrowRight" && target.matches("body, main, #list, #grid, .pager a")) return focus(tiles()[0]);
  if (!target.matches("#grid .view")) return;
  const tile = target.parentElement, sound = tile.querySelector("audio");
  const body = /^[1-9]$/.test(key) ? { verdict: "choose", choice: key - 1 } : VERDICTS[letter];
  if (key.startsWith("Arrow")) {
    move(tile, key);
  } else if (letter === "p" && sound) {
    if (sound.paused) sound.play().catch(() => tell("This browser cannot play that sound. Download it.", "bad"));
    else sound.pause();
  } else if (body && !event.repeat && "editable" in tile.parentElement.dataset) {
    judge(tile, body).catch((error) => {
      tell(`That was not saved. ${error.message}`, "bad");
      tile.classList.add("unsaved");
    });
    if (letter !== "u") focus(tile.nextElementSibling);
  } else {
    return;
  }
  event.preventDefault();
});

document.addEventListener("click", ({ target }) => {
  const tile = target.closest("#grid .view")?.parentElement;
  if (tile) saving.then(() => editor.open(tile)).catch((error) => tell(error.message, "bad"));
});

window.addEventListener("beforeunload", (event) => {
  if (document.querySelector("#grid [aria-busy]")) event.preventDefault();
});
