// What the browser keeps. A chat is a list of messages, in which questions and replies take turns.
// A reply has the `id` of its turn, and holds that turn's other replies in `others`.

const CHAT_PREFIX = "rlx-run.v1.chat.";
export const SETTINGS_KEY = "rlx-run.v1.settings";
export const PLACE_KEY = "rlx-run.v1.place";
export const DRAFT_KEY = "rlx-run.v1.draft";

// For each chat, the replies that this tab has written or chosen, each with its question.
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

// Storing what is there already tells no other tab, so this comes to an end.
function putBack(key) {
  if (ownTurns.has(key)) store(key, turnsOf(key).flat());
}
