// What the browser keeps. A chat is a list of messages, in which questions and replies take turns.
// A question may have the ids of its `pictures`, which pictures.js keeps.
// A reply has the `id` of its turn, and holds that turn's other replies in `others`.

const CHAT_PREFIX = "rlx-run.v1.chat.";
const DELETED_PREFIX = "rlx-run.v1.deleted.";
export const SETTINGS_KEY = "rlx-run.v1.settings";
export const MODEL_KEY = "rlx-run.v1.model";
export const PLACE_KEY = "rlx-run.v1.place";
export const DRAFTS_KEY = "rlx-run.v1.draft";

// For each chat, the replies that this tab has written or chosen, each with its question.
const ownTurns = new Map();
// This tab's unsent message. It is not its own while it is only a copy of a stored one.
export const draft = { text: "", isOwn: false };

export function stored(key, otherwise, storage = localStorage) {
  try {
    return JSON.parse(storage.getItem(key)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function store(key, value, storage = localStorage) {
  try {
    storage.setItem(key, JSON.stringify(value));
  } catch {
    dispatchEvent(new Event("storagefull"));
  }
}

export const newChatKey = () => CHAT_PREFIX + Date.now();
export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
const deletedKey = (key) => key.replace(CHAT_PREFIX, DELETED_PREFIX);
export const isDeleted = (key) => deletedKey(key) in localStorage;

// With those that this tab holds, and that found no room in the storage.
export function chatKeys() {
  const keys = new Set([...Object.keys(localStorage), ...ownTurns.keys()]);
  return [...keys].filter((key) => key.startsWith(CHAT_PREFIX) && !isDeleted(key)).sort().reverse();
}

export const picturesOf = (key) => turnsOf(key).flatMap(([question]) => question.pictures ?? []);
export const hasText = (reply) => reply.content || reply.reasoning;
export const nameOf = (reply) => `${reply.id} ${reply.startedAt}`;

// As pairs of a question and the reply that was chosen last.
export function turnsOf(key) {
  const turns = new Map();
  for (const [question, reply] of [...storedTurns(key), ...(ownTurns.get(key)?.values() ?? [])]) {
    const [, replies] = turns.get(reply.id) ?? turns.set(reply.id, [question, new Map()]).get(reply.id);
    replies.set(reply.startedAt, merged(replies.get(reply.startedAt) ?? reply, reply));
  }
  return [...turns.values()].map(([question, replies]) => [question, chosen([...replies.values()])]);
}

// A pair for every reply. The first release stored no ids and no times.
function* storedTurns(key) {
  const messages = stored(key, []);
  for (let at = 0; at + 1 < messages.length; at += 2) {
    const { others = [], ...shown } = messages[at + 1];
    for (const reply of [shown, ...others])
      yield [messages[at], { id: `at ${at}`, startedAt: 0, chosenAt: 0, ...reply }];
  }
}

// One tab may have chosen a reply while another was still writing it. A reply only grows.
function merged(one, other) {
  const progress = (reply) => (reply.isUnfinished ? reply.content.length + reply.reasoning.length : Infinity);
  return { ...(progress(other) > progress(one) ? other : one), chosenAt: Math.max(one.chosenAt, other.chosenAt) };
}

// A reply that ended before its first word gives way to any other.
function chosen(replies) {
  replies.sort((a, b) => b.chosenAt - a.chosenAt);
  const shown = replies.find((reply) => hasText(reply) || reply.isUnfinished) ?? replies[0];
  return { ...shown, others: replies.filter((reply) => reply !== shown && hasText(reply)) };
}

// Changes only this reply, so that those of other tabs stay.
export function saveTurn(key, question, reply) {
  ownTurns.set(key, (ownTurns.get(key) ?? new Map()).set(nameOf(reply), [question, reply]));
  putBack(key);
}

export function removeTurn(key, reply) {
  ownTurns.get(key)?.delete(nameOf(reply));
  const rest = turnsOf(key).filter(([, { id }]) => id !== reply.id);
  rest.length && !isDeleted(key) ? store(key, rest.flat()) : erase(key);
}

// A mark stays, for the tabs that still hold turns of this chat and would store them again.
export function deleteChat(key) {
  erase(key);
  store(deletedKey(key), true);
  for (const other of ownTurns.keys()) putBack(other); // there may be room now
}

function erase(key) {
  ownTurns.delete(key);
  localStorage.removeItem(key);
}

// The unsent messages of all tabs, open or closed. The second release stored a single one.
const drafts = () => [stored(DRAFTS_KEY, [])].flat();

export function saveDraft(text) {
  const others = drafts().filter((other) => other !== draft.text && other !== text);
  Object.assign(draft, { text, isOwn: true });
  store(DRAFTS_KEY, text ? [...others, text] : others);
}

// For a new tab: the latest draft. The next new tab gets the one before it.
export function borrowDraft() {
  const others = drafts();
  draft.text = others.pop() ?? "";
  if (others.length) store(DRAFTS_KEY, [draft.text, ...others]);
}

// Two tabs that write at one moment can each miss what the other wrote, so each then puts its own back.
export function mendAfter({ key, newValue }) {
  if (key === null) ownTurns.clear(); // the whole storage was cleared
  else if (key === DRAFTS_KEY) putDraftBack();
  else if (key.startsWith(DELETED_PREFIX)) erase(key.replace(DELETED_PREFIX, CHAT_PREFIX));
  else if (key.startsWith(CHAT_PREFIX)) newValue === null ? ownTurns.delete(key) : putBack(key);
}

function putDraftBack() {
  if (draft.isOwn && draft.text && !drafts().includes(draft.text)) saveDraft(draft.text);
}

// Storing what is there already tells no other tab, so this comes to an end.
function putBack(key) {
  if (isDeleted(key)) erase(key);
  else if (ownTurns.has(key)) store(key, turnsOf(key).flat());
}
