// The page: its chats, which the browser keeps, and its controls.

import { chatChunks, modelName } from "./client.js";
import { element, markdown } from "./markdown.js";

const SAMPLING = ["temperature", "top_p", "top_k", "repeat_penalty", "max_tokens", "seed"];
// A key for each chat, so that two tabs do not write over each other's.
const CHAT_PREFIX = "rlx-run.v1.chat.";
const SETTINGS_KEY = "rlx-run.v1.settings";

const $ = (id) => document.getElementById(id);
const fields = $("settings").elements;
let chatKey, messages, controller;

function stored(key, otherwise) {
  try {
    return JSON.parse(localStorage.getItem(key)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

function store(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    $("problem").textContent = "The browser could not keep this. Delete some chats to make room.";
  }
}

function chatKeys() {
  return Object.keys(localStorage).filter((key) => key.startsWith(CHAT_PREFIX)).sort().reverse();
}

function openChat(key = CHAT_PREFIX + Date.now()) {
  [chatKey, messages] = [key, stored(key, [])];
  $("problem").textContent = "";
  showChat();
}

function showChat() {
  const title = (key) => stored(key, [])[0]?.content.slice(0, 60) ?? "New chat";
  const keys = [...new Set([chatKey, ...chatKeys()])].sort().reverse();
  $("chats").replaceChildren(...keys.map((key) => new Option(title(key), key, false, key === chatKey)));
  $("messages").replaceChildren(...messages.map(article));
  $("scroller").scrollTop = $("scroller").scrollHeight;
  showControls();
}

function showControls() {
  const busy = Boolean(controller);
  [$("stop").hidden, $("send").hidden, $("messages").ariaBusy] = [!busy, busy, busy];
  $("chats").disabled = $("new").disabled = busy;
  $("regenerate").disabled = $("delete").disabled = busy || !messages.length;
}

function article(message) {
  if (message.role === "user") return element("article", { className: "user" }, message.content);
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), element("div"));
  return fill(element("article", { className: "assistant" }, reasoning, element("div"), element("small")), message);
}

function fill(node, { content, reasoning, note }) {
  const [folded, body, footnote] = node.children;
  folded.hidden = !reasoning;
  folded.lastChild.textContent = reasoning;
  body.replaceChildren(...markdown(content));
  footnote.textContent = note;
  return node;
}

function request() {
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const sampling = SAMPLING.filter((name) => fields[name].value).map((name) => [name, Number(fields[name].value)]);
  const turns = messages.map(({ role, content }) => ({ role, content }));
  return { messages: [...system, ...turns], ...Object.fromEntries(sampling) };
}

// Resolves to false, with the chat as it was, if no reply came.
async function answer(turns) {
  const before = messages;
  const reply = { role: "assistant", content: "", reasoning: "", note: "…" };
  messages = turns;
  const chunks = chatChunks(request(), fields.key.value, (controller = new AbortController()).signal);
  messages = [...turns, reply];
  $("problem").textContent = "";
  showChat();
  $("input").focus();

  const node = $("messages").lastChild;
  let [tokens, firstAt, ending, frame] = [0, 0, "", 0];
  const draw = () => {
    const view = $("scroller");
    const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
    fill(node, reply);
    if (isAtEnd) view.scrollTop = view.scrollHeight;
  };
  try {
    for await (const { choices: [choice], usage } of chunks) {
      const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
      reply.content += content;
      reply.reasoning += reasoning;
      tokens = usage?.completion_tokens ?? tokens + Boolean(content || reasoning);
      if (tokens) firstAt ||= performance.now();
      if (choice?.finish_reason === "length") ending = " · cut short";
      const rate = (1000 * (tokens - 1)) / Math.max(1, performance.now() - firstAt);
      if (tokens) reply.note = `${tokens} tokens · ${rate.toFixed(1)} tokens/s${ending}`;
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(draw);
    }
  } catch (error) {
    reply.note += " · stopped";
    if (!controller.signal.aborted) $("problem").textContent = error.message;
  }
  controller = null;
  if (tokens) store(chatKey, messages);
  else messages = before;
  cancelAnimationFrame(frame);
  draw();
  if (!tokens || !before.length) showChat();
  showControls();
  return tokens > 0;
}

async function applySettings() {
  const { key, ...kept } = Object.fromEntries(new FormData($("settings")));
  store(SETTINGS_KEY, kept);
  sessionStorage.setItem(SETTINGS_KEY, key);
  document.documentElement.style.colorScheme = kept.theme;
  try {
    $("model").textContent = await modelName(key);
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  const content = $("input").value;
  if (controller || !content.trim()) return;
  $("input").value = "";
  if (!(await answer([...messages, { role: "user", content }]))) $("input").value = content + $("input").value;
};
$("input").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !$("dialog").open) controller?.abort();
};
$("stop").onclick = () => (controller?.abort(), $("input").focus());
$("regenerate").onclick = () => answer(messages.slice(0, -1));
$("new").onclick = () => (openChat(), $("input").focus());
$("chats").onchange = () => openChat($("chats").value);
$("delete").onclick = () => {
  if (!confirm("Delete this chat?")) return;
  localStorage.removeItem(chatKey);
  openChat(chatKeys()[0]);
};
$("open-settings").onclick = () => $("dialog").showModal();
$("dialog").onclose = applySettings;

for (const [name, value] of Object.entries(stored(SETTINGS_KEY, {}))) fields[name].value = value;
fields.key.value = sessionStorage.getItem(SETTINGS_KEY) ?? "";
openChat(chatKeys()[0]);
applySettings();
