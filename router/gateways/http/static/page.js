// All that comes from the server is set as text, and never parsed as HTML.
const POINTS = 120;
const $ = (id) => document.getElementById(id);
let key = sessionStorage.getItem("key") ?? "";

async function call(route, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const reply = await fetch(route, { signal: AbortSignal.timeout(5000), ...options, headers });
  if (!reply.ok) {
    const body = await reply.json().catch(() => ({}));
    throw Object.assign(new Error(body.error?.message ?? reply.statusText), { status: reply.status });
  }
  return reply;
}

function say(id, text, isBad = false) {
  $(id).textContent = text;
  $(id).classList.toggle("bad", isBad);
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function workerRow(worker) {
  const { held, cached, total } = worker.blocks;
  const pool = element("div", element("span"), element("span"));
  pool.className = "pool";
  [held, cached].forEach((count, index) => (pool.children[index].style.width = `${(100 * count) / total}%`));
  const links = worker.links ?? [];
  const refusal = links.find((link) => link.refusal)?.refusal;
  const slowest = links.length && `${(Math.min(...links.map((link) => link.bytes_per_second)) / 1e9).toFixed(1)} GB/s`;
  const cells = [
    [worker.id, worker.draining ? " (draining)" : worker.reserved ? " (reserved)" : ""],
    [worker.host],
    [worker.device, worker.tp > 1 ? ` ×${worker.tp}` : ""],
    [pool, `${held}, ${cached} of ${total}`],
    ...[worker.running, worker.waiting, worker.handoffs, worker.handoffs_failed].map((count) => [count ?? ""]),
    [worker.handoffs ? ((1000 * worker.handoff_seconds) / worker.handoffs).toFixed(1) : ""],
    [refusal ? `refused: ${refusal}` : slowest || ""],
    [worker.images_encoded ?? ""],
  ];
  return element("tr", ...cells.map((children) => element("td", ...children)));
}

// A sample is {time, values}, with values by series as Prometheus writes it.
const growth = (before, now, series) => now.values[series] - before.values[series];

function quantile(before, now, name, share) {
  const wanted = share * growth(before, now, `${name}_count`);
  let [lower, below] = [0, 0];
  for (const series of Object.keys(now.values).filter((one) => wanted > 0 && one.startsWith(`${name}_bucket`))) {
    const [upper, count] = [Number(series.split('"')[1]), growth(before, now, series)];
    if (Number.isNaN(upper)) return lower; // +Inf
    if (count >= wanted) return lower + ((upper - lower) * (wanted - below)) / (count - below);
    [lower, below] = [upper, count];
  }
  return NaN;
}

const latency = (name) => (before, now) => [0.99, 0.5].map((share) => 1000 * quantile(before, now, name, share));
const plots = [
  ["First token, ms: p50 and p99", latency("ekiden_ttft_seconds")],
  ["Between tokens, ms: p50 and p99", latency("ekiden_token_gap_seconds")],
  ["Tokens per second", (before, now) => {
    const tokens = ["ttft", "token_gap"].map((name) => growth(before, now, `ekiden_${name}_seconds_count`));
    return [NaN, (1000 * (tokens[0] + tokens[1])) / (now.time - before.time)];
  }],
  ["Sequences: under way and queued", (_, now) => [now.values.ekiden_queued, now.values.ekiden_sequences]],
].map(([title, measure]) => {
  const figure = $("plots").appendChild($("plot").content.firstElementChild.cloneNode(true));
  figure.querySelector("span").textContent = figure.querySelector("svg").ariaLabel = title;
  return { figure, measure, points: [] };
});

function draw({ figure, measure, points }, before, now) {
  points.push(measure(before, now).map((value) => (value >= 0 ? value : NaN))); // A restart resets the counters.
  points.splice(0, points.length - POINTS);
  const top = Math.max(1, ...points.flat().filter(Number.isFinite));
  figure.querySelectorAll("path").forEach((path, line) => {
    const steps = points.map((point, index) => {
      const place = `${POINTS - points.length + index},${40 - (40 * point[line]) / top}`;
      return Number.isNaN(point[line]) ? "" : points[index - 1]?.[line] >= 0 ? `L${place}` : `M${place}h0`;
    });
    path.setAttribute("d", steps.join(""));
  });
  const round = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
  const latest = points.findLast((point) => point.some(Number.isFinite)) ?? [];
  figure.querySelector("b").textContent = latest.filter(Number.isFinite).reverse().map(round).join(" / ") || "–";
  figure.querySelector("small").textContent = `0 to ${round(top)}`;
}

const lastSamples = new Map(); // By router, as a load balancer may send each call to another.
async function refresh() {
  try {
    const [models, { workers }] = await Promise.all(["v1/models", "v1/cluster"].map(async (one) => (await call(one)).json()));
    const lines = (await (await call("metrics")).text()).matchAll(/^([^#].*) (\S+)$/gm);
    const sample = { time: performance.now(), values: Object.fromEntries([...lines].map(([, name, value]) => [name, +value])) };
    const before = lastSamples.get(sample.values.ekiden_requests_created);
    if (before) plots.forEach((plot) => draw(plot, before, sample));
    lastSamples.set(sample.values.ekiden_requests_created, sample);
    say("model", models.data[0].id);
    $("workers").replaceChildren(...workers.map(workerRow));
    const serves = workers.some((worker) => worker.role === "decode" && !worker.draining);
    say("state", serves ? "serving" : "no decode worker is up", !serves);
    [$("login").hidden, document.querySelector("main").hidden] = [true, false];
  } catch (error) {
    if (error.status !== 401) return say("state", "the router does not answer", true);
    say("state", key ? "that key is wrong" : "a key is needed", Boolean(key));
    [$("login").hidden, document.querySelector("main").hidden] = [false, true];
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const whole = (held + piece.value).split("\n\n");
    held = whole.pop();
    for (const event of whole) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the answer was cut off");
}

async function ask(signal) {
  const [text, [file]] = [$("prompt").value, $("image").files];
  if (file && $("raw").checked) throw new Error("an image needs the chat template");
  const content = [...(file ? [{ type: "image_url", image_url: await dataUrl(file) }] : []), { type: "text", text }];
  const body = {
    ...($("raw").checked ? { prompt: text } : { messages: [{ role: "user", content }] }),
    max_tokens: $("tokens").value, seed: $("seed").value || null, stream: true, stream_options: { include_usage: true },
  };
  const [route, start] = [$("raw").checked ? "v1/completions" : "v1/chat/completions", performance.now()];
  const reply = await call(route, { method: "POST", body: JSON.stringify(body), signal });
  const first = Math.round(performance.now() - start);
  for await (const { choices: [choice], usage } of events(reply)) {
    $("reasoning").append(choice?.delta?.reasoning ?? "");
    $("answer").append(choice?.delta?.content ?? choice?.text ?? "");
    if (usage) {
      const counts = `${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`;
      say("outcome", `${counts}; the first after ${first} ms. ${reply.headers.get("x-request-id")}`);
    }
  }
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  const stopping = new AbortController();
  $("stop").onclick = () => stopping.abort();
  [$("send").disabled, $("stop").disabled] = [true, false];
  ["reasoning", "answer", "outcome"].forEach((id) => say(id, ""));
  await ask(stopping.signal).catch(({ message }) => say("outcome", stopping.signal.aborted ? "Stopped." : message, !stopping.signal.aborted));
  [$("send").disabled, $("stop").disabled] = [false, true];
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (key = $("key").value.trim()));
};

while (true) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
