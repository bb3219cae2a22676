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

function noteOf(reply) {
  const isRunning = running && storage.nameOf(reply) === storage.nameOf(running.reply);
  const state = !reply.isUnfinished ? "" : isRunning ? !reply.note && "…" : "unfinished";
  const dropped = reply.dropped && `the context was full, so the first ${reply.dropped} messages were left out`;
  const number = 1 + reply.others.filter((other) => other.startedAt < reply.startedAt).length;
  const place = reply.others.length && `reply ${number} of ${1 + reply.others.length}`;
  const isEmpty = !isRunning && !storage.hasText(reply) && "with no reply, this question is left out of later prompts";
  return [reply.note, state, place, dropped, isEmpty].filter(Boolean).join(" · ");
}

function show() {
  const turns = storage.turnsOf(chatKey);
  const busy = Boolean(running);
  [$("stop").hidden, $("regenerate").hidden, $("messages").ariaBusy] = [!busy, busy, busy];
  $("send").disabled = $("chats").disabled = $("new").disabled = busy;
  $("regenerate").disabled = $("delete").disabled = busy || !turns.length;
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
  transcript = new Transcript($("messages"), (text) => markdownHtml(text, settings.key), followingTheEnd, showOtherReply);
  return show();
}

function report(problem, again) {
  [$("problem").textContent, $("retry").hidden, retry] = [problem, !again, again];
}

// Turns that an earlier reply left out stay out, so that the server can reuse its cache.
function request(earlier, question) {
  const answered = earlier.filter(([, reply]) => storage.hasText(reply));
  const skipped = answered.at(-1)?.[1].dropped ?? 0;
  const turns = [...answered.flat().slice(skipped), question].map(({ role, content }) => ({ role, content }));
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const sampling = SAMPLING.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]);
  return [{ messages: [...system, ...turns], ...Object.fromEntries(sampling) }, skipped];
}

function newReply(id) {
  const now = Date.now();
  return { id, startedAt: now, chosenAt: now, role: "assistant", content: "", reasoning: "", note: "", isUnfinished: true };
}

// Resolves to whether any of the reply came. It is saved as it grows.
async function answer(earlier, question, reply, again) {
  const [body, skipped] = request(earlier, question);
  const controller = new AbortController();
  let savedAt;
  const save = () => ((savedAt = Date.now()), storage.saveTurn(chatKey, question, reply));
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
      if (Date.now() - savedAt > SAVE_EVERY_MS) save();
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
  const reply = newReply(storage.newId());
  if (!(await answer(storage.turnsOf(chatKey), { role: "user", content }, reply, send))) {
    storage.removeTurn(chatKey, reply);
    setDraft([content, $("input").value].filter(Boolean).join("\n"));
  }
  listChats(), show();
}

async function regenerate() {
  if (running) return;
  const earlier = storage.turnsOf(chatKey);
  const [question, { id }] = earlier.pop();
  await answer(earlier, question, newReply(id), regenerate);
  show();
}

// Goes back through a turn's replies, and from the first one round to the last.
function showOtherReply(turn) {
  const [question, { startedAt, others }] = storage.turnsOf(chatKey)[turn];
  others.sort((a, b) => b.startedAt - a.startedAt);
  const other = others.find((reply) => reply.startedAt < startedAt) ?? others[0];
  storage.saveTurn(chatKey, question, { ...other, chosenAt: Date.now() });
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
