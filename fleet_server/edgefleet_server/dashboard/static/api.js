// One request to the server. It throws the server's own sentence.

export async function send(method, url, body, signal) {
  const headers = { "Edgefleet-CSRF": document.querySelector("meta[name=csrf]").content };
  if (body && !(body instanceof Blob)) [headers["Content-Type"], body] = ["application/json", JSON.stringify(body)];
  const response = await fetch(url, { method, headers, body, signal }).catch(() => {
    throw new Error("The server did not answer. Look at the page before you try again.");
  });
  if (response.status === 401) throw new Error("You have been logged out. Reload the page to log in.");
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(reply.error?.message ?? `The server answered ${response.status}.`);
  return reply;
}

// Fetches a document again and again, until it says that something is over.
export async function follow(url, isOver) {
  for (let pause = 200; ; pause = Math.min(1.5 * pause, 3000)) {
    const reply = await send("GET", url);
    if (isOver(reply)) return reply;
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}
