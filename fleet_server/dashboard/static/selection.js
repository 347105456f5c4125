// Which devices are ticked.

const boxes = () => [...document.querySelectorAll("[name=ids]")];
const everything = () => document.querySelector("[data-matching]");

export function selection() {
  if (everything()?.checked) return { matching: Number(everything().dataset.matching) };
  return { ids: boxes().filter((it) => it.checked).map((it) => it.value) };
}

export function count() {
  const ticked = boxes().filter((it) => it.checked).length, all = ticked === boxes().length;
  if (everything() && !all) everything().checked = false;
  const page = document.querySelector("[data-tick-page]");
  if (page) Object.assign(page, { checked: all, indeterminate: ticked > 0 && !all });
  const total = selection().matching ?? ticked;
  for (const it of document.querySelectorAll("[data-selected]:not(dialog[open] *)")) {
    it.textContent = `${total.toLocaleString("en")} device${total === 1 ? "" : "s"}`;
  }
}

export function tickAll(checked) {
  for (const box of boxes()) box.checked = checked;
  count();
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-tick-page], [data-matching]")) tickAll(target.checked);
  else if (target.matches("[name=ids]")) count();
});
