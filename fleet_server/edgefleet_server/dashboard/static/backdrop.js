// The picture on which rules are drawn: a device's snapshot, or a file that is sent nowhere.
import { follow, send } from "./api.js";
import { local } from "./enhance.js";

const LONGEST_SIDE = 1920;
const [editor, stage, source, snapshot, input] = ["editor", "stage", "source", "snapshot", "picture"].map((id) => document.getElementById(id));
const { device, camera, width, height } = editor.dataset;
let shape = width / height || null, latest = 0;

async function paint(file) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error("That is not a picture that this browser can read. Try a JPEG or PNG file.");
  });
  const canvas = stage.querySelector("canvas"), scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  Object.assign(canvas, { width: picture.width * scale, height: picture.height * scale });
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  return picture.width / picture.height;
}

async function takeSnapshot(isWanted) {
  source.textContent = "Asking the device for a picture…";
  const url = `/api/v1/devices/${encodeURIComponent(device)}/commands`;
  const { number } = await send("POST", url, { action: "snapshot", camera, expires_in_seconds: 60 });
  const { state, reason } = await follow(`${url}/${number}`, (it) => it.state !== "waiting");
  if (state !== "done") throw new Error(reason || "The device did not answer within a minute.");
  const response = await fetch(`${url}/${number}/file`);
  if (!response.ok) throw new Error((await response.json()).error.message);
  const file = await response.blob();
  if (isWanted()) stage.style.setProperty("--shape", (shape = await paint(file)));
  return `A snapshot from ${local(new Date())}.`;
}

async function takeFile() {
  const own = await paint(input.files[0]);
  stage.style.setProperty("--shape", shape ?? own);
  const differs = shape && Math.abs(own / shape - 1) > 0.02;
  const warning = differs ? " Its shape is not the camera's, so it is stretched: use one that shows the whole frame." : "";
  return `This picture stays in your browser.${warning}`;
}

// Of two that overlap, the one that was asked for last stays.
async function change(take) {
  const mine = ++latest, said = await take(() => mine === latest).catch((error) => error.message);
  if (mine === latest) source.textContent = said;
}

if (shape) stage.style.setProperty("--shape", shape);
if ("fetch" in editor.dataset) change(takeSnapshot);
snapshot?.addEventListener("click", () => change(takeSnapshot));
document.getElementById("choose").addEventListener("click", () => input.click());
input.addEventListener("change", () => input.files.length && change(takeFile).then(() => (input.value = "")));
