// The page. The selected branch is in the address, so every tab has its own and Back walks the history.

import * as api from "./api.js";
import { $, element, reporting } from "./dom.js";
import { chooseEdit } from "./rivals.js";
import "./traces.js";
import { drawTree } from "./tree.js";

const form = $("#order");
const selected = () => location.hash.slice(1);
const isBusy = () => document.body.classList.contains("busy");

let namedQuantizations = new Map();
let shown = []; // the branches in view, left to right
let job = null;
let hasMovedOn = false; // since the job began

// What was typed and not yet sent stays with its branch, or with the new prompt.
const draftKey = () => `draft ${shown.at(-1) ?? ""}`;
const draft = () => JSON.parse(sessionStorage.getItem(draftKey())) ?? {};

function say(status) {
  $("#status").textContent = status;
}

function offer(models, couplings) {
  namedQuantizations = new Map(models);
  form.elements.model.replaceChildren(...models.map(([name]) => new Option(name, name)));
  form.elements.coupling.replaceChildren(...couplings.map((name) => new Option(name, name)));
  useNamedQuantization();
}

function useNamedQuantization() {
  form.elements.quantization.value = namedQuantizations.get(form.elements.model.value);
}

function fillForm(settings) {
  for (const [name, value] of Object.entries(settings)) form.elements[name].value = value;
  for (const list of form.querySelectorAll("select")) list.selectedIndex = Math.max(list.selectedIndex, 0);
  $("#more").open ||= [...$("#more").querySelectorAll("textarea")].some((field) => field.value && !field.disabled);
}

function display(branch) {
  shown = branch?.shown ?? [];
  document.body.classList.toggle("branching", Boolean(branch));
  document.body.classList.toggle("conversation", Boolean(branch?.conversation));
  form.elements.seed.disabled = form.elements.observed.disabled = Boolean(branch);
  $("#view").innerHTML = branch?.html ?? "";
  $("#submit").textContent = branch ? "Branch with these settings" : "Generate";
  $("#download").href = `/api/branches/${shown.at(-1)}/trace`;
  say(branch ? "Click a token to see its rivals." : "");
  fillForm({ ...branch?.settings, ...draft() });
}

async function showSelected() {
  const id = selected();
  const outcome = id ? await api.get(`branches/${encodeURIComponent(id)}`).catch((error) => error) : null;
  const { models, couplings, branches } = await api.get("branches");
  if (id !== selected()) return; // the user has moved on
  const isFirst = !namedQuantizations.size;
  if (isFirst) offer(models, couplings);
  drawTree(branches, id);
  display(outcome instanceof Error ? null : outcome);
  $("#error").hidden = true;
  if (outcome instanceof Error) throw outcome;
  if (id) ($("#view .world:last-child .fork") ?? $("#view .world"))?.scrollIntoView({ block: "nearest" });
  else if (!isFirst || !form.elements.prompt.value) form.elements.prompt.select();
}

// Leaving a branch ends what was going on there. A generation keeps its text so far.
async function navigate() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (!isBusy()) return showSelected();
  hasMovedOn = true;
  await cancel();
}

function setBusy(busy) {
  document.body.classList.toggle("busy", busy);
  $("#fields").disabled = $("#branches").inert = busy;
  $("#cancel").hidden = !busy;
}

function showLiveView(parent) {
  const text = document.querySelectorAll("#view .text")[shown.indexOf(parent)]?.cloneNode(true);
  text?.querySelectorAll("summary").forEach((label) => label.remove());
  $("#original").hidden = !parent;
  $("#original .line").textContent = text?.textContent;
  $("#arriving").classList.toggle("second", Boolean(parent));
  $("#arriving .role").textContent = parent ? "Counterfactual" : "Factual";
  $("#arriving .line").textContent = "";
  $("#live").hidden = false;
}

// New text is followed for as long as the reader has not scrolled away from its end.
function append({ text, part }) {
  const line = $("#arriving .line");
  const follows = !line.hasChildNodes() || line.lastChild.getBoundingClientRect().bottom <= innerHeight + 40;
  line.append(element("span", { className: part ? "thinking" : "" }, text));
  if (follows) line.lastChild.scrollIntoView({ block: "nearest" });
}

