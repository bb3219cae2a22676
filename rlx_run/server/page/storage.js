// What the browser keeps. A chat is a list of messages, in which questions and replies take turns.

const CHAT_PREFIX = "rlx-run.v1.chat.";
export const SETTINGS_KEY = "rlx-run.v1.settings";
export const PLACE_KEY = "rlx-run.v1.place";
export const DRAFT_KEY = "rlx-run.v1.draft";

// For each chat, the turns that this tab has written, by the id of their reply.
const ownTurns = new Map();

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

// With those that this tab holds, and that found no room in the storage.
export function chatKeys() {
  const keys = new Set([...Object.keys(localStorage), ...ownTurns.keys()]);
  return [...keys].filter((key) => key.startsWith(CHAT_PREFIX)).sort().reverse();
}

// As pairs of a question and its reply. Where this tab has a later state of a turn, that wins.
export function turnsOf(key) {
  const messages = stored(key, []);
  const turns = new Map();
  for (let at = 0; at + 1 < messages.length; at += 2) {
    const reply = { id: `at ${at}`, changedAt: 0, ...messages[at + 1] }; // the first release gave no ids
    turns.set(reply.id, [messages[at], reply]);
  }
  for (const [id, turn] of ownTurns.get(key) ?? [])
    if (!(turns.get(id)?.[1].changedAt > turn[1].changedAt)) turns.set(id, turn);
  return [...turns.values()];
}

// Changes only this turn, so that those of other tabs stay.
export function saveTurn(key, question, reply) {
  reply.changedAt = Date.now();
  ownTurns.set(key, (ownTurns.get(key) ?? new Map()).set(reply.id, [question, reply]));
  store(key, turnsOf(key).flat());
}

export function removeTurn(key, id) {
  ownTurns.get(key)?.delete(id);
  const rest = turnsOf(key).filter(([, reply]) => reply.id !== id);
  rest.length ? store(key, rest.flat()) : removeChat(key);
}

export function removeChat(key) {
  ownTurns.delete(key);
  localStorage.removeItem(key);
  for (const other of ownTurns.keys()) putBack(other); // there may be room now
}

// Two tabs that write at one moment can each miss the other's turn, so each then puts its own back.
export function mendAfter({ key, newValue }) {
  newValue === null ? ownTurns.delete(key) : putBack(key);
}

function putBack(key) {
  const times = new Map(stored(key, []).map?.((message) => [message.id, message.changedAt]));
  const isMissing = ([id, [, reply]]) => !(times.get(id) >= reply.changedAt);
  if ([...(ownTurns.get(key) ?? [])].some(isMissing)) store(key, turnsOf(key).flat());
}
