// The page's controls.

import { chatChunks, markdownHtml, modelName } from "./client.js";
import * as storage from "./storage.js";
import { Transcript } from "./transcript.js";

const SAMPLING = ["temperature", "top_p", "top_k", "repeat_penalty", "max_tokens", "seed"];
const SAVE_EVERY_MS = 250;
const IME_KEY_CODE = 229; // Safari ends a composition before the Enter that confirms it

const $ = (id) => document.getElementById(id);
const fields = $("settings").elements;
let settings, chatKey, transcript, retry;
let running; // the turn that is being answered, and its controller
let isPressed = false;
let isLeaving = false;

// Follows a growing reply, unless the reader has scrolled up, is selecting text, or is pressing a button.
function followingTheEnd(change) {
  const view = $("scroller");
  const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (isAtEnd && !isPressed && getSelection().type !== "Range") view.scrollTop = view.scrollHeight;
}

const hasText = (reply) => reply.content || reply.reasoning;

function noteOf(reply) {
  const state = !reply.isUnfinished ? "" : reply === running?.reply ? !reply.note && "…" : "unfinished";
  const dropped = reply.dropped && `the context was full, so the first ${reply.dropped} messages were left out`;
  const count = 1 + (reply.others?.length ?? 0);
  const place = count > 1 && `reply ${reply.number ?? 1} of ${count}`;
  const isEmpty = reply !== running?.reply && !hasText(reply) && "with no reply, this question is left out of later prompts";
  return [reply.note, state, place, dropped, isEmpty].filter(Boolean).join(" · ");
}

function show() {
  const turns = storage.turnsOf(chatKey);
  const busy = Boolean(running);
  [$("stop").hidden, $("regenerate").hidden, $("messages").ariaBusy] = [!busy, busy, busy];
  $("send").disabled = $("chats").disabled = $("new").disabled = busy;
  $("regenerate").disabled = $("delete").disabled = busy || !turns.length;
  $("other").hidden = busy || !turns.at(-1)?.[1].others?.length;
  return transcript.show(turns, noteOf);
}

function listChats() {
  const title = (key) => storage.turnsOf(key)[0]?.[0].content.slice(0, 60) ?? "New chat";
  const keys = [...new Set([chatKey, ...storage.chatKeys()])].sort().reverse();
  $("chats").replaceChildren(...keys.map((key) => new Option(title(key), key, false, key === chatKey)));
}

function openChat(key = storage.newChatKey()) {
  chatKey = key;
  report("");
  listChats();
  $("messages").replaceChildren();
  transcript = new Transcript($("messages"), (text) => markdownHtml(text, settings.key), followingTheEnd);
  return show();
}

function report(problem, again) {
  [$("problem").textContent, $("retry").hidden, retry] = [problem, !again, again];
}

// Turns that an earlier reply left out stay out, so that the server can reuse its cache.
function request(earlier, question) {
  const answered = earlier.filter(([, reply]) => hasText(reply));
  const skipped = answered.at(-1)?.[1].dropped ?? 0;
  const turns = [...answered.flat().slice(skipped), question].map(({ role, content }) => ({ role, content }));
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const sampling = SAMPLING.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]);
  return [{ messages: [...system, ...turns], ...Object.fromEntries(sampling) }, skipped];
}

// Resolves to whether any of the reply came. It is saved as it grows.
async function answer(earlier, question, start, again) {
  const reply = { role: "assistant", content: "", reasoning: "", note: "", isUnfinished: true, ...start };
  const [body, skipped] = request(earlier, question);
  const controller = new AbortController();
  const save = () => storage.saveTurn(chatKey, question, reply);
  running = { reply, controller, save };
  transcript.forgetFailures();
  report(""), save(), listChats(), show();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  $("input").focus();

  let [tokens, firstAt, ending, frame] = [0, 0, "", 0];
  try {
    for await (const { choices: [choice], usage, dropped } of chatChunks(body, settings.key, controller.signal)) {
      const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
      reply.dropped ??= skipped + dropped;
      reply.content += content;
      reply.reasoning += reasoning;
      tokens = usage?.completion_tokens ?? tokens + Boolean(content || reasoning);
      if (tokens) firstAt ||= performance.now();
      if (choice?.finish_reason === "length") ending = " · cut short";
      const rate = (1000 * (tokens - 1)) / Math.max(1, performance.now() - firstAt);
      if (tokens) reply.note = `${tokens} token${tokens > 1 ? "s" : ""} · ${rate.toFixed(1)} tokens/s${ending}`;
      if (Date.now() - reply.changedAt > SAVE_EVERY_MS) save();
      frame ||= requestAnimationFrame(() => ((frame = 0), show()));
    }
  } catch (error) {
    if (isLeaving) return true;
    reply.note += " · stopped";
    if (!controller.signal.aborted) report(error.message, tokens ? regenerate : again);
  }
  [running, reply.isUnfinished] = [null, false];
  save();
  return tokens > 0;
}

