// The conversation, over /v1/chat/completions.

import { byId, call, element } from "./common.js";
import { markdown } from "./markdown.js";

const turns = byId("turns");
let history = [];
let running = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("the server stopped in the middle of its reply");
}

class Reply {
  text = "";
  thought = element("p", {});
  thinking = element("details", { hidden: true }, element("summary", {}, "Thinking"), this.thought);
  answer = element("div", {});
  note = element("p", { className: "note" });
  view = element("div", { className: "assistant" }, this.thinking, this.answer, this.note);
  isDrawn = true;

  add({ content, reasoning_content: reasoning }) {
    if (reasoning) {
      if (this.thinking.hidden) Object.assign(this.thinking, { hidden: false, open: true });
      this.thought.append(reasoning);
    }
    if (content && !this.text) this.thinking.open = false;
    this.text += content ?? "";
    if (this.isDrawn) requestAnimationFrame(() => this.draw());
    this.isDrawn = false;
  }

  draw() {
    const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 80;
    this.answer.replaceChildren(...markdown(this.text));
    this.isDrawn = true;
    if (follows) turns.scrollTop = turns.scrollHeight;
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("clear").disabled = Boolean(running);
  byId("stop").hidden = !running;
}

async function send(content) {
  const messages = [...history, { role: "user", content }];
  const reply = new Reply();
  turns.append(element("div", { className: "user" }, content), reply.view);
  turns.scrollTop = turns.scrollHeight;
  setRunning(new AbortController());
  let firstAt = null;
  try {
    const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
    const options = { method: "POST", body, signal: running.signal };
    for await (const event of events(await call("/v1/chat/completions", options))) {
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices[0]?.delta ?? {};
      if (delta.content || delta.reasoning_content) firstAt ??= performance.now();
      reply.add(delta);
      if (event.usage) {
        const count = event.usage.completion_tokens;
        const rate = (1000 * (count - 1)) / (performance.now() - firstAt);
        reply.note.textContent = `${count} tokens${count > 1 ? `, ${rate.toFixed(1)} tokens/s` : ""}`;
      }
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    reply.note.textContent = stopped ? "Stopped" : error.message;
    reply.note.classList.toggle("error", !stopped);
  }
  if (reply.text) history = [...messages, { role: "assistant", content: reply.text }];
  else byId("message").value ||= content;
  reply.draw();
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("message").value.trim();
  if (running || !content) return;
  byId("message").value = "";
  send(content);
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  history = [];
  turns.replaceChildren();
});
