// The list of a camera's lines and zones. It saves what was changed as the device's own settings.
import { follow, send } from "./api.js";
import "./backdrop.js";
import { Stage } from "./drawing.js";

const SHADES = ["s4", "s2", "s3", "s0", "s5"];
const FIELDS = { lines: ["points", "direction", "anchor"], zones: ["points", "dwell", "anchor"] };
const HINTS = {
  lines: "Drag across the frame, or press on each end of the line.",
  zones: "Press on each corner, and then on the first again.",
  none: `Drag a point to move it.${matchMedia("(pointer: fine)").matches ? " With the focus on one, the arrow keys do too." : ""}`,
};
const [editor, form, finish, cancel, saved] = ["editor", "rules", "finish", "cancel", "saved"].map((id) => document.getElementById(id));
const { device, camera } = editor.dataset, problem = form.querySelector(".problem");
const stage = new Stage(document.getElementById("stage"), changed);
// Each rule has the values that it has `inherited`, its `own` as they are saved, and those shown.
let rules = [], removed = [], made = 0, saves = 0;

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const keyOf = (rule, ...more) => ["cameras", camera, rule.table, rule.name, ...more].map((it) => JSON.stringify(it)).join(".");
const usual = (field, value) => (field === "anchor" ? (value === "bottom" ? value : "centre") : field === "points" ? value : String(value ?? ""));
const savedValue = (rule, field) => usual(field, rule.own[field] ?? rule.inherited[field]);
const changedFields = (rule) => FIELDS[rule.table].filter((it) => !same(rule[it], savedValue(rule, it)));
const isUnsaved = () => removed.length > 0 || rules.some((it) => changedFields(it).length);

function changed(rule) {
  const { draft } = stage;
  if (rule) showRow(rule);
  if (isUnsaved()) [saved.textContent, saves] = ["Not saved yet.", saves + 1];
  else if (saved.textContent === "Not saved yet.") saved.textContent = "";
  document.getElementById("hint").textContent = draft || rules.length ? HINTS[draft?.table ?? "none"] : "";
  document.getElementById("none").hidden = rules.length > 0;
  for (const it of editor.querySelectorAll("[data-draw]")) it.hidden = Boolean(draft);
  [finish.hidden, cancel.hidden] = [!(draft?.points.length >= 3), !draft];
}

function showRow(rule) {
  const { row, points: [[x1, y1], [x2, y2]] } = rule, field = (name) => row.querySelector(`[name=${name}]`);
  row.querySelector("b").textContent = `${rule.table === "lines" ? "Line" : "Zone"} ${rule.name}`;
  field("name").closest("label").hidden = Boolean(rule.own.points ?? rule.inherited.points); // Its counts go by its name.
  if (rule.table !== "lines") return;
  const ways = ["", ...(Math.abs(y2 - y1) >= Math.abs(x2 - x1) ? ["left", "right"] : ["up", "down"])];
  for (const it of field("direction").options) it.hidden = it.disabled = !ways.includes(it.value);
  if (!ways.includes(rule.direction)) field("direction").value = rule.direction = "";
}

function add(rule) {
  const row = document.getElementById("rule").content.firstElementChild.cloneNode(true);
  rules.push(Object.assign(rule, { row, shade: SHADES[made++ % SHADES.length] }));
  for (const it of FIELDS[rule.table]) rule[it] ??= savedValue(rule, it);
  row.classList.add(rule.shade);
  for (const input of row.querySelectorAll("[name]")) {
    if (input.name in rule) Object.assign(input, { value: rule[input.name], disabled: rule.held });
    else input.closest("label").remove();
  }
  row.oninput = ({ target }) => {
    rule[target.name] = target.value.trim();
    stage.show(rule);
    changed(rule);
  };
  Object.assign(row.querySelector("[data-redraw]"), { hidden: rule.held, onclick: () => redraw(rule) });
  Object.assign(row.querySelector("[data-remove]"), { hidden: Boolean(rule.inherited.points), onclick: () => remove(rule) });
  const origin = "It comes from the device's own file, a group or the fleet, and can be removed only there.";
  row.querySelector("small").textContent = rule.held ? "The device's own file holds it as it is." : rule.inherited.points ? origin : "";
  form.querySelector("ul").append(row);
  stage.show(rule);
  changed(rule);
}

function remove(rule) {
  stage.end(false);
  rules = rules.filter((it) => it !== rule);
  if (rule.own.points) removed.push(rule);
  rule.row.remove();
  stage.hide(rule);
  changed();
}

