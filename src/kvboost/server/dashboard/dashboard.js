// Text reaches the page only as text nodes, never as markup.

const KINDS = ["exact", "moved", "repaired", "new"];
const $ = (id) => document.getElementById(id);
const count = (n) => n.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
const words = (reason) => reason?.replaceAll("_", " ") ?? "";

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));

async function call(path, body, signal) {
  const headers = { Authorization: `Bearer ${$("key").value}` };
  const sent = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { headers, signal, ...sent });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function bar(tokens) {
  const parts = KINDS.filter((kind) => tokens[kind]).map((kind) => {
    const part = element("span", { className: kind, title: `${count(tokens[kind])} ${kind}` });
    part.style.flexGrow = tokens[kind];
    return part;
  });
  const label = parts.map((part) => part.title).join(", ");
  return element("div", { className: "bar", role: "img", ariaLabel: label }, ...parts);
}

function show(stats) {
  const total = (of) => KINDS.reduce((sum, kind) => sum + of(kind), 0);
  const promptTokens = total((kind) => stats[`${kind}_tokens`]);
  $("model").textContent = stats.model;
  $("hit-rate").textContent = percent(stats.hit_rate);
  $("reused").textContent = percent((stats.exact_tokens + stats.moved_tokens) / (promptTokens || 1));
  $("saved").textContent = duration(1000 * stats.saved_seconds);
  $("queue").textContent = `${stats.running_requests} / ${stats.waiting_requests}`;
  $("tiers").replaceChildren(
    row("pool", `${count(stats.cached_slots)} of ${count(stats.total_slots)}`, ""),
    ...Object.entries(stats.tiers).map(([name, tier]) =>
      row(name, count(tier.tokens), count(tier.loaded_tokens)),
    ),
  );
  $("recent").replaceChildren(
    ...stats.recent.slice(0, 10).map(({ time, tokens, ttft_ms, reason }) => {
      const when = new Date(1000 * time).toLocaleTimeString();
      return row(when, bar(tokens), count(total((kind) => tokens[kind])), duration(ttft_ms), words(reason));
    }),
  );
}

async function refresh() {
  try {
    if (!document.hidden) show(await (await call("v1/stats")).json());
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = `No statistics: ${error.message}`;
  }
  setTimeout(refresh, 1000);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) if (event.startsWith("data: {")) yield JSON.parse(event.slice(6));
  }
}

async function ask(signal) {
  const content = $("prompt").value;
  const [path, prompt] = $("as-chat").checked
    ? ["v1/chat/completions", { messages: [{ role: "user", content }] }]
    : ["v1/completions", { prompt: content }];
  const { spans, texts, reason } = await (await call("v1/explain", prompt, signal)).json();
  $("coloured").replaceChildren(
    ...spans.map(({ kind }, n) => element("span", { className: kind, title: kind }, texts[n])),
  );
  const options = { temperature: 0, max_tokens: 256, stream: true, stream_options: { include_usage: true } };
  const start = performance.now();
  let first;
  for await (const event of events(await call(path, { ...prompt, ...options }, signal))) {
    if (event.error) throw new Error(event.error.message);
    first ??= performance.now() - start;
    for (const choice of event.choices) $("answer").append(choice.text ?? choice.delta.content ?? "");
    if (!event.usage) continue;
    const { cached_tokens, exact } = event.usage.prompt_tokens_details;
    const reused = `${count(cached_tokens)} of ${count(event.usage.prompt_tokens)} tokens reused`;
    const miss = reason ? `; miss: ${words(reason)}` : "";
    $("outcome").textContent = `${reused}, ${exact ? "exact" : "approximate"}; TTFT ${duration(first)}${miss}`;
  }
}

$("playground").addEventListener("submit", async (event) => {
  event.preventDefault();
  const control = new AbortController();
  const busy = (is) => ([$("send").disabled, $("stop").disabled] = [is, !is]);
  $("stop").onclick = () => control.abort();
  for (const id of ["coloured", "answer", "outcome"]) $(id).replaceChildren();
  busy(true);
  try {
    await ask(control.signal);
  } catch (error) {
    const message = control.signal.aborted ? "Stopped" : error.message;
    $("outcome").replaceChildren(element("span", { className: "problem" }, message));
  }
  busy(false);
});

refresh();