// Shows a job as it goes. Resolves to its last event, or to null if it was cancelled before it had anything.
async function follow(events, doing) {
  for await (const event of events) {
    job = event.job ?? job;
    if (event.job && hasMovedOn) await cancel();
    if (event.type === "waiting") say("Waiting for another generation to finish…");
    if (event.type === "started") say("Preparing the model…");
    if (event.type === "text" && $("#status").textContent.startsWith("Preparing")) say(doing);
    if (event.type === "text" && event.text) append(event);
    if (event.type === "done") return event;
    if (event.type === "cancelled") return null;
    if (event.type === "error") throw new Error(event.message);
  }
}

// `finish` takes the job's last event, unless the user has gone elsewhere.
async function work(path, order, doing, finish) {
  let done = null;
  $("#error").hidden = true;
  hasMovedOn = false;
  setBusy(true);
  $("#cancel").focus({ preventScroll: true });
  try {
    done = await follow(api.job(path, order), doing);
    if (done && !hasMovedOn) await finish(done);
  } finally {
    job = null;
    setBusy(false);
    $("#live").hidden = true;
    if (!done) say("Nothing was stored.");
    const token = done && !hasMovedOn && $('#view .world:last-child [tabindex="0"]');
    (token || $("#submit")).focus({ preventScroll: !token });
    if (hasMovedOn) await showSelected();
  }
}

async function grow(order) {
  if (isBusy()) return;
  showLiveView(order.parent);
  await work("branches", order, "Generating…", async ({ branch }) => {
    if (!order.edit) sessionStorage.removeItem(draftKey());
    history.pushState(null, "", `#${branch}`);
    await showSelected();
  });
}

async function submit(event) {
  event.preventDefault();
  const order = { ...Object.fromEntries(new FormData(form)), parent: shown.at(-1) };
  if (event.submitter === $("#fresh")) order.seed = crypto.getRandomValues(new Uint32Array(1))[0];
  await grow(order);
}

async function explain(event) {
  event.preventDefault();
  const question = Object.fromEntries(new FormData(event.target));
  await work(`branches/${shown.at(-1)}/explanation`, question, "Trying other tokens…", ({ html }) => {
    shown = shown.slice(-1);
    $("#view").innerHTML = html;
    say("Click a token to see its rivals.");
  });
}

async function editToken(event) {
  const chosen = event.type === "click" || event.key === "Enter" || event.key === " ";
  if (!chosen || !event.target.matches(".tok")) return;
  event.preventDefault();
  const parent = event.target.closest(".second") ? shown[1] : shown[0];
  const edit = await chooseEdit(parent, event.target.dataset.step);
  if (edit) await grow({ parent, edit });
}

async function remove() {
  if (!confirm("Delete this branch and its trace? Its own branches stay.")) return;
  await api.remove(shown.at(-1));
  history.replaceState(null, "", `#${shown.at(-2) ?? ""}`);
  await showSelected();
}

async function cancel() {
  if (!job) return;
  say("Cancelling…");
  await api.cancel(job);
}

form.addEventListener("submit", reporting(submit));
form.addEventListener("input", ({ target }) => {
  if (target === form.elements.model) useNamedQuantization();
  const also = target === form.elements.model ? { quantization: form.elements.quantization.value } : {};
  sessionStorage.setItem(draftKey(), JSON.stringify({ ...draft(), [target.name]: target.value, ...also }));
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
$("#explain").addEventListener("submit", reporting(explain));
$("#view").addEventListener("click", reporting(editToken));
$("#view").addEventListener("keydown", reporting(editToken));
$("#delete").addEventListener("click", reporting(remove));
$("#cancel").addEventListener("click", reporting(cancel));
addEventListener("keydown", reporting((event) => event.key === "Escape" && cancel()));
addEventListener("hashchange", reporting(navigate));
reporting(showSelected)();
