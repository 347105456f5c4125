// Uploads a release's folder as the CLI does: each file under its hash, which the server checks.
import { send } from "./api.js";

const MOST_MANIFEST_BYTES = 4 * 2 ** 20;

async function hashOf(file) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", await file.arrayBuffer()));
  return [...digest].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function namedBy(manifest, path) {
  try {
    const it = JSON.parse(await manifest.slice(0, MOST_MANIFEST_BYTES).text());
    const files = it.wheels ?? [...it.model_files, it.stand_in_file, it.labels, it.tokenizer, it.recorded_answers, ...(it.known_answer_files ?? [])];
    return files.flatMap((file) => [file, file?.tensor_map]).filter(Boolean);
  } catch {
    throw new Error(`${path} is damaged. Build the release again.`);
  }
}

// Gives the body that publishes it.
export async function upload(chosen, progress, signal) {
  const files = new Map([...chosen].map((it) => [it.webkitRelativePath.replace(/^[^/]*\//, ""), it]));
  const uploads = new Map(), body = { manifests: [] };
  for (const [path, file] of files) {
    if (path === "report.json") uploads.set((body.report = await hashOf(file)), path);
    const [isManifest, inner = ""] = path.match(/^(\.reserve\/)?[^/.][^/]*\/manifest\.json$/) ?? [];
    if (!isManifest) continue;
    for (const it of await namedBy(file, path)) {
      if (!files.has(inner + it.path)) throw new Error(`The folder lacks ${inner + it.path}. Build the release again.`);
      uploads.set(it.sha256, inner + it.path);
    }
    body.manifests.push(await hashOf(file));
    uploads.set(body.manifests.at(-1), path);
  }
  if (!body.manifests.length) throw new Error("That folder holds no release. Choose the one with a folder for each target.");
  const max = [...uploads.values()].reduce((sum, path) => sum + files.get(path).size, 0);
  Object.assign(progress, { hidden: false, value: 0, max });
  for (const [hash, path] of uploads) {
    const url = `/api/v1/files/${encodeURIComponent(hash)}`;
    if (!(await fetch(url, { method: "HEAD", signal })).ok) {
      await send("PUT", url, files.get(path), signal).catch((error) => {
        throw new Error(`${path}: ${error.message}`);
      });
    }
    progress.value += files.get(path).size;
  }
  signal.throwIfAborted();
  return body;
}
