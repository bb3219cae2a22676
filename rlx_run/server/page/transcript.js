// Draws a chat. Nodes are changed in place, so that a selection or a pressed button outlasts a redraw.

import { drawPicture } from "./pictures.js";

const RENDER_PAUSE_MS = 100;
export const PATIENCE_MS = 1000; // after which a reply no longer waits for the server's HTML

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function morph(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, at) => {
    const old = present[at];
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text) retype(old, node.data);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old.localName !== "button") morph(old, [...node.childNodes]); // it may say "Copied"
  });
  for (const old of present.slice(wanted.length)) old.remove();
}

function retype(node, text) {
  let same = 0;
  while (same < node.length && node.data[same] === text[same]) same++;
  if (node.data !== text) node.replaceData(same, node.length, text.slice(same));
}

const setText = (node, text) => morph(node, text ? [new Text(text)] : []);

export class Transcript {
  #articles = new WeakMap(); // for each reply's node: the text that it should show, and its state
  #questions = new WeakMap(); // for each question's node: what it shows
  #unrendered = new Set(); // the states of replies that are shown as plain text

  // `toHtml` resolves to the HTML for some Markdown. `around` runs each change of the page.
  // `onOther` takes the index of the turn whose "Other reply" was pressed.
  constructor(list, toHtml, around, onOther) {
    Object.assign(this, { list, toHtml, around, onOther });
    list.onclick = ({ target }) => target.matches("figure button") && copy(target);
  }

  // Resolves once every reply has been rendered.
  show(turns, noteOf) {
    const rendering = [];
    this.around(() => {
      while (this.list.children.length > 2 * turns.length) this.list.lastChild.remove();
      turns.forEach(([question, reply], at) => {
        if (!this.list.children[2 * at]) this.list.append(element("article", { className: "user" }), replyNode(() => this.onOther(at)));
        rendering.push(...this.#showQuestion(this.list.children[2 * at], question));
        const [folded, body, other, footnote] = this.list.children[2 * at + 1].children;
        folded.hidden = !reply.reasoning;
        other.hidden = !reply.others.length;
        setText(folded.lastChild, reply.reasoning);
        setText(footnote, noteOf(reply));
        rendering.push(this.#render(body, reply.content));
      });
    });
    return Promise.all(rendering);
  }

  // The next `show` asks the server again for the replies that it did not render.
  forgetFailures() {
    for (const state of this.#unrendered) state.shown = null;
    this.#unrendered.clear();
  }

  // Gives a promise for each picture that it has yet to draw.
  #showQuestion(node, { content, pictures = [] }) {
    const wanted = JSON.stringify([content, pictures]);
    if (this.#questions.get(node) === wanted) return [];
    this.#questions.set(node, wanted);
    const images = pictures.map(() => element("img"));
    node.replaceChildren(...images, content);
    return images.map((image, at) => drawPicture(image, pictures[at], this.around));
  }

  #render(body, text) {
    const state = this.#articles.get(body) ?? this.#articles.set(body, { shown: "" }).get(body);
    state.wanted = text;
    return (state.running ??= this.#catchUp(body, state).finally(() => (state.running = null)));
  }

  // One request at a time. Without the server, or until it answers, the text is shown as it is.
  async #catchUp(body, state) {
    const draw = (nodes) => this.around(() => morph(body, [...nodes]));
    const drawPlain = () => draw([element("p", { className: "plain" }, state.wanted)]);
    while (state.shown !== state.wanted) {
      const text = state.wanted;
      if (!state.shown || !text.startsWith(state.shown)) drawPlain();
      const waiting = setInterval(drawPlain, PATIENCE_MS);
      const html = await this.toHtml(text).catch(() => null);
      clearInterval(waiting);
      if (html === null) this.#unrendered.add(state), drawPlain();
      else draw(element("template", { innerHTML: html }).content.childNodes);
      state.shown = text;
      if (state.wanted !== text) await new Promise((resume) => setTimeout(resume, RENDER_PAUSE_MS));
    }
  }
}

function replyNode(onclick) {
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), element("div"));
  const other = element("button", { onclick }, "Other reply");
  return element("article", { className: "assistant" }, reasoning, element("div"), other, element("small"));
}

async function copy(button) {
  const code = button.closest("figure").querySelector("code").textContent.replace(/\n$/, "");
  // Over plain HTTP, only localhost gets navigator.clipboard. The older command works anywhere.
  const put = (event) => (event.clipboardData.setData("text/plain", code), event.preventDefault());
  document.addEventListener("copy", put);
  let isDone = document.execCommand("copy");
  document.removeEventListener("copy", put);
  isDone ||= await navigator.clipboard?.writeText(code).then(() => true, () => false);
  button.textContent = isDone ? "Copied" : "Could not copy";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}
