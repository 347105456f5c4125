// Filters, sorting and paging change the address, and the page follows it without a reload.
import { refresh } from "./live.js";

const TYPING_MS = 250;
let typing;

function apply(form) {
  clearTimeout(typing);
  const url = new URL(location.href);
  url.searchParams.delete("page");
  for (const [name, value] of new FormData(form)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  // A date means that day where the reader is.
  const dated = [...form.querySelectorAll("[type=date]")].some((it) => it.value);
  if (dated) url.searchParams.set("zone", Intl.DateTimeFormat().resolvedOptions().timeZone);
  else url.searchParams.delete("zone");
  history.replaceState(null, "", url);
  refresh();
}

document.addEventListener("input", ({ target }) => {
  const form = target.closest("form[data-filter]");
  if (!form) return;
  clearTimeout(typing);
  if (target.matches("select")) apply(form);
  else typing = setTimeout(apply, TYPING_MS, form);
});

document.addEventListener("submit", (event) => {
  if (!event.target.matches("[data-filter]")) return;
  event.preventDefault();
  apply(event.target);
});

document.addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-stay]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const list = link.closest(".pager")?.parentElement;
  history.replaceState(null, "", link.href);
  await refresh();
  if (list?.getBoundingClientRect().top < 0) list.scrollIntoView();
});
