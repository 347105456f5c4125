// Fetches the page again every few seconds, and says so when it cannot.
import { enhance, local } from "./enhance.js";
import { morph } from "./morph.js";
import { count } from "./selection.js";

const EVERY_MS = 3000, PATIENCE_MS = 10_000;
const page = document.getElementById("page"), trouble = document.getElementById("trouble");
let timer, request, heard = new Date(), serverTime = Number(document.body.dataset.now);

const age = () => enhance(page, serverTime + (Date.now() - heard) / 1000);

function warn(text, link) {
  const parts = link ? [`${text} `, Object.assign(document.createElement("a"), link)] : [text];
  if (trouble.dataset.text !== text) trouble.replaceChildren(...(text ? parts : []));
  trouble.dataset.text = text;
}

function show(response, fresh) {
  if (response.redirected) return warn("You have been logged out.", { href: response.url, textContent: "Log in again" });
  if (!response.ok) return warn(fresh.getElementById("explanation")?.textContent ?? `The server answered ${response.status}.`);
  [heard, serverTime] = [new Date(), Number(fresh.body.dataset.now)];
  enhance(fresh, serverTime);
  for (const id of ["nav", "page"]) morph(document.getElementById(id), fresh.getElementById(id));
  document.querySelector("meta[name=csrf]").content = fresh.querySelector("meta[name=csrf]").content;
  count();
  warn("");
}

export async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const mine = (request = new AbortController()), always = page.dataset.live === "always";
  const signal = always ? AbortSignal.any([mine.signal, AbortSignal.timeout(PATIENCE_MS)]) : mine.signal;
  let again = always;
  try {
    const response = await fetch(location.href, { signal, headers: { "Edgefleet-Live": "1" } });
    show(response, new DOMParser().parseFromString(await response.text(), "text/html"));
  } catch {
    if (mine.signal.aborted) return;
    warn(`The connection to the server is lost. This page is from ${local(heard)}. Trying again…`);
    age();
    again = true;
  }
  if (again) timer = setTimeout(() => document.hidden || refresh(), EVERY_MS);
}

age();
if (page.dataset.live === "once") refresh();
if (page.dataset.live === "always") {
  timer = setTimeout(refresh, EVERY_MS);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
