// The server's routes, as the page uses them.

const UNREACHABLE = "The server cannot be reached. Check that rlx-run serve is running.";

async function call(path, key, options) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (/[^\0-\xff]/.test(key)) throw new Error("The API key has a character that no key can have. Correct it in Settings.");
  const response = await fetch(path, { headers, ...options }).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (response.ok) return response;
  if (response.status === 401 && key) throw new Error("The server refused the API key. Correct it in Settings.");
  if (response.status === 401) throw new Error("This server needs an API key. Enter it in Settings.");
  const { error } = await response.json().catch(() => ({})); // a proxy may answer with a page
  if (error?.code === "context_length_exceeded")
    throw new Error("This message is too long for the model's context. Shorten it, or the system prompt.");
  throw new Error(error?.message ?? `The server answered with status ${response.status}.`);
}

// Those that write text, the default first. If there is none, the server says why when it is asked.
export async function chatModels(key, signal) {
  const { data } = await (await call("v1/models", key, { signal })).json();
  const writers = data.filter(({ use }) => use === "generate");
  return writers.length ? writers : data.slice(0, 1);
}

export async function markdownHtml(text, key) {
  return (await (await call("markdown", key, { method: "POST", body: JSON.stringify({ text }) })).json()).html;
}

// A seed has up to 64 bits, and a Number would keep only 53 of them.
const jsonNumber = (text) => (/^\d+$/.test(text) ? BigInt(text) : JSON.stringify(Number(text)));

// `sampling` holds pairs of a name and a number as it was typed.
// The first chunk says how many of the oldest messages did not fit the context.
export async function* chatChunks(model, messages, sampling, key, signal) {
  const rest = JSON.stringify({ model, messages, truncation: "auto", stream: true, stream_options: { include_usage: true } });
  const body = `{${sampling.map(([name, text]) => `"${name}":${jsonNumber(text)},`).join("")}${rest.slice(1)}`;
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  yield { choices: [], dropped: Number(response.headers.get("Rlx-Dropped-Messages")) };
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read().catch(() => ({ done: true }))).done; ) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection to the server was lost.");
}