// Each tab has a draft of its own. This copy is for a new tab, after the browser has been closed.
function setDraft(text) {
  if ($("input").value !== text) $("input").value = text;
  text ? storage.store(storage.DRAFT_KEY, text) : localStorage.removeItem(storage.DRAFT_KEY);
}

async function send() {
  const content = $("input").value;
  if (running || !content.trim()) return;
  setDraft("");
  const id = storage.newId();
  if (!(await answer(storage.turnsOf(chatKey), { role: "user", content }, { id }, send))) {
    storage.removeTurn(chatKey, id);
    setDraft([content, $("input").value].filter(Boolean).join("\n"));
  }
  listChats(), show();
}

async function regenerate() {
  if (running) return;
  const earlier = storage.turnsOf(chatKey);
  const [question, before] = earlier.pop();
  const { others = [], ...last } = before;
  const kept = hasText(last) ? [...others, last] : others;
  if (!(await answer(earlier, question, { id: last.id, others: kept, number: kept.length + 1 }, regenerate)))
    storage.saveTurn(chatKey, question, before);
  show();
}

function showOtherReply() {
  const [question, { others, ...last }] = storage.turnsOf(chatKey).at(-1);
  storage.saveTurn(chatKey, question, { ...others.at(-1), others: [last, ...others.slice(0, -1)] });
  show();
}

function loadSettings(values = storage.stored(storage.SETTINGS_KEY, {})) {
  $("settings").reset();
  for (const [name, value] of Object.entries(values)) fields[name].value = value;
  fields.key.value = sessionStorage.getItem(storage.SETTINGS_KEY) ?? "";
  settings = Object.fromEntries(new FormData($("settings")));
  document.documentElement.style.colorScheme = settings.theme;
}

async function connect() {
  try {
    $("model").textContent = await modelName(settings.key);
    if (retry === connect) report("");
    transcript.forgetFailures();
    show();
  } catch (error) {
    report(error.message, retry ?? connect);
  }
}

// Esc keeps the settings too, but only if they are valid.
function closeSettings() {
  if (!retry) report("");
  if ($("settings").checkValidity()) {
    const { key, ...kept } = Object.fromEntries(new FormData($("settings")));
    sessionStorage.setItem(storage.SETTINGS_KEY, key);
    storage.store(storage.SETTINGS_KEY, kept);
    loadSettings(kept);
  } else {
    loadSettings(settings);
    report("The settings were not changed, because one of the values was not valid.");
  }
  connect();
}

function savePlace() {
  running?.save();
  const place = { chatKey, draft: $("input").value, scrollTop: $("scroller").scrollTop };
  storage.store(storage.PLACE_KEY, place, sessionStorage);
}

// The second click of a double click would land on the button that the first one brought.
const once = (action) => (event) => event.detail < 2 && action();

$("composer").onsubmit = (event) => (event.preventDefault(), send());
$("input").oninput = () => setDraft($("input").value);
$("input").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === IME_KEY_CODE) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !$("dialog").open) running?.controller.abort();
};
$("stop").onclick = once(() => (running?.controller.abort(), $("input").focus()));
$("regenerate").onclick = once(regenerate);
$("other").onclick = showOtherReply;
$("retry").onclick = () => retry();
$("new").onclick = () => (openChat(), $("input").focus());
$("chats").onchange = () => openChat($("chats").value);
$("delete").onclick = () => {
  if (!confirm("Delete this chat?")) return;
  storage.removeChat(chatKey);
  openChat(storage.chatKeys()[0]);
};
$("open-settings").onclick = () => $("dialog").showModal();
$("dialog").onclose = closeSettings;
$("scroller").onpointerdown = () => (isPressed = true);
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (isPressed = false));
addEventListener("storage", (event) => {
  if (event.key === storage.SETTINGS_KEY && !$("dialog").open) loadSettings();
  if (event.key !== storage.DRAFT_KEY) storage.mendAfter(event), listChats(), show();
});
addEventListener("storagefull", () => report("The browser could not keep this. Delete some chats to make room."));
addEventListener("beforeunload", () => (isLeaving = true));
addEventListener("pageshow", () => (isLeaving = false));
addEventListener("pagehide", savePlace);
document.onvisibilitychange = savePlace; // a phone may close a hidden tab without a word

const place = storage.stored(storage.PLACE_KEY, {}, sessionStorage);
loadSettings();
$("input").value = place.draft ?? storage.stored(storage.DRAFT_KEY, "");
const drawn = openChat(place.chatKey ?? storage.chatKeys()[0]);
connect();
await drawn;
$("scroller").scrollTop = place.scrollTop ?? $("scroller").scrollHeight;
