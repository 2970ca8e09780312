// The live view, from /status once a second.

import { byId, call, element } from "./common.js";

const MEMORY = { weights: "Weights", kv_cache: "KV", expert_cache: "Experts", workspace: "Work" };
const percent = (share) => `${Math.round(100 * share)}%`;
let last = null;

function showMemory(devices) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = Object.entries(devices).map(([device, sizes]) =>
    row("td", [device, ...Object.keys(MEMORY).map((name) => (sizes[name] / 1e9).toFixed(2))]),
  );
  byId("memory").replaceChildren(row("th", ["Device", ...Object.values(MEMORY)]), ...rows);
}

function showExperts(layers) {
  const canvas = byId("experts");
  const style = getComputedStyle(canvas);
  const [ram, vram] = ["--ram", "--vram"].map((name) => style.getPropertyValue(name));
  canvas.height = layers.length;
  canvas.width = layers[0]?.[0].length ?? 0;
  const context = canvas.getContext("2d");
  layers.forEach(([picks, inVram], layer) => {
    const most = Math.max(...picks) || 1;
    picks.forEach((count, expert) => {
      context.fillStyle = inVram[expert] ? vram : ram;
      context.globalAlpha = 0.15 + (0.85 * count) / most;
      context.fillRect(expert, layer, 1, 1);
    });
  });
}

function show(status) {
  const isLoading = status.status !== "ok";
  const progress = status.progress ? `, ${percent(status.progress)}` : "";
  byId("state").textContent = isLoading ? `Loading: ${status.phase}${progress}` : "Ready";
  Object.assign(byId("loading"), { hidden: !isLoading, value: status.progress ?? 0 });
  byId("model").textContent = status.model;
  byId("running").textContent = status.running;
  byId("waiting").textContent = status.waiting;
  byId("kv").textContent = percent(status.kv_tokens_used / (status.kv_tokens || 1));
  const now = { tokens: status.generated_tokens, at: performance.now() };
  const rate = last ? (1000 * (now.tokens - last.tokens)) / (now.at - last.at) : 0;
  byId("rate").textContent = Math.max(0, rate).toFixed(1);
  last = now;
  const needed = status.expert_tally.reduce((sum, count) => sum + count);
  byId("hits").textContent = needed ? `${percent(status.expert_tally[0] / needed)} found in VRAM.` : "";
  showMemory(status.memory);
  showExperts(status.layers);
}

async function poll() {
  try {
    if (!document.hidden) show(await (await call("/status")).json());
  } catch {
    byId("state").textContent = byId("key-form").hidden ? "No connection" : "Needs a key";
  }
  setTimeout(poll, 1000);
}

poll();
