// Buttons and forms that change something. templates/controls.html writes them.
import { send } from "./api.js";
import { refresh } from "./live.js";
import { selection, tickAll } from "./selection.js";
import { upload } from "./upload.js";

const TOAST_MS = 6000;
const [toast, confirmation, revealed] = ["toast", "confirm", "reveal"].map((id) => document.getElementById(id));
let fading, selected, shown;

export function tell(text, tone = "") {
  clearTimeout(fading);
  Object.assign(toast, { textContent: text, className: text && tone });
  if (text) fading = setTimeout(tell, tone ? 2 * TOAST_MS : TOAST_MS, "");
}

function accepted(button) {
  confirmation.querySelector("h2").textContent = `${button.ariaLabel ?? button.textContent}?`;
  confirmation.querySelector("p").textContent = button.dataset.consequence;
  const { textContent, className } = button;
  Object.assign(confirmation.querySelector("[value=yes]"), { textContent, className: className || "primary" });
  confirmation.returnValue = "";
  confirmation.showModal();
  return new Promise((resolve) => (confirmation.onclose = () => resolve(confirmation.returnValue === "yes")));
}

async function bodyOf(form) {
  if (form.dataset.kind === "upload") {
    const closed = new AbortController();
    form.closest("dialog").onclose = () => closed.abort();
    return upload(form.querySelector("input").files, form.querySelector("progress"), closed.signal);
  }
  const { kind } = form.dataset;
  // What was left alone is not sent, or it would undo what someone else has changed meanwhile.
  const wanted = ([name, value]) => value !== (kind === "changes" ? shown[name] : "");
  const body = Object.fromEntries(Object.entries(valuesOf(form)).filter(wanted));
  if (kind === "changes" && !Object.keys(body).length) return null;
  return kind === "selection" ? { ...selected, ...body } : body;
}

function valuesOf(form) {
  const fields = [...form.querySelectorAll("[name]")];
  return Object.fromEntries(fields.map((it) => [it.name, it.type === "checkbox" ? it.checked : it.value]));
}

async function conclude({ done, reveal, note, kind, go }, reply) {
  go ??= kind === "upload" ? `/releases/${reply.name}/${reply.version}` : reply.go;
  if (go && go !== location.pathname) return location.assign(go);
  if (kind === "selection") tickAll(false);
  if (reveal) {
    revealed.querySelector("p").textContent = note || reply.note;
    revealed.querySelector("code").textContent = reply[reveal];
    revealed.querySelector("[data-copy]").textContent = "Copy";
    revealed.showModal();
  }
  await refresh();
  tell(done || reply.message || "");
}

// A second click, while the first is on its way, does nothing.
async function once(button, work, complain) {
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  await work().catch((error) => complain(error.message));
  button.ariaDisabled = null;
}

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  const data = { ...button.dataset };
  if (data.open) {
    const dialog = document.getElementById(data.open);
    selected = selection(); // As it is now, and as the dialog's title says. The list moves on.
    dialog.querySelector(".problem").textContent = "";
    dialog.querySelector("form").reset();
    shown = valuesOf(dialog);
    dialog.showModal();
  } else if ("close" in data) {
    button.closest("dialog").close();
  } else if ("copy" in data) {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
  } else if (data.send && (!data.consequence || (await accepted(button)))) {
    once(button, async () => conclude(data, await send(data.method, data.send, {})), (text) => tell(text, "bad"));
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target, data = { ...form.dataset };
  if (!data.send) return;
  event.preventDefault();
  const work = async () => {
    const body = await bodyOf(form), reply = body && (await send(data.method, data.send, body));
    form.closest("dialog").close();
    form.reset();
    await (reply ? conclude(data, reply) : tell("Nothing was changed."));
  };
  once(form.querySelector("footer :last-child"), work, (text) => (form.querySelector(".problem").textContent = text));
});

revealed.addEventListener("close", () => (revealed.querySelector("code").textContent = ""));
