// The Markdown that models write, as DOM nodes. No text is ever parsed as HTML.

const FENCE = /^( *)(`{3,}|~{3,}) *([^`\s]*)[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const QUOTE = /^ *> ?/;
const RULE = /^ *(-{3,}|\*{3,}|_{3,}) *$/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const MAX_DEPTH = 8;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|#])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,2000}?)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.{0,2000}?\S)??)\k<mark>(?!\w)/,
    /~~(?<del>.{1,2000}?)~~/,
    /\[(?<label>[^\]\n]{1,500})\]\((?<href>https?:\/\/[^\s)]+)\)/,
  ].map((part) => part.source).join("|"),
  "g",
);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  const takeWhile = (test) => {
    const end = lines.findIndex((line, i) => !test(line, i));
    return lines.splice(0, end < 0 ? lines.length : end);
  };
  const startsTable = (i) => lines[i].includes("|") && TABLE_RULE.test(lines[i + 1] ?? "");
  while (lines.length) {
    let match;
    if (!lines[0].trim()) {
      lines.shift();
    } else if ((match = FENCE.exec(lines[0]))) {
      const [, indent, fence, language] = match;
      lines.shift();
      const code = takeWhile((line) => !line.trim().startsWith(fence));
      lines.shift();
      nodes.push(codeBlock(language, code.map((line) => outdent(line, indent.length)).join("\n")));
    } else if ((match = HEADING.exec(lines[0]))) {
      lines.shift();
      nodes.push(element(`h${Math.min(match[1].length + 1, 6)}`, {}, ...inline(match[2])));
    } else if (RULE.test(lines[0])) {
      lines.shift();
      nodes.push(element("hr"));
    } else if (QUOTE.test(lines[0])) {
      const quoted = takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, ...blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(lines[0]))) {
      const [marker, indent, bullet] = match;
      const own = takeWhile((line, i) => !i || !line.trim() || line.search(/\S/) > indent.length);
      const content = own.map((line, i) => (i ? outdent(line, marker.length) : line.slice(marker.length)));
      const start = parseInt(bullet);
      const tag = Number.isNaN(start) ? "ul" : "ol";
      if (nodes.at(-1)?.localName !== tag) nodes.push(element(tag, tag === "ol" ? { start } : {}));
      nodes.at(-1).append(element("li", {}, ...blocks(content, depth + 1)));
    } else if (startsTable(0)) {
      const [head, , ...body] = takeWhile((line) => line.includes("|"));
      nodes.push(element("table", {}, tableRow(head, "th"), ...body.map((row) => tableRow(row, "td"))));
    } else {
      const opensBlock = (line) => [FENCE, HEADING, ITEM, QUOTE, RULE].some((kind) => kind.test(line));
      const paragraph = takeWhile((line, i) => !i || (line.trim() && !opensBlock(line) && !startsTable(i)));
      nodes.push(element("p", {}, ...inline(paragraph.join("\n"))));
    }
  }
  return nodes;
}

function inline(text, depth = 0) {
  const nodes = [];
  let done = 0;
  for (const match of depth > MAX_DEPTH ? [] : text.matchAll(INLINE)) {
    const { escaped, code, label, href } = match.groups;
    const tag = ["strong", "em", "del"].find((name) => match.groups[name]);
    nodes.push(text.slice(done, match.index));
    done = match.index + match[0].length;
    if (tag) nodes.push(element(tag, {}, ...inline(match.groups[tag], depth + 1)));
    else if (href) nodes.push(element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label));
    else nodes.push(escaped ?? element("code", {}, code));
  }
  return [...nodes, text.slice(done)];
}

function outdent(line, most) {
  return line.slice(Math.min(most, line.search(/[^ ]|$/)));
}

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
}

function codeBlock(language, code) {
  const copy = element("button", { type: "button", hidden: !navigator.clipboard }, "Copy");
  copy.onclick = () => navigator.clipboard.writeText(code).then(() => (copy.textContent = "Copied"));
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}
