// The page's controls.

import { Attachments } from "./attachments.js";
import { chatChunks, chatModels, markdownHtml } from "./client.js";
import * as pictures from "./pictures.js";
import * as storage from "./storage.js";
import { PATIENCE_MS, Transcript } from "./transcript.js";

const SAMPLING = ["temperature", "top_p", "top_k", "repeat_penalty", "max_tokens", "seed"];
const SAVE_EVERY_MS = 250;
const NEAR_END_PX = 60;
const IME_KEY_CODE = 229; // Safari ends a composition before the Enter that confirms it

const $ = (id) => document.getElementById(id);
const fields = $("settings").elements;
const attached = new Attachments($("attached"), report, followingTheEnd);
let settings, chatKey, transcript, retry;
let running; // the turn that is being answered, and its controller
let isPressed = false;
let isLeaving = false;
let [isFollowing, lastTop] = [true, 0];

// Follows a growing reply, unless the reader has scrolled up, is selecting text, or is pressing a button.
function followingTheEnd(change) {
  const view = $("scroller");
  const gap = () => view.scrollHeight - view.scrollTop - view.clientHeight;
  if (view.scrollTop !== lastTop) isFollowing = view.scrollTop > lastTop;
  isFollowing = gap() < 1 || (isFollowing && gap() < NEAR_END_PX);
  change();
  if (isFollowing && gap() >= 1 && !isPressed && getSelection().type !== "Range") view.scrollTop = view.scrollHeight;
  lastTop = view.scrollTop;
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
  $("send").disabled = $("chats").disabled = $("models").disabled = $("new").disabled = busy;
  $("regenerate").disabled = $("delete").disabled = busy || !turns.length;
  return transcript.show(turns, noteOf);
}

function listChats() {
  const title = (key) => (storage.turnsOf(key)[0]?.[0].content.slice(0, 60) ?? "New chat").trim() || "A picture";
  const keys = [...new Set([chatKey, ...storage.chatKeys()])].sort().reverse();
  $("chats").replaceChildren(...keys.map((key) => new Option(title(key), key, false, key === chatKey)));
}

// This tab's choice, or else the last one of any tab, or else the server's default.
async function chosenModel(signal) {
  const models = await chatModels(settings.key, signal);
  const name = $("models").value || storage.stored(storage.MODEL_KEY, "");
  const model = models.find(({ id }) => id === name) ?? models[0];
  $("models").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === model.id)));
  [$("models").hidden, $("model").hidden] = [models.length < 2, models.length > 1];
  $("model").textContent = model.id;
  $("attach").hidden = !model.vision;
  return model;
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
// They get another chance once anything that decided the room for them has changed.
async function request(earlier, question, model) {
  const answered = earlier.filter(([, reply]) => storage.hasText(reply));
  const roomAfter = (turns) => {
    const length = turns.reduce((sum, [, reply]) => sum + reply.content.length, 0);
    return [model.id, model.max_model_len, settings.system.length, settings.max_tokens, length].join();
  };
  const last = answered.at(-1)?.[1];
  const skipped = last?.room === roomAfter(answered.slice(0, -1)) ? last.dropped : 0;
  const turns = await Promise.all([...answered.flat().slice(skipped), question].map(pictures.asMessage));
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  return { messages: [...system, ...turns], skipped, room: roomAfter(answered) };
}

function whyCutShort({ out_of_memory: isOutOfMemory }, usage, model) {
  if (isOutOfMemory) return "the server's memory is full";
  return usage?.total_tokens >= model.max_model_len ? "the context is full" : "it reached the most tokens allowed";
}

function newReply(id) {
  const now = Date.now();
  return { id, startedAt: now, chosenAt: now, role: "assistant", content: "", reasoning: "", note: "", isUnfinished: true };
}

// Resolves to whether any of the reply came. It is saved as it grows.
async function answer(earlier, question, reply, again) {
  const [key, controller] = [chatKey, new AbortController()];
  let savedAt;
  const save = () => ((savedAt = Date.now()), storage.saveTurn(key, question, reply));
  running = { reply, controller, save };
  transcript.forgetFailures();
  report(""), save(), listChats(), show();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  $("input").focus();

  let [tokens, firstAt, frame, cut] = [0, 0, 0, null];
  try {
    const model = await chosenModel(controller.signal); // the server may have been restarted
    const { messages, skipped, room } = await request(earlier, question, model);
    const sampling = SAMPLING.filter((name) => settings[name]).map((name) => [name, settings[name]]);
    for await (const { choices: [choice], usage, dropped } of chatChunks(model.id, messages, sampling, settings.key, controller.signal)) {
      const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
      reply.dropped ??= skipped + dropped;
      reply.room = room;
      reply.content += content;
      reply.reasoning += reasoning;
      tokens = usage?.completion_tokens ?? tokens + Boolean(content || reasoning);
      if (tokens) firstAt ||= performance.now();
      if (choice?.finish_reason === "length") cut = choice;
      const ending = cut ? ` · cut short: ${whyCutShort(cut, usage, model)}` : "";
      const rate = (1000 * (tokens - 1)) / Math.max(1, performance.now() - firstAt);
      if (tokens) reply.note = `${tokens} token${tokens > 1 ? "s" : ""} · ${rate.toFixed(1)} tokens/s${ending}`;
      if (Date.now() - savedAt > SAVE_EVERY_MS) save();
      frame ||= requestAnimationFrame(() => ((frame = 0), show()));
    }
    if (!tokens) throw new Error(cut ? "The context has no room for a reply. Shorten the message, or the system prompt." : "The model gave no reply.");
  } catch (error) {
    if (isLeaving) return true;
    reply.note += " · stopped";
    if (!controller.signal.aborted) report(error.message, tokens ? () => regenerate(reply.id) : again);
  }
  [running, reply.isUnfinished] = [null, false];
  save();
  return tokens > 0;
}

