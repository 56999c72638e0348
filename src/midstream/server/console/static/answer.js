// The answer: the parts and facts that the server folded from the stream's events.

import { element, endFollower, setText } from "./dom.js";
import { count, number } from "./format.js";

export class AnswerView {
  #slots;
  #followEnd;
  #progress;
  #blocks = [];
  #facts;

  constructor(slots) {
    this.#slots = slots;
    this.#followEnd = endFollower(slots.answerScroller);
  }

  /** Only a stream that is `live` is followed to its end; any other is read from the top. */
  render(progress, live) {
    if (progress !== this.#progress) {
      this.#progress = progress;
      this.#blocks = [];
      this.#slots.parts.replaceChildren();
    }
    if (live) this.#followEnd(() => this.#fill(progress));
    else this.#fill(progress);
  }

  #fill(progress) {
    const { preface, postscript } = this.#slots;
    const midway = `Events before ${number(progress.start)} are no longer kept.`;
    setText(preface, progress.start ? midway : "");
    progress.parts.forEach((part, index) => {
      fillBlock((this.#blocks[index] ??= this.#addBlock(part)), part);
    });
    setText(postscript, remark(progress));
    this.#showFacts(progress.facts);
  }

  #addBlock({ kind, title }) {
    const block = { note: element("p", "note"), text: new Text(), revision: 0 };
    const body = element("div", "body", block.text);
    body.dir = "auto";
    const heading = title ? [element("h3", "", title)] : [];
    this.#slots.parts.append(element("section", `part ${kind}`, ...heading, block.note, body));
    return block;
  }

  #showFacts(facts) {
    const json = JSON.stringify(facts);
    if (json === this.#facts) return;
    this.#facts = json;
    const items = Object.entries(facts).map(([name, value]) => {
      const text = typeof value === "number" ? number(value) : value;
      return element("div", "", element("dt", "", name), element("dd", "", text));
    });
    this.#slots.facts.replaceChildren(...items);
  }
}

function fillBlock(block, { text, omitted, revision }) {
  if (block.revision !== revision) block.text.data = text;
  else if (text.length > block.text.length) block.text.appendData(text.slice(block.text.length));
  block.revision = revision;
  setText(block.note, omitted ? `The first ${number(omitted)} characters are not shown.` : "");
}

function remark({ parts, hasMoreParts, leftOut, next, recognised, ending }) {
  if (leftOut) return `Too large to show: ${count(leftOut, "event")}. The download has them all.`;
  if (hasMoreParts) return "The answer has more parts than are shown here.";
  if (parts.length) return "";
  if (!next) return ending ? "The stream ended without an event." : "Waiting for the first event…";
  if (recognised) return ending ? "The answer is empty." : "Waiting for the first token…";
  const verb = recognised === null ? "so far hold no" : "are not a";
  return `These events ${verb} model's or agent's answer. The Events tab shows them.`;
}
