// What only the browser can add to a page: local times, and the labels of cells on a phone.

const FORMATS = {
  clock: { hour: "2-digit", minute: "2-digit" },
  day: { day: "numeric", month: "short" },
};
const UNITS = [["year", 2 * 31_536_000, 31_536_000], ["day", 2 * 86_400, 86_400], ["hour", 3600, 3600], ["minute", 60, 60]];
const relative = new Intl.RelativeTimeFormat("en");
const formatters = new Map();

export function local(date, form) {
  const distant = date.getFullYear() !== new Date().getFullYear();
  const key = `${form} ${distant}`;
  const options = FORMATS[form] ?? { ...FORMATS.day, ...(distant && { year: "numeric" }), ...FORMATS.clock };
  if (!formatters.has(key)) formatters.set(key, new Intl.DateTimeFormat(undefined, options));
  return formatters.get(key).format(date);
}

function age(seconds) {
  const [unit, , length] = UNITS.find(([, least]) => Math.abs(seconds) >= least) ?? [];
  return unit ? relative.format(Math.trunc(seconds / length), unit) : "just now";
}

// `now` is by the server's clock, which stamped the times. The browser's may be wrong.
export function enhance(root, now) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime), { form } = time.dataset;
    const when = local(date, form), since = age(date / 1000 - now);
    if (form === "stack") {
      time.replaceChildren(since, Object.assign(document.createElement("small"), { textContent: when }));
    } else {
      time.textContent = form === "full" ? `${when} (${since})` : when;
    }
  }
  for (const table of root.querySelectorAll("table")) {
    const labels = [...table.tHead.rows[0].cells].map((it) => (it.querySelector(".unseen") ? "" : it.textContent.trim()));
    for (const cell of table.querySelectorAll("tbody td")) {
      if (labels[cell.cellIndex] && cell.colSpan === 1) cell.dataset.label = labels[cell.cellIndex];
      cell.toggleAttribute("data-blank", !cell.textContent.trim() && !cell.querySelector("input"));
    }
  }
}