async function drawNew(table) {
  const points = await stage.draw(table, SHADES[made % SHADES.length]);
  let number = 1;
  while ([...rules, ...removed].some((it) => it.name === `${table.slice(0, -1)}-${number}`)) number++;
  if (points) add({ table, name: `${table.slice(0, -1)}-${number}`, points, inherited: {}, own: {}, held: false });
}

async function redraw(rule) {
  document.getElementById("stage").scrollIntoView({ block: "nearest" });
  const points = await stage.draw(rule.table, rule.shade);
  if (!points) return;
  stage.show(Object.assign(rule, { points }));
  changed(rule);
}

// The change of settings, and each rule's own values once that is made.
function edit() {
  const names = [...JSON.parse(editor.dataset.names), ...rules.map((it) => it.name)];
  const twice = names.find((it, at) => names.indexOf(it) < at);
  if (twice) throw new Error(`Two rules are named ${twice}. Give each its own name.`);
  const values = {}, unset = removed.map((it) => keyOf(it)), owns = new Map();
  for (const rule of rules) {
    const own = { ...rule.own };
    for (const field of changedFields(rule)) {
      if (rule[field]) {
        values[keyOf(rule, field)] = own[field] = rule[field];
      } else if (field in rule.inherited) {
        throw new Error(`The ${field} of ${rule.name} is set in the device's own file, a group or the fleet. It can be changed here, but cleared only there.`);
      } else {
        unset.push(keyOf(rule, field));
        delete own[field];
      }
    }
    owns.set(rule, own);
  }
  return [{ device, values, unset }, owns];
}

// The page may have been open for long, and must undo nothing that it has not shown.
async function refuseIfOutdated() {
  const page = await fetch(location.pathname, { cache: "no-store" }).then((it) => it.text()).catch(() => "");
  const fresh = new DOMParser().parseFromString(page, "text/html").getElementById("editor");
  if (!fresh) throw new Error("The camera's present rules could not be read, so nothing was saved. You may have been logged out.");
  const theirs = JSON.parse(fresh.dataset.rules), isAlike = (a, b) => same(a, b) || (a && b && +a === +b);
  for (const rule of [...removed, ...rules]) {
    const now = theirs.find((it) => it.table === rule.table && it.name === rule.name);
    const fields = removed.includes(rule) ? FIELDS[rule.table] : changedFields(rule);
    if (!savedValue(rule, "points")) {
      const isReplacement = removed.some((it) => keyOf(it) === keyOf(rule));
      if (now && !isReplacement) throw new Error(`Somebody has added ${rule.name} since this page was opened. Give yours another name.`);
    } else if (fields.some((it) => !now || !isAlike(savedValue(now, it), savedValue(rule, it)))) {
      throw new Error(`Somebody has changed ${rule.name} since this page was opened, so nothing was saved. Reload to see it.`);
    }
  }
}

async function save() {
  if (!isUnsaved()) return void (saved.textContent = "Nothing was changed.");
  const [body, owns] = edit();
  await refuseIfOutdated();
  const { change } = await send("POST", "/api/v1/settings/changes", body);
  removed = [];
  for (const [rule, own] of owns) showRow(Object.assign(rule, { own }));
  saved.textContent = change ? `Saved as change ${change.id}. It is on its way to the device.` : "Saved.";
  if (change) report(change.id, ++saves).catch(() => {});
}

async function report(id, mine) {
  const change = await follow(`/api/v1/settings/changes/${id}`, (it) => it.settled || mine !== saves);
  if (mine !== saves) return;
  const refusal = Object.values(change.problems)[0] ?? (change.state === "rolled-back" && change.reason);
  if (refusal) [saved.textContent, problem.textContent] = ["", `The device did not take change ${id}. ${refusal} Reload to see what it has.`];
  else saved.textContent = `Saved as change ${id}. ${change.counts.applied ? "The device has it." : "The device gets it when it is next heard."}`;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (editor.inert) return;
  const focused = document.activeElement;
  [problem.textContent, editor.inert] = ["", true];
  await save().catch((error) => (problem.textContent = error.message));
  editor.inert = false;
  focused.focus();
});
for (const it of editor.querySelectorAll("[data-draw]")) it.addEventListener("click", () => drawNew(it.dataset.draw));
finish.addEventListener("click", () => stage.end(true));
cancel.addEventListener("click", () => stage.end(false));
document.addEventListener("keydown", ({ key }) => key === "Escape" && stage.end(false));
window.addEventListener("beforeunload", (event) => isUnsaved() && event.preventDefault());

JSON.parse(editor.dataset.rules).forEach(add);
changed();
