// Shows Markdown that grows. A paint parses only the last blocks, so its cost does not grow with the answer.

import { copy } from "./clipboard.js";
import { element, isSelected, patchChildren } from "./dom.js";
import { blocksOf, render } from "./markdown.js";

const OPEN_BLOCKS = 2; // more text can still join the last block to the one before it, as in a list

export class MarkdownView {
  root = element("div", { className: "markdown", onclick: copyCode });
  #shown = []; // for each block: its node, and the key of what the node holds
  #settled = { blocks: 0, characters: 0 };
  #finished = null; // the text, once all of it is shown for good

  show(text, isGrowing) {
    if (text === this.#finished) return;
    // The last pass reads everything again, since a link may be defined after its use.
    if (!isGrowing) this.#settled = { blocks: 0, characters: 0 };
    const source = text.replace(/\r\n?/g, "\n");
    const first = this.#settled.blocks;
    const blocks = blocksOf(source.slice(this.#settled.characters));
    const visible = blocks.filter(isVisible);

    const results = visible.map((block, at) =>
      this.#showBlock(first + at, block, isGrowing && block === visible.at(-1)),
    );
    results.push(this.#dropBlocksFrom(first + visible.length));
    if (results.includes(false)) return; // a selection is in the way, and a later paint tries again
    if (!isGrowing) this.#finished = text;
    else if (visible.length > OPEN_BLOCKS) this.#settle(source, blocks, visible.at(-OPEN_BLOCKS));
  }

  #showBlock(index, block, isGrowing) {
    this.#shown[index] ??= { node: this.root.appendChild(element("div", { dir: "auto" })), key: "" };
    const shown = this.#shown[index];
    const key = JSON.stringify([block, isGrowing]);
    if (key === shown.key) return true;
    const isPatched = patchChildren(shown.node, render(block, isGrowing));
    shown.key = isPatched ? key : "";
    return isPatched;
  }

  #dropBlocksFrom(index) {
    if (this.#shown.slice(index).some(({ node }) => isSelected(node))) return false;
    for (const { node } of this.#shown.splice(index)) node.remove();
    return true;
  }

  #settle(source, blocks, firstOpen) {
    const closed = blocks.slice(0, blocks.indexOf(firstOpen));
    const raw = closed.map((block) => block.raw).join("");
    if (!source.startsWith(raw, this.#settled.characters)) return; // marked drops a repeated link definition
    this.#settled.blocks += closed.filter(isVisible).length;
    this.#settled.characters += raw.length;
  }
}

const isVisible = (block) => block.type !== "space" && block.type !== "def";

function copyCode({ target }) {
  if (target.matches(".copy-code")) copy(target.closest("figure").querySelector("code").textContent, target);
}