function setDraft(text) {
  if ($("input").value !== text) $("input").value = text;
  storage.saveDraft(text);
}

async function send() {
  if (attached.reading) await attached.reading;
  const [key, content, ids] = [chatKey, $("input").value, attached.ids];
  if (running || !(content.trim() || ids.length)) return;
  setDraft("");
  attached.show([]);
  const question = { role: "user", content, ...(ids.length && { pictures: ids }) };
  const reply = newReply(storage.newId());
  if (!(await answer(storage.turnsOf(key), question, reply, send))) {
    storage.removeTurn(key, reply);
    setDraft([content, $("input").value].filter(Boolean).join("\n"));
    attached.show([...ids, ...attached.ids]);
  }
  listChats(), show();
}

// The turn is named by its id, since another tab may have added turns after it.
async function regenerate(id) {
  const turns = storage.turnsOf(chatKey);
  const at = turns.findIndex(([, reply]) => reply.id === id);
  if (running || at < 0) return;
  await answer(turns.slice(0, at), turns[at][0], newReply(id), () => regenerate(id));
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
  const { key } = settings;
  try {
    await chosenModel();
    if (retry === connect) report("");
    transcript.forgetFailures();
    show();
  } catch (error) {
    if (key === settings.key) report(error.message, retry ?? connect);
  }
}

// Esc keeps the settings too, but only if they are valid. Only those that were changed here are
// stored, since another tab may have changed others meanwhile.
function closeSettings() {
  report("");
  if ($("settings").checkValidity()) {
    const { key, ...values } = Object.fromEntries(new FormData($("settings")));
    const changed = Object.entries(values).filter(([name, value]) => value !== settings[name]);
    const kept = { ...storage.stored(storage.SETTINGS_KEY, {}), ...Object.fromEntries(changed) };
    sessionStorage.setItem(storage.SETTINGS_KEY, key);
    storage.store(storage.SETTINGS_KEY, kept);
    loadSettings(kept);
  } else {
    loadSettings();
    report("The settings were not changed, because one of the values was not valid.");
  }
  connect();
}

// Shows what other tabs have done.
function refresh() {
  if (!storage.isDeleted(chatKey)) return listChats(), show();
  running?.controller.abort();
  openChat();
}

function savePlace() {
  running?.save();
  const place = { chatKey, draft: $("input").value, ownsDraft: storage.draft.isOwn, pictures: attached.ids, scrollTop: $("scroller").scrollTop };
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
$("regenerate").onclick = once(() => regenerate(storage.turnsOf(chatKey).at(-1)[1].id));
$("retry").onclick = () => retry();
$("new").onclick = () => (openChat(), $("input").focus());
$("chats").onchange = () => openChat($("chats").value);
$("models").onchange = () => (storage.store(storage.MODEL_KEY, $("models").value), connect());
$("attach").onclick = () => $("files").click();
$("files").onchange = () => (attached.add([...$("files").files]), ($("files").value = ""), $("input").focus());
$("delete").onclick = () => {
  if (!confirm("Delete this chat?")) return;
  const ids = storage.picturesOf(chatKey);
  storage.deleteChat(chatKey);
  pictures.forget(ids);
  openChat(storage.chatKeys()[0]);
};
$("open-settings").onclick = () => $("dialog").showModal();
$("dialog").onclose = closeSettings;
$("scroller").onpointerdown = () => (isPressed = true);
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (isPressed = false));
addEventListener("storage", (event) => {
  if (event.key === storage.SETTINGS_KEY && !$("dialog").open) loadSettings();
  storage.mendAfter(event);
  if (event.key !== storage.DRAFTS_KEY) refresh();
});
addEventListener("storagefull", () => report("The browser could not keep this. Delete some chats to make room."));
addEventListener("beforeunload", () => (isLeaving = true));
addEventListener("pageshow", ({ persisted }) => ((isLeaving = false), persisted && refresh()));
addEventListener("pagehide", savePlace);
document.onvisibilitychange = savePlace; // a phone may close a hidden tab without a word

const place = storage.stored(storage.PLACE_KEY, {}, sessionStorage);
loadSettings();
if (place.draft === undefined) storage.borrowDraft();
else Object.assign(storage.draft, { text: place.draft, isOwn: place.ownsDraft });
$("input").value = storage.draft.text;
attached.show(place.pictures ?? []);
pictures.forgetAbandoned(attached.ids);
const drawn = openChat(place.chatKey && !storage.isDeleted(place.chatKey) ? place.chatKey : storage.chatKeys()[0]);
connect();
await Promise.race([drawn, new Promise((resume) => setTimeout(resume, PATIENCE_MS))]);
$("scroller").scrollTop = place.scrollTop ?? $("scroller").scrollHeight;
