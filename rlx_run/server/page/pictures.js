// The chats' pictures, each a data: URL. They are kept in IndexedDB, because localStorage holds
// only a few megabytes, and a few photos there would leave no room for the text.

import { chatKeys, newId, picturesOf } from "./storage.js";

const LONGEST_SIDE = 2048;
const MOST_BYTES = 1 << 20;
const SERVERS_TYPES = /^image\/(jpeg|png|webp|gif|bmp)$/;
const ABANDONED_MS = 7 * 24 * 3600 * 1000;
const LOST = "A picture that this browser no longer has";

const unkept = new Map(); // those that found no room, for as long as this tab is open
let database;

function opened() {
  return (database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("rlx-run.v1");
    request.onupgradeneeded = () => request.result.createObjectStore("pictures");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  }));
}

// Waits for the whole transaction, since a full disk shows only at its end.
async function inStore(mode, action) {
  const transaction = (await opened()).transaction("pictures", mode);
  const request = action(transaction.objectStore("pictures"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

const urlOf = async (id) => unkept.get(id) ?? (await inStore("readonly", (store) => store.get(id)).catch(() => undefined));

// A small file stays as it is, so that the model sees what any other client would show it.
async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MOST_BYTES && SERVERS_TYPES.test(file.type)) {
    const reader = new FileReader();
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
    return reader.result;
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" }); // JPEG has no transparency
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return context.canvas.toDataURL("image/jpeg", 0.9);
}

// Rejects if the file is no picture. An id begins with the time at which it was made.
export async function keep(file) {
  const [id, url] = [`${Date.now()} ${newId()}`, await dataUrl(file)];
  await inStore("readwrite", (store) => store.put(url, id)).catch(() => unkept.set(id, url));
  return { id, isKept: !unkept.has(id) };
}

// Those that a chat still has stay.
export async function forget(ids) {
  const used = new Set(chatKeys().flatMap(picturesOf));
  const unused = ids.filter((id) => !used.has(id));
  for (const id of unused) unkept.delete(id);
  if (unused.length) await inStore("readwrite", (store) => unused.forEach((id) => store.delete(id))).catch(() => {});
}

// A tab that was closed may have left some unsent. Newer ones may be those of an open tab.
export async function forgetAbandoned(attached) {
  const ids = await inStore("readonly", (store) => store.getAllKeys()).catch(() => []);
  await forget(ids.filter((id) => parseInt(id) < Date.now() - ABANDONED_MS && !attached.includes(id)));
}

// `around` runs the change of the page. The picture is decoded first, so that its size is known then.
// A lost one gets an empty source, since without any the browser would hide its description.
export async function drawPicture(image, id, around = (change) => change()) {
  const src = await urlOf(id);
  if (src) await Object.assign(new Image(), { src }).decode().catch(() => {});
  around(() => Object.assign(image, src ? { src, alt: "Your picture" } : { src: "data:,", alt: LOST }));
}

// For the server, with the pictures before the text. The model is told of one that is lost.
export async function asMessage({ role, content, pictures = [] }) {
  if (!pictures.length) return { role, content };
  const part = (url) => (url ? { type: "image_url", image_url: { url } } : { type: "text", text: `[${LOST}]` });
  const urls = await Promise.all(pictures.map(urlOf));
  return { role, content: [...urls.map(part), { type: "text", text: content }] };
}
