// All that comes from the server is set as text, and never parsed as HTML.
const POLL_MS = 1000;
const STALE_MS = 5000; // A router waits 2 s for a frozen worker before it answers.
const GIVE_UP_MS = 10000;
const MOST_LINKS = 4;
const $ = (id) => document.getElementById(id);

let key = sessionStorage.getItem("key") ?? "";
let known = null; // The router's last answer: {model, workers, time}.
let failure = null; // Why the last poll failed, if it did.
let asking = null; // The request under way: {start, hasImage, lastToken}.

// A refusal has a status. Any other error means that the router was not reached.
async function call(route, options) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const reply = await fetch(route, { ...options, headers });
  if (!reply.ok) {
    const body = await reply.json().catch(() => ({}));
    throw Object.assign(new Error(body.error?.message ?? `HTTP status ${reply.status}`), { status: reply.status });
  }
  return reply;
}

function say(id, text, tone = "") {
  if ($(id).textContent !== text) $(id).textContent = text; // Or a screen reader would repeat it.
  $(id).className = tone;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// It replaces only the nodes that differ, so that a worker's name stays selected while its counts change.
function fill(parent, children) {
  const old = [...parent.childNodes];
  if (old.length !== children.length) return parent.replaceChildren(...children);
  for (const [index, child] of children.entries()) {
    if (child.cloneNode().isEqualNode(old[index].cloneNode())) fill(old[index], [...child.childNodes]);
    else old[index].replaceWith(child);
  }
}

const number = (value) => value.toLocaleString("en");
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

function scaled(value, base, units) {
  const power = Math.max(0, units.findLastIndex((_, index) => value >= base ** index));
  return `${(value / base ** power).toFixed(power ? 2 : 0)}\u00a0${units[power]}`;
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const rate = (bytes) => scaled(bytes, 1000, ["B/s", "kB/s", "MB/s", "GB/s"]);

function since(time) {
  const seconds = Math.max(0, Math.floor((Date.now() - time) / 1000));
  return seconds < 60 ? `${seconds} s` : `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

// The workers

const POOLS = { blocks: "block", window_blocks: "window block", slots: "state slot", host_blocks: "host cache block" };

function poolUse(counts, unit) {
  const [bar, legend] = [element("div", "bar"), []];
  for (const part of ["held", "cached"]) {
    bar.appendChild(element("span", part)).style.width = `${(100 * counts[part]) / counts.total}%`;
    legend.push(element("span", `key ${part}`, `${number(counts[part])} ${part}`));
  }
  return element("div", "", bar, legend[0], ", ", legend[1], ` of ${count(counts.total, unit)}`);
}

function linkLines({ links = [] }) {
  const rank = (link) => (link.refusal ? 0 : link.bytes_per_second || Number.MAX_VALUE); // The worst come first.
  const lines = links.toSorted((one, other) => rank(one) - rank(other)).map(({ peer, refusal, bytes_per_second }) => {
    if (refusal) return element("span", "bad", `${peer}: cannot pair: ${refusal}`);
    return `${peer}: ${bytes_per_second ? rate(bytes_per_second) : "not measured yet"}`;
  });
  return [...lines.slice(0, MOST_LINKS), lines.length > MOST_LINKS && `and ${lines.length - MOST_LINKS} more`];
}

const load = (field) => (worker) => [count(worker[field], worker.role === "encoder" ? "image" : "sequence")];
const memory = (field) => (worker) => [size(worker[field]), worker.tp > 1 && "per rank"];
// Each gives the lines of a cell. False ones are left out.
const COLUMNS = {
  Worker: (worker) => [
    worker.id,
    `${worker.host}, ${worker.device}${worker.tp > 1 ? `, ${worker.tp} ranks` : ""}`,
    worker.draining && element("span", "warn", "draining"),
    worker.reserved && element("span", "warn", "runs suspects in quarantine"),
  ],
  Running: load("running"),
  Waiting: load("waiting"),
  "Pool use": (worker) => Object.entries(POOLS).map(([field, unit]) => worker[field] && poolUse(worker[field], unit)),
  Weights: memory("weights_bytes"),
  Reserve: memory("reserve_bytes"),
  Pool: memory("pool_bytes"),
  "Host cache": (worker) => [worker.host_cache_bytes ? size(worker.host_cache_bytes) : "none"],
  "Reads from": linkLines,
};

function workerRow(worker) {
  const cells = Object.entries(COLUMNS).map(([heading, lines]) => {
    const cell = element("td", "", ...lines(worker).filter(Boolean).map((line) => element("div", "", line)));
    cell.dataset.heading = heading;
    return cell;
  });
  return element("tr", "", ...cells);
}

// The header

// Why no worker of a role takes new work, or "" if one does.
function absence(role, workers) {
  const staying = (wanted) => workers.filter((worker) => worker.role === wanted && !worker.draining);
  const [own, borrowers] = [staying(role), role === "decode" ? [] : staying("decode")];
  if (!workers.some((worker) => worker.role === role)) return `No ${role} worker is up`;
  if (!own.length) return `Every ${role} worker is draining`;
  const refuses = (borrower, lender) => borrower.links.some((link) => link.refusal && link.peer === lender.id);
  const isUnpaired = borrowers.length && borrowers.every((one) => own.every((lender) => refuses(one, lender)));
  return isUnpaired ? `No ${role} worker can pair with decode` : "";
}

// The state in a few words, a sentence for each gap, and what holds up a text prompt and an image.
function assess({ model, workers }) {
  const [decode, prefill] = ["decode", "prefill"].map((role) => absence(role, workers));
  const encoder = model.max_images ? absence("encoder", workers) : "";
  const stop = decode || (model.max_model_len ? "" : "The cluster is still starting");
  const gaps = [
    [stop, "no new request is served"],
    [prefill, !stop && "decode computes prompts itself"],
    [encoder, !stop && "requests with images wait up to 60 s, then fail"],
  ].filter(([cause]) => cause).map((parts) => `${parts.filter(Boolean).join(": ")}.`);
  const leaving = workers.filter((worker) => worker.draining).map((worker) => worker.id);
  if (leaving.length) gaps.push(`Draining, and taking no new work: ${leaving.join(", ")}.`);

  let state = ["Serving"];
  if (stop) state = ["Not serving", "bad"];
  else if (encoder) state = ["Serving text only", "warn"];
  else if (prefill) state = ["Serving without prefill", "warn"];
  return { state, gaps, textHoldUp: stop, imageHoldUp: stop || encoder };
}

// It runs on a timer of its own, because a poll of a frozen router neither succeeds nor fails.
function showState() {
  const isLocked = failure?.status === 401;
  const isStale = Boolean(known && (failure || Date.now() - known.time > STALE_MS));
  const { state, gaps, textHoldUp, imageHoldUp } = known ? assess(known) : { state: ["Connecting"], gaps: [] };
  if (isLocked) say("state", ...(key ? ["That key is wrong", "bad"] : ["A key is needed"]));
  else say("state", ...(failure || isStale ? ["No answer from the router", "bad"] : state));
  say("age", isStale ? `Stale: what is shown is ${since(known.time)} old. Trying again.` : "");
  fill($("gaps"), gaps.map((gap) => element("li", "", gap)));
  document.body.classList.toggle("stale", isStale);
  [$("age").hidden, $("login").hidden, document.querySelector("main").hidden] = [!isStale, !isLocked, !known];

  $("progress").hidden = !asking;
  if (!asking) return;
  const { start, hasImage, lastToken } = asking;
  const pause = Date.now() - lastToken >= 2000 ? ` No token for ${since(lastToken)}.` : "";
  const holdUp = isStale ? "The router does not answer" : hasImage && !lastToken ? imageHoldUp : textHoldUp;
  const stage = lastToken ? "Answering" : "Waiting for the first token";
  say("progress", `${stage}: ${since(start)}.${pause}${holdUp && (pause || !lastToken) ? ` ${holdUp}.` : ""}`);
}

async function poll() {
  const [signal, sentKey] = [AbortSignal.timeout(GIVE_UP_MS), key];
  try {
    const get = async (route) => (await call(route, { signal })).json();
    const [{ data: [model] }, { workers }] = await Promise.all([get("v1/models"), get("v1/cluster")]);
    say("model", model.id);
    fill($("workers"), workers.toSorted((one, other) => one.id.localeCompare(other.id)).map(workerRow));
    $("attachment").hidden = !model.max_images;
    [known, failure] = [{ model, workers, time: Date.now() }, null];
  } catch (error) {
    if (key === sentKey) failure = error;
    if (error.status === 401) known = null;
  }
  showState();
}

// Try it

// How the files begin that an encoder reads. Like it, this goes by content and not by name.
const SIGNATURES = /^(\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8|BM|II[*+]\0|MM\0[*+]|....ftyp(avi[fs]|mif1|msf1))/s;
const attached = () => (known.model.max_images ? $("image").files[0] : undefined);

// Why a file cannot be sent, or "".
async function unfitness(file) {
  const most = known.model.max_image_bytes;
  if (file.size > most) return `${file.name} is larger than the limit of ${size(most)}.`;
  const head = await file.slice(0, 12).arrayBuffer().catch(() => null);
  if (!head) return `${file.name} cannot be read. Choose it again.`;
  if (SIGNATURES.test(String.fromCharCode(...new Uint8Array(head)))) return "";
  return `${file.name} is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF image.`;
}

async function showFile() {
  const file = attached();
  const problem = file ? await unfitness(file) : "";
  if (file !== attached()) return;
  say("unfit", problem, "bad");
  $("remove").hidden = !file;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

// Throws what the router would refuse, in plain words.
async function compose(file, isRaw) {
  const problem = file && (isRaw ? "An image needs the chat template." : await unfitness(file));
  if (problem) throw new Error(problem);
  const text = $("prompt").value;
  const content = [...(file ? [{ type: "image_url", image_url: await dataUrl(file) }] : []), { type: "text", text }];
  const body = JSON.stringify({
    ...(isRaw ? { prompt: text } : { messages: [{ role: "user", content }] }),
    max_tokens: $("tokens").value, seed: $("seed").value || null, stream: true, stream_options: { include_usage: true },
  });
  const most = known.model.max_request_bytes;
  if (new Blob([body]).size <= most) return body;
  throw new Error(`The request is larger than the limit of ${size(most)}.`);
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const whole = (held + piece.value).split("\n\n");
    held = whole.pop();
    for (const event of whole) {
      if (event === "data: [DONE]") return;
      if (event.startsWith(":")) continue; // A keep-alive.
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw Object.assign(new Error(chunk.error.message), { status: reply.status });
      yield chunk;
    }
  }
  throw new Error("the stream was cut off");
}

// Shows the answer as it comes, and returns a summary.
async function stream(route, body, signal) {
  const reply = await call(route, { method: "POST", body, signal }); // Its headers come with the first token.
  const firstMs = (asking.lastToken = Date.now()) - asking.start;
  let usage;
  for await (const chunk of events(reply)) {
    const [choice] = chunk.choices;
    [asking.lastToken, usage] = [Date.now(), chunk.usage ?? usage];
    if (choice?.delta?.reasoning) $("reasoning").append(choice.delta.reasoning);
    $("answer").append(choice?.delta?.content ?? choice?.text ?? "");
  }
  const counts = `${count(usage.prompt_tokens, "token")} in, ${number(usage.completion_tokens)} out`;
  return `Done: ${counts}; the first came after ${number(firstMs)} ms. Request ${reply.headers.get("x-request-id")}`;
}

// The API names a field by its place in the body, and the form by its label.
const LABELS = [
  [/^messages\S*image_url\S*:/, "The image"], [/^(messages|prompt)\S*:/, "Message:"],
  [/^max_tokens:/, "Most tokens:"], [/^seed:/, "Seed:"],
];

function explain({ status, message }) {
  const plain = LABELS.reduce((text, [field, label]) => text.replace(field, label), message);
  const cause = status ? `${plain[0].toUpperCase()}${plain.slice(1)}.` : "The connection to the router was lost.";
  return `${cause} ${asking.lastToken ? "The answer is incomplete." : "There is no answer."}`;
}

// Returns the outcome and its tone.
async function ask(signal) {
  const [file, isRaw] = [attached(), $("raw").checked];
  const body = await compose(file, isRaw).catch((error) => error);
  if (body instanceof Error) return [`Nothing was sent. ${body.message}`, "bad"];
  asking = { start: Date.now(), hasImage: Boolean(file) };
  showState();
  try {
    return [await stream(isRaw ? "v1/completions" : "v1/chat/completions", body, signal)];
  } catch (error) {
    return signal.aborted ? ["Stopped."] : [explain(error), "bad"];
  } finally {
    asking = null;
    showState();
  }
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  const stopping = new AbortController();
  $("stop").onclick = () => stopping.abort();
  [$("send").disabled, $("stop").disabled] = [true, false];
  ["reasoning", "answer", "outcome"].forEach((id) => say(id, ""));
  say("outcome", ...(await ask(stopping.signal)));
  [$("send").disabled, $("stop").disabled] = [false, true];
};

$("image").onchange = showFile;
$("remove").onclick = () => {
  $("image").value = "";
  showFile();
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (key = $("key").value.trim()));
  failure = null; // It was about the last key.
  showState();
};

fill($("headings"), Object.keys(COLUMNS).map((heading) => element("th", "", heading)));
setInterval(showState, 250);
while (true) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
