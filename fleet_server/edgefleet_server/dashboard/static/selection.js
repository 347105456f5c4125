// Which devices are ticked.

const boxes = () => [...document.querySelectorAll("[name=ids]")];
const everything = () => document.querySelector("[data-matching]");
let search; // The one for which "all that match" was ticked. It does not carry over to another.

export function selection() {
  if (everything()?.checked) return { matching: everything().dataset.matching };
  return { ids: boxes().filter((it) => it.checked).map((it) => it.value) };
}

export function count() {
  if (search !== undefined && search !== document.getElementById("bulk")?.dataset.search) return tickAll(false);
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
  search = everything()?.checked ? document.getElementById("bulk").dataset.search : undefined;
  for (const box of boxes()) box.checked = checked;
  count();
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[name=ids], [data-tick-page]") && everything()) everything().checked = false;
  if (target.matches("[data-tick-page], [data-matching]")) tickAll(target.checked);
  else if (target.matches("[name=ids]")) count();
});
