// Which devices are ticked.

const boxes = () => [...document.querySelectorAll("[name=ids]")];
const everything = () => document.querySelector("[data-matching]");

export function selection() {
  if (everything()?.checked) return { matching: everything().dataset.matching };
  return { ids: boxes().filter((it) => it.checked).map((it) => it.value) };
}

export function count() {
  if (everything()?.checked) for (const box of boxes()) box.checked = true;
  const ticked = boxes().filter((it) => it.checked).length, all = ticked === boxes().length;
  const page = document.querySelector("[data-tick-page]");
  if (page) Object.assign(page, { checked: all, indeterminate: ticked > 0 && !all });
  const total = everything()?.checked ? Number(everything().dataset.total) : ticked;
  for (const it of document.querySelectorAll("[data-selected]:not(dialog[open] *)")) {
    it.textContent = `${total.toLocaleString("en")} device${total === 1 ? "" : "s"}`;
  }
}

export function tickAll(checked) {
  if (everything() && !checked) everything().checked = false;
  for (const box of boxes()) box.checked = checked;
  count();
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[name=ids], [data-tick-page]") && everything()) everything().checked = false;
  if (target.matches("[data-tick-page], [data-matching]")) tickAll(target.checked);
  else if (target.matches("[name=ids]")) count();
});
