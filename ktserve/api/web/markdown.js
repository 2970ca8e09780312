// The Markdown that models write, as elements. HTML stays text, and images stay links.

import { element } from "./common.js";

const INLINE = new RegExp(
  [
    /(?<ticks>`{1,2})(?<code>[^`].{0,999}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,999}?)\*\*/,
    /(?<![\w*])\*(?<em>[^\s*][^*]{0,999})\*/,
    /~~(?<del>[^~]{1,999})~~/,
    /!?\[(?<label>[^\][]{1,999})\]\((?<href>https?:\/\/[^\s)]{1,2000})\)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);
const FENCE = /^\s*(`{3,}|~{3,})/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*(-{3,}|\*{3,})\s*$/;
const DEEPEST = 12;

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const { code, label, href, ...styles } = match.groups;
    const tag = ["strong", "em", "del"].find((name) => styles[name]);
    nodes.push(text.slice(end, match.index));
    if (code) nodes.push(element("code", {}, code));
    else if (tag) nodes.push(element(tag, {}, ...inline(styles[tag])));
    else nodes.push(element("a", { href, target: "_blank", rel: "noreferrer" }, label));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function takeWhile(lines, test) {
  const count = lines.findIndex((line) => !test(line));
  return lines.splice(0, count < 0 ? lines.length : count);
}

function fenced(lines) {
  const [opening, fence] = lines.shift().match(FENCE);
  const indent = new RegExp(`^ {0,${opening.length - fence.length}}`);
  const body = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  const code = body.map((line) => line.replace(indent, "")).join("\n");
  return element("pre", {}, element("code", {}, code));
}

function list(lines, depth) {
  const [, indent, marker] = lines[0].match(ITEM);
  const start = parseInt(marker);
  const made = isNaN(start) ? element("ul", {}) : element("ol", { start });
  const isSibling = (match) => match?.[1] === indent && isNaN(parseInt(match[2])) === isNaN(start);
  while (isSibling(lines[0]?.match(ITEM))) {
    const first = lines.shift().replace(ITEM, "");
    const rest = takeWhile(lines, (line) => !line.trim() || line.startsWith(`${indent} `));
    made.append(element("li", {}, ...blocks([first, ...rest], depth + 1)));
  }
  return made;
}

function table(lines) {
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split("|");
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  return element("table", {}, row(head, "th"), ...body.map((line) => row(line, "td")));
}

function block(lines, depth) {
  const [line, next = ""] = lines;
  if (FENCE.test(line)) return fenced(lines);
  if (RULE.test(line)) return lines.shift() && element("hr", {});
  if (HEADING.test(line)) {
    const [, marks, text] = lines.shift().match(HEADING);
    return element(`h${Math.min(6, marks.length + 2)}`, {}, ...inline(text));
  }
  if (depth < DEEPEST && ITEM.test(line)) return list(lines, depth);
  if (depth < DEEPEST && line.startsWith(">")) {
    const quoted = takeWhile(lines, (each) => each.startsWith(">"));
    const inner = quoted.map((each) => each.replace(/^> ?/, ""));
    return element("blockquote", {}, ...blocks(inner, depth + 1));
  }
  if (line.includes("|") && next.includes("|") && /^[\s|:-]+$/.test(next)) return table(lines);
  const goesOn = (each) => each.trim() && ![FENCE, ITEM, HEADING, /^[>|]/].some((s) => s.test(each));
  const text = [lines.shift(), ...takeWhile(lines, goesOn)].map((each) => each.trim());
  return element("p", {}, ...inline(text.join("\n")));
}

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
