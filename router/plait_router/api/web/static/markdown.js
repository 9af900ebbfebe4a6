// Turns a model's Markdown into elements that can neither run nor fetch anything. There are three guards:
// HTML and images are never parsed as such, DOMPurify keeps only what is listed here, and the page's
// Content-Security-Policy refuses the rest.

import { element } from "./dom.js";
import DOMPurify from "./vendor/dompurify/purify.es.mjs";
import hljs from "./vendor/highlight.js/highlight.min.js";
import { Marked } from "./vendor/marked/marked.esm.js";

const BLOCK_TAGS = "p hr h1 h2 h3 h4 h5 h6 pre blockquote ul ol li table thead tbody tr th td".split(" ");
const INLINE_TAGS = "a br code del em span strong".split(" ");
const SANITIZING = {
  ALLOWED_TAGS: [...BLOCK_TAGS, ...INLINE_TAGS],
  ALLOWED_ATTR: ["href", "title", "start", "align", "class"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
// Characters of a code block that get colours. A growing block is coloured anew at every paint.
const COLOURED_WHILE_GROWING = 3_000;
const COLOURED = 20_000;
// What marked's hooks return.
const NO_MATCH = undefined;
const AS_USUAL = false;

const marked = new Marked({
  breaks: true,
  tokenizer: {
    html: () => NO_MATCH,
    tag: (source) => (/^<br ?\/?>/.test(source) ? AS_USUAL : NO_MATCH), // a table's cell has no other line break
  },
  renderer: {
    image: ({ href, text }) => element("a", { href }, `Image: ${text || href}`).outerHTML,
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    code: ({ text, lang = "" }) => {
      const code = element("code", { title: lang.split(/\s/)[0] }, text);
      return element("pre", {}, code).outerHTML;
    },
  },
});

/** The top-level blocks. Each has its source in `raw`. */
export function blocksOf(source) {
  try {
    return marked.lexer(source);
  } catch {
    return [{ type: "code", raw: source, text: source }]; // nested too deeply for the parser's stack
  }
}

export function render(block, isGrowing) {
  const fragment = sanitized(htmlOf(block));
  for (const link of fragment.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const table of fragment.querySelectorAll("table")) table.tabIndex = 0; // it may scroll sideways
  const colouredLength = isGrowing ? COLOURED_WHILE_GROWING : COLOURED;
  for (const code of fragment.querySelectorAll("pre > code")) {
    code.parentNode.replaceWith(codeBlock(code.textContent, code.title, colouredLength));
  }
  return fragment;
}

const sanitized = (html) => DOMPurify.sanitize(html, SANITIZING);

function htmlOf(block) {
  try {
    return marked.parser([block]);
  } catch {
    return element("p", {}, block.raw).outerHTML; // nested too deeply as well
  }
}

function codeBlock(text, language, colouredLength) {
  const code = element("code");
  if (hljs.getLanguage(language)) {
    const { value } = hljs.highlight(text.slice(0, colouredLength), { language });
    code.append(sanitized(value), text.slice(colouredLength));
  } else {
    code.append(text);
  }
  const copyButton = element("button", { type: "button", className: "copy-code", ariaLabel: "Copy the code" }, "Copy");
  const caption = element("figcaption", {}, element("span", {}, language), copyButton);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}
